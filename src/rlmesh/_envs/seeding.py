"""Has an env's use of the global random generators follow the seed of its episode, on each lane."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import gymnasium
import numpy as np

from rlmesh._core.streams import Stream
from rlmesh._envs.foreign import core_of, layers_of
from rlmesh._random_streams import RandomStreams, seed_globally

_SEEDER = "_rlmesh_seed_globally"


class Caller(Protocol):
    """Makes an env's calls within its streams."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any: ...


def _is_many(seed: Any) -> bool:
    return isinstance(seed, list | tuple | np.ndarray)


def has_seed(seed: Any) -> bool:
    """`seed` is that of a reset: None, one, or one for each lane."""
    return any(one is not None for one in seed) if _is_many(seed) else seed is not None


class EnvChance:
    """For a single env, or a vector env whose lanes cannot be reached, and so share one stream."""

    def __init__(self, env: Any) -> None:
        self._streams = RandomStreams(layers_of(env))

    def on_reset(self, seed: Any, options: dict[str, Any] | None) -> Caller | None:
        """Given a reset's seed or seeds, says how to call the env from then on. None is plainly."""
        first = next(one for one in seed if one is not None) if _is_many(seed) else seed
        return self._streams.new(int(first))


class _SeededLane:
    """Stands in for one env of a SyncVectorEnv."""

    def __init__(self, env: Any, streams: RandomStreams) -> None:
        self._env, self._streams, self.step = env, streams, env.step
        self._stream: Stream | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._stream = self._streams.new(int(seed))
            self.step = partial(self._stream.call_with, self._env.step)
        reset = partial(self._env.reset, seed=seed, options=options)
        return reset() if self._stream is None else self._stream.call(reset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _SyncVectorChance(EnvChance):
    def __init__(self, vector: gymnasium.vector.SyncVectorEnv) -> None:
        super().__init__(vector.envs[0])
        self._vector = vector
        self._lanes: Any = [_SeededLane(env, self._streams) for env in vector.envs]

    def on_reset(self, seed: Any, options: dict[str, Any] | None) -> Caller:
        return self

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        own, self._vector.envs = self._vector.envs, self._lanes
        try:
            return function(*arguments)
        finally:  # the vector env is the user's
            self._vector.envs = own


def _seed_lane(lane: int, seeds: list[int | None]) -> None:
    if (seed := seeds[lane]) is not None:
        seed_globally(seed)


class _AsyncVectorChance(EnvChance):
    """Each lane has a process of its own. Those that were forked begin with the same state."""

    def __init__(self, vector: gymnasium.vector.AsyncVectorEnv) -> None:
        self._vector, self._prepared = vector, False

    def on_reset(self, seed: Any, options: dict[str, Any] | None) -> None:
        vector, lanes = self._vector, range(self._vector.num_envs)
        if not self._prepared:
            vector.set_attr(_SEEDER, [partial(_seed_lane, lane) for lane in lanes])
            self._prepared = True
        seeds = seed if _is_many(seed) else [seed + lane for lane in lanes]
        mask = (options or {}).get("reset_mask", [True] * len(lanes))
        vector.call(_SEEDER, [x if chosen else None for x, chosen in zip(seeds, mask, strict=True)])


def chance_for(env: Any) -> EnvChance:
    if isinstance(core := core_of(env), gymnasium.vector.SyncVectorEnv):
        return _SyncVectorChance(core)
    return (
        _AsyncVectorChance(core)
        if isinstance(core, gymnasium.vector.AsyncVectorEnv)
        else EnvChance(env)
    )
