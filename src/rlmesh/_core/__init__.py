"""The compiled hot paths."""
