"""Resets a LIBERO simulator as a script's i-th reset would, whatever it has played before.

A start state holds the joints, but not the furniture, which each reset places by drawing from
NumPy's global generator. Two things pass from one reset to the next: that generator's state, and a
list of samplers for open drawers and lit stoves. Each load of the model appends those to the list
again, so each reset draws more numbers than the last. Steps draw nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from rlmesh._core.streams import Stream, numpy_seed
from rlmesh.bench.libero.conventions import Convention
from rlmesh.bench.libero.simulator import Simulator

_MAX_ATTEMPTS = 100


@dataclass(frozen=True, slots=True)
class _History:
    """All that a reset inherits from those before it."""

    generator: Any
    """The state of NumPy's global generator."""
    loads: int
    """How often the model has been loaded."""


def _seeded(seed: int) -> Any:
    return np.random.RandomState(numpy_seed(seed)).get_state()


class Scenes:
    """Gives a new robosuite env of LIBERO's the scene of any of a convention's episodes."""

    def __init__(self, simulator: Simulator, convention: Convention) -> None:
        self._simulator, self._convention = simulator, convention
        self._samplers = list(simulator.env.object_property_initializers)
        self._no_room = import_module("robosuite.utils.errors").RandomizationError
        # Draws made within it reach neither the episode's generator nor another thread's.
        self._stream = Stream(0)
        # What each episode inherits, as far as that is known.
        self._histories = [_History(_seeded(convention.env_seed or 0), 1 + convention.spare_resets)]

    def reset(self, trial: int, seed: int | None) -> None:
        """Reset for this episode. The seed counts only if the convention seeds each reset."""
        while (known := len(self._histories) - 1) < trial:
            self._histories.append(self._after(self._draw_only, known, None))
        history = self._after(self._simulator.env.reset, trial, seed)
        if known == trial and self._convention.env_seed is not None:
            self._histories.append(history)

    def _after(self, reset: Callable[[], object], trial: int, seed: int | None) -> _History:
        """Call `reset` with what that episode inherits, and return what it leaves to the next."""
        history = self._histories[trial]
        if self._convention.env_seed is None:
            seed = self._convention.seed_base + trial if seed is None else seed
            history = _History(_seeded(seed), history.loads)
        after: _History = self._stream.call(self._until_placed, reset, history)
        return after

    def _until_placed(self, reset: Callable[[], object], history: _History) -> _History:
        """Reset until the objects fit. LIBERO's own loop retries for ever, and on any error."""
        # The lock loads this thread's stream, and keeps it there while the whole state is copied.
        lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
        with lock:
            np.random.set_state(history.generator)
        self._simulator.env.object_property_initializers = self._samplers * history.loads
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            with contextlib.suppress(self._no_room):
                reset()
                with lock:
                    return _History(np.random.get_state(), history.loads + attempt)
        raise RuntimeError(f"LIBERO could not place the task's objects in {_MAX_ATTEMPTS} resets")

    def _draw_only(self) -> None:
        """Draw the numbers that a reset would, without loading, compiling or rendering."""
        self._simulator.env.object_property_initializers += self._samplers
        # Whether an object fits, and so how often its place is drawn, depends on the furniture.
        self._simulator.restore()
        self._simulator.env._reset_internal()
