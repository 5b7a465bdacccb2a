from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.leaf import Episode, Leaf
from rlmesh._core.program import Program

class StateLeaf(Leaf):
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
    def __init__(
        self, program: Program, prepare: Callable[[Any], Any] | None, records: bool
    ) -> None: ...
    def transform(self, episode: Episode, raw: Any) -> NDArray[np.float32]: ...
    def transform_batch(self, episodes: Iterable[Episode], raw: Any) -> NDArray[np.float32]: ...
