"""Makes a Gymnasium env of a robosuite env."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rlmesh import spaces
from rlmesh._core.streams import Stream
from rlmesh._data.values import Action
from rlmesh.wrappers._robosuite_frames import DeferredFrames
from rlmesh.wrappers._spaces import box_for


def _simulator_in(env: Any) -> Any:
    """The robosuite env beneath any wrappers, each of which keeps the next as `env`."""
    module, inner = sys.modules.get("robosuite.environments.robot_env"), env
    while module and inner is not None and not isinstance(inner, gymnasium.Env):
        if isinstance(inner, module.RobotEnv):
            return inner
        inner = getattr(inner, "env", None)
    raise TypeError(
        f"Robosuite takes what robosuite.make returns, or LIBERO's ControlEnv, with no Gymnasium "
        f"wrapper around it; got {type(env).__name__}"
    )


class Robosuite(gymnasium.Env[dict[str, Any], Any]):
    """A robosuite env, alone or in LIBERO's `ControlEnv`, that draws only the frames that are read.

    Its observations are robosuite's, unchanged. Each info has `is_success`, and robosuite's horizon
    truncates an episode. A seed gives the episode that follows `np.random.seed(seed)`, and from
    robosuite 1.5 also seeds the env's own generator. `render` gives the first camera, upright.
    """

    def __init__(self, env: Any) -> None:
        self.env, self._simulator = env, _simulator_in(env)
        self._frames = DeferredFrames(self._simulator)
        self._initialize_sim = self._simulator._initialize_sim
        self._simulator._initialize_sim = self._replace_sim
        self._skipped: set[str | int] = set()
        self._stream: Stream | None = None
        # A forced update would move the sensors' timers, but a reset puts them back.
        sample = Stream(0).call(self._simulator._get_observations, True)
        self.observation_space = spaces.Dict({key: box_for(x) for key, x in sample.items()})
        low, high = (np.asarray(limit, np.float32) for limit in self._simulator.action_spec)
        self.action_space = spaces.Box(low, high)
        self._camera = next((key for key in sample if key.endswith("_image")), None)
        modes = ["rgb_array"] if self._camera else []
        self.render_mode = next(iter(modes), None)
        self.metadata = {"render_modes": modes, "render_fps": self._simulator.control_freq}

    def skip_rendering(self, leaves: frozenset[tuple[str | int, ...]]) -> None:
        """Until this is called again, nobody reads these image leaves of what `step` returns."""
        self._skipped = {name for name, *_ in leaves}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._stream = Stream(seed)
            if (generator := getattr(self._simulator, "rng", None)) is not None:
                # Its samplers share this generator, so it is seeded in place.
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
        self._frames.use_own_context()
        return _as_arrays(self._call(self.env.reset)), {"is_success": False}

    def step(self, action: Action) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        with self._frames.skipping(self._skipped):
            observation, reward, done, info = self._call(self.env.step, np.array(action, float))
        observation.update((name, None) for name in self._skipped)
        truncated = bool(self._simulator.done)  # LIBERO's `done` is its success instead
        info = {**info, "is_success": bool(self._simulator._check_success())}
        return _as_arrays(observation), float(reward), bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if self._camera is None:
            return None
        frame = self._frames.last(self._camera)
        is_upright = sys.modules["robosuite.macros"].IMAGE_CONVENTION == "opencv"
        return np.array(frame if is_upright else frame[::-1])

    def close(self) -> None:
        self._frames.use_own_context()
        self._simulator.close()

    def _replace_sim(self, xml_string: str | None = None) -> None:
        """Free the old GL context before a hard reset makes another.

        robosuite 1.5 leaves it to the garbage collector. Its meshes and textures are then freed by
        number in the new context, which spoils that episode's frames.
        """
        self._frames.use_own_context()
        self._simulator._destroy_sim()
        self._initialize_sim(xml_string)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call it with the global generators as the last seed left them, if there was one."""
        return self._stream.call(function, *arguments) if self._stream else function(*arguments)


def _as_arrays(observation: dict[str, Any]) -> dict[str, Any]:
    """robosuite gives a scalar for a sensor of one number."""
    return {key: x if x is None else np.asarray(x) for key, x in observation.items()}
