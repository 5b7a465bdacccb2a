"""The servers of envs and of models."""
