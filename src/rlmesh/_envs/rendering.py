"""Chooses how MuJoCo renders on a machine without a screen."""

from __future__ import annotations


def require_renderer() -> None:
    """Make sure that MuJoCo can render here. Call this before importing it."""
