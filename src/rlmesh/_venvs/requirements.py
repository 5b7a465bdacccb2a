"""What an env needs of the Python environment that it runs in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True, slots=True)
class Requirements:
    """The packages and the Python that an env needs."""

    packages: Sequence[str] = ()
    """Each is written as for pip, such as "mujoco==3.2.3"."""
    _: KW_ONLY
    python: str = ""
    """The versions of Python that will do, such as ">=3.10,<3.13"."""
    exclude: Sequence[str] = ()
    """The names of packages to leave out, although one of the others asks for them."""
