"""Turns what users pass as `env` and `model` into something that a run can connect to."""
