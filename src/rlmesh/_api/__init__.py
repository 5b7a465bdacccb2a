"""What users hold: models, factories, sessions, servers and handles."""
