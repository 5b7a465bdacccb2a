"""What `view=` may be."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class View:
    """A live picture of the env, in the terminal, on a page at 127.0.0.1, or both."""

    backend: Literal["terminal", "http", "both"] = "terminal"
    port: int = 8008
    """0 picks a free one."""
    fps: float = 30
    source: str | None = None
    """The label of the frame source to begin with."""
    format: Literal["jpeg", "png"] = "jpeg"
    quality: int = 75
    wait: bool = False
    """Hold the first episode until the page has been opened."""

    def __post_init__(self) -> None:
        checks = {
            "backend": (
                self.backend in ("terminal", "http", "both"),
                '"terminal", "http" or "both"',
            ),
            "port": (type(self.port) is int and 0 <= self.port <= 65535, "from 0 to 65535"),
            "fps": (type(self.fps) in (int, float) and 0 < self.fps <= 1000, "above 0, up to 1000"),
            "source": (isinstance(self.source, str | None), "a label or None"),
            "format": (self.format in ("jpeg", "png"), '"jpeg" or "png"'),
            "quality": (type(self.quality) is int and 1 <= self.quality <= 100, "from 1 to 100"),
        }
        for name, (valid, wanted) in checks.items():
            if not valid:
                raise ValueError(f"a view's {name} must be {wanted}, got {getattr(self, name)!r}")


def as_view(view: object) -> View | None:
    if view is None or isinstance(view, bool | View):
        return View() if view is True else view or None
    if isinstance(view, str) and (
        found := re.fullmatch(r"terminal|(http|both)(?::([0-9]+))?", view)
    ):
        return View(found[1] or "terminal", int(found[2] or View().port))  # type: ignore[arg-type]
    raise ValueError(
        f'view must be True, "terminal", "http", "http:PORT", "both" or a View, got {view!r}'
    )
