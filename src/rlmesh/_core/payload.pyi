"""Makes a model's payload from the observations of one lane or many, mostly without the GIL."""

from collections.abc import Callable, Iterable
from typing import Any

from rlmesh._core.leaf import Episode, Leaf

ABSENT: object
"""What a host leaf returns to be left out of the payload."""

class PayloadKernel:
    """Runs a payload's leaves. `tree` is dicts and lists, with indices into `leaves` as tips."""
    def __init__(self, leaves: Iterable[Leaf], tree: object) -> None: ...
    def transform(
        self, episode: Episode, observation: object, bridge: Callable[[Any], Any] | None = None
    ) -> Any:
        """One lane's payload. `bridge` is handed on to the host leaves."""
    def transform_batch(
        self, episodes: Iterable[Episode], observations: Iterable[object]
    ) -> Any: ...
    def observe(self, episode: Episode, observation: object) -> None:
        """Add a frame to each stack, and make no payload."""
