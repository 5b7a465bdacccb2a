"""Serve envs and policies over gRPC, match them by role, and evaluate one on the other."""
