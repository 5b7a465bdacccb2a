"""Makes the global generators of `random` and NumPy draw from the calling thread's stream."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

class Stream:
    """One sequence of random numbers for each global generator.

    It begins as if each had been given `seed` or, with None, as a copy of the caller's own.
    """

    used: bool
    wrapper: Callable[..., Any] | None
    def __init__(self, seed: int | None) -> None: ...
    @property
    def seed(self) -> int | None: ...
    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the function, with the global generators drawing from this stream."""
    def call_with(self, function: Callable[[Any], T], argument: object) -> T:
        """As `call` with one argument, which is quicker."""

def hook_generators() -> None:
    """Make the global generators follow streams. It does nothing if they do already."""

def numpy_seed(seed: int) -> int | tuple[int, int]:
    """The seed as NumPy's global generator takes it: 32 bits, or a pair of such."""
