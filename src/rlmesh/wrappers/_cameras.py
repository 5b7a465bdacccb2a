"""Adds cameras that are functions to an env's observations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from rlmesh import spaces
from rlmesh._data.values import Action
from rlmesh.wrappers._spaces import box_for

_STATE = "state"
# A call of `mj_forward` shows in these, and the next step may depend on any of them.
_MUJOCO_FIELDS = ("qpos", "qvel", "qacc_warmstart", "xpos", "site_xpos")


class Cameras(gymnasium.Wrapper[dict[str, Any], Any, Any, Any]):
    """Adds each camera's frame to the observation, and calls it only if that frame will be read.

    A camera is a function of no arguments, such as `env.render`. It must change nothing in the env,
    or an episode would depend on who watches it; in an env with MuJoCo's `data`, that is checked.
    An observation that is not a dict goes under the key "state". To learn the frames' spaces, this
    resets the env and calls each camera once.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], cameras: Mapping[str, Callable[[], ArrayLike | None]]
    ) -> None:
        super().__init__(env)
        if not isinstance(cameras, Mapping) or not all(map(callable, cameras.values())):
            raise TypeError('cameras must map names to functions, as in {"camera": env.render}')
        space = env.observation_space
        self._is_dict = isinstance(space, spaces.Dict)
        own = dict(space.spaces) if isinstance(space, spaces.Dict) else {_STATE: space}
        if taken := [name for name in cameras if name in own]:
            raise ValueError(f"the observation has {taken[0]!r} already; rename that camera")
        self._cameras = dict(cameras)
        self._skipped: frozenset[tuple[str | int, ...]] = frozenset()
        env.reset()
        self.observation_space = spaces.Dict(own | {x: box_for(self._draw(x)) for x in cameras})

    def skip_rendering(self, leaves: frozenset[tuple[str | int, ...]]) -> None:
        """Until this is called again, nobody reads these image leaves of what `step` returns."""
        self._skipped = leaves

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._with_frames(observation, frozenset()), info

    def step(self, action: Action) -> tuple[dict[str, Any], Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._with_frames(observation, self._skipped), reward, terminated, truncated, info

    def _with_frames(
        self, observation: Any, skipped: frozenset[tuple[str | int, ...]]
    ) -> dict[str, Any]:
        frames = {x: None if (x,) in skipped else self._draw_checked(x) for x in self._cameras}
        return {**(observation if self._is_dict else {_STATE: observation}), **frames}

    def _mujoco_state(self) -> list[bytes]:
        data = getattr(self.unwrapped, "data", None)
        fields = (getattr(data, name, None) for name in _MUJOCO_FIELDS)
        return [field.tobytes() for field in fields if isinstance(field, np.ndarray)]

    def _draw_checked(self, name: str) -> Any:
        before, frame = self._mujoco_state(), self._draw(name)
        if self._mujoco_state() != before:
            raise RuntimeError(
                f"the camera {name!r} changes the simulation, as Gymnasium-Robotics' render does, "
                "so results would depend on which frames are drawn; make that change at every "
                "step instead, and give a camera that only draws, such as "
                "lambda: env.unwrapped.mujoco_renderer.render('rgb_array')"
            )
        return frame

    def _draw(self, name: str) -> Any:
        # It is copied, since cameras that share a renderer may share its buffer too.
        frame = np.array(value := self._cameras[name]())
        if frame.ndim < 2 or frame.dtype.kind not in "biuf":
            raise TypeError(
                f"the camera {name!r} gave {type(value).__name__}, not an image; if it is "
                "env.render, make the env with render_mode='rgb_array'"
            )
        return frame
