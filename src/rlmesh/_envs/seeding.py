"""Makes an env's use of the global random generators follow its episode's seed, on each lane."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import gymnasium
import numpy as np

from rlmesh._core.streams import Stream
from rlmesh._envs.foreign import layers_of, unwrap_env
from rlmesh._episode.ports import ResetOptions
from rlmesh._random_streams import RandomStreams, seed_globally

T = TypeVar("T")
_SEED_ATTRIBUTE = "_rlmesh_seed_globally"


class SeededCaller(Protocol):
    """Calls an env's methods so that they draw from its episode's random streams."""

    def call(self, function: Callable[..., T], *arguments: object) -> T: ...


def _is_many(seed: object) -> bool:
    return isinstance(seed, list | tuple | np.ndarray)


def has_seed(seed: Any) -> bool:
    """Whether a reset has any seed. It may be given None, one, or one for each lane."""
    return any(one is not None for one in seed) if _is_many(seed) else seed is not None


class EnvSeeder:
    """Gives an env a new random stream at each seeded reset.

    This one is for a single env, or for a vector env whose lanes cannot be reached, and so share
    one stream.
    """

    def __init__(self, env: object) -> None:
        self._streams = RandomStreams(layers_of(env))

    def on_reset(self, seed: Any, options: ResetOptions) -> SeededCaller | None:
        """Take a reset's seed or seeds, and say how to call the env from then on.

        None means that it can be called directly.
        """
        first = next(one for one in seed if one is not None) if _is_many(seed) else seed
        return self._streams.new(int(first))


class _SeededLane:
    """Stands in for one env of a SyncVectorEnv, and calls it within a stream of its own."""

    def __init__(self, env: Any, streams: RandomStreams) -> None:
        self._env, self._streams, self.step = env, streams, env.step
        self._stream: Stream | None = None

    def reset(self, *, seed: int | None = None, options: ResetOptions = None) -> Any:
        if seed is not None:
            self._stream = self._streams.new(int(seed))
            self.step = partial(self._stream.call_with, self._env.step)
        reset = partial(self._env.reset, seed=seed, options=options)
        return reset() if self._stream is None else self._stream.call(reset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _SyncVectorSeeder(EnvSeeder):
    """Gives each lane of a SyncVectorEnv a stream, by swapping in `_SeededLane`s for each call."""

    def __init__(self, vector: gymnasium.vector.SyncVectorEnv) -> None:
        super().__init__(vector.envs[0])
        self._vector = vector
        self._lanes: Any = [_SeededLane(env, self._streams) for env in vector.envs]

    def on_reset(self, seed: Any, options: ResetOptions) -> SeededCaller:
        return self

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        own, self._vector.envs = self._vector.envs, self._lanes
        try:
            return function(*arguments)
        finally:  # the vector env is the user's
            self._vector.envs = own


def _seed_lane(lane: int, seeds: list[int | None]) -> None:
    if (seed := seeds[lane]) is not None:
        seed_globally(seed)


class _AsyncVectorSeeder(EnvSeeder):
    """Seeds the global generators in the process of each lane of an AsyncVectorEnv.

    Processes that were forked would otherwise begin with the same state.
    """

    def __init__(self, vector: gymnasium.vector.AsyncVectorEnv) -> None:
        self._vector, self._prepared = vector, False

    def on_reset(self, seed: Any, options: ResetOptions) -> None:
        vector, lanes = self._vector, range(self._vector.num_envs)
        if not self._prepared:
            vector.set_attr(_SEED_ATTRIBUTE, [partial(_seed_lane, lane) for lane in lanes])
            self._prepared = True
        seeds = seed if _is_many(seed) else [seed + lane for lane in lanes]
        mask = (options or {}).get("reset_mask", [True] * len(lanes))
        vector.call(
            _SEED_ATTRIBUTE, [x if chosen else None for x, chosen in zip(seeds, mask, strict=True)]
        )


def seeder_for(env: object) -> EnvSeeder:
    if isinstance(core := unwrap_env(env), gymnasium.vector.SyncVectorEnv):
        return _SyncVectorSeeder(core)
    if isinstance(core, gymnasium.vector.AsyncVectorEnv):
        return _AsyncVectorSeeder(core)
    return EnvSeeder(env)
