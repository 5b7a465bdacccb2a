"""Finds an env's `skip_rendering`, and fills in the frames that it has skipped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, is_image, replace_leaves, space_leaves
from rlmesh._episode.frames import NO_FRAMES, Frames
from rlmesh._episode.ports import Transition

_METHOD = "skip_rendering"
# Any other wrapper may read a frame, to change it, stack it or record it.
_BLIND_WRAPPERS = (
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
)


def _layers_that_ignore_frames(env: Any) -> list[Any]:
    """The env and those within it, down to the first that may read or draw a frame."""
    layers = [env]
    while type(layers[-1]) in _BLIND_WRAPPERS:
        layers.append(layers[-1].env)
    return layers


def can_skip_frames(env: object) -> bool:
    """Whether whoever wrote the env's `step` has offered `skip_rendering` too.

    A subclass that overrides only `step`, or a wrapper that passes attributes on, does not know
    that frames may be missing, so its env draws them all.
    """
    *wrappers, core = _layers_that_ignore_frames(env)
    # This comes first, as reading an object's `__dict__` slows every later use of its attributes.
    if not hasattr(core, _METHOD) or any("step" in vars(wrapper) for wrapper in wrappers):
        return False
    for owner in (core, *type(core).__mro__):
        if (members := getattr(owner, "__dict__", {})).keys() & {_METHOD, "step"}:
            return callable(members.get(_METHOD))
    return False


def _blank(space: gymnasium.spaces.Box) -> NDArray[Any]:
    blank = np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    blank.flags.writeable = False
    return blank


class FrameSkipper:
    """Has an env skip some frames for the length of one step."""

    def __init__(self, env: object, contract: EnvContract) -> None:
        *self._wrappers, core = _layers_that_ignore_frames(env)
        self._skip: Callable[[Frames], object] = getattr(core, _METHOD)
        leaves = space_leaves(contract.observation_space)
        self._blanks = {path: _blank(space) for path, space in leaves if is_image(space)}

    def step(
        self, step: Callable[[Action], Transition], action: Action, unread: Frames
    ) -> Transition:
        """Call `step`. Each `unread` frame of its observation is blank, whatever the env gave."""
        # Gymnasium checks the first observation of all against its space.
        if not all(vars(wrapper).get("checked_step", True) for wrapper in self._wrappers):
            return step(action)
        self._skip(unread)
        try:
            observation, reward, terminated, truncated, info = step(action)
        finally:
            self._skip(NO_FRAMES)
        filled = replace_leaves(observation, {path: self._blanks[path] for path in unread})
        return filled, reward, terminated, truncated, info
