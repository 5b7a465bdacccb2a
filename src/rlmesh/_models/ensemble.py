"""Temporal ensembling: each step's action is the average of every chunk that reached it."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from rlmesh._data.values import map_leaves
from rlmesh._models.rows import stack_rows


class Ensemble:
    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._chunks: list[deque[Any]] = []  # what is left of each, oldest first

    def blend(self, chunk: list[Any]) -> Any:
        """This step's action, given the chunk just predicted. The oldest chunk weighs most."""
        self._chunks = [*filter(None, self._chunks), deque(chunk)]
        weights = np.exp(-self._decay * np.arange(len(self._chunks)))

        def average(votes: Any) -> Any:
            if not (isinstance(votes, np.ndarray) and votes.dtype.kind == "f"):
                raise ValueError(f"ensembling averages actions, so they must be floats: {votes!r}")
            return np.average(votes, axis=0, weights=weights).astype(votes.dtype)

        return map_leaves(average, stack_rows([left.popleft() for left in self._chunks]))
