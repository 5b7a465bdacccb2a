"""Envs of any style in this process: building, wrapping and checking them, and their ports."""
