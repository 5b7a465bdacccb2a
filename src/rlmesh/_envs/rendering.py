"""Chooses how MuJoCo renders on a machine without a screen."""

from __future__ import annotations


def require_renderer() -> None:
    """Make sure that MuJoCo can render here. Call this before importing it."""


def choose_renderer_on_import(worker: int | None = None) -> None:
    """Choose once MuJoCo is imported."""
