"""The two uses of a `Program`: a state input of the payload, and the action."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.leaf import Episode, Leaf
from rlmesh._core.program import Program

class StateLeaf(Leaf):
    """A vector input. `sources` has each operand's keys and name, or None for the last action.

    `finish`, if given, makes the leaf from each lane's array.
    """
    def __init__(
        self,
        name: str,
        program: Program,
        sources: Iterable[tuple[tuple[str | int, ...], str] | None],
        shape: tuple[int, ...],
        dtype: str,
        finish: Callable[[Any], Any] | None,
    ) -> None: ...

class ActionKernel:
    """Maps model outputs to env actions.

    `prepare`, if given, first rewrites a float64 copy of each output in place. With `records`, each
    episode keeps its output for the next step's payload.
    """
    def __init__(
        self, program: Program, prepare: Callable[[Any], Any] | None, records: bool
    ) -> None: ...
    def transform(self, episode: Episode, raw: object) -> NDArray[np.float32]: ...
    def transform_batch(self, episodes: Iterable[Episode], raw: object) -> NDArray[np.float32]: ...
