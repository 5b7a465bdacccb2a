"""One LIBERO task as a Gymnasium env, whose episodes are those of the published scripts."""

from __future__ import annotations

import functools
import string
from collections.abc import Iterable
from typing import Any
from xml.etree.ElementTree import ParseError

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

import rlmesh.adapters as adapt
from rlmesh import spaces
from rlmesh._core.streams import Stream
from rlmesh._data.arguments import whole_number
from rlmesh._data.contract import ENV_RESET_OPTIONS_KEY, TRIAL_INDEX, trial_index
from rlmesh._data.values import Action
from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh.bench.libero.assets import find_assets, unusable_assets
from rlmesh.bench.libero.conventions import CONVENTIONS
from rlmesh.bench.libero.package import import_libero, read_start_states, task_files
from rlmesh.bench.libero.scenes import Scenes
from rlmesh.bench.libero.simulator import CAMERAS, Simulator
from rlmesh.bench.libero.tasks import SUITES, instruction_for
from rlmesh.wrappers._spaces import box_for

_OBSERVATION_TAGS: dict[str, adapt.ImageTag | adapt.StateTag | adapt.TextTag] = {
    "agentview_image": adapt.ImageTag(adapt.IMAGE_PRIMARY, upside_down=True),
    "robot0_eye_in_hand_image": adapt.ImageTag(adapt.IMAGE_WRIST, upside_down=True),
    "robot0_eef_pos": adapt.StateTag(adapt.EEF_POS),
    "robot0_eef_quat": adapt.StateTag(adapt.EEF_ROT, encoding="quat_xyzw"),
    "robot0_gripper_qpos": adapt.StateTag(adapt.GRIPPER_POS),
    "robot0_joint_pos": adapt.StateTag(adapt.JOINT_POS),
    "robot0_joint_vel": adapt.StateTag(adapt.JOINT_VEL),
    "instruction": adapt.TextTag(adapt.INSTRUCTION),
}
_ACTION = adapt.Action(
    adapt.Actuator(adapt.ACTION_DELTA_POS, 3),
    adapt.Actuator(adapt.ACTION_DELTA_ROT, 3, "axis_angle"),
    adapt.Actuator(adapt.ACTION_GRIPPER, 1),
)
_IMAGES = tuple(f"{camera}_image" for camera in CAMERAS)
SETTLING_STEPS = 10
_STAY_OPEN = (0, 0, 0, 0, 0, 0, -1)


def tags_for(objects: Iterable[str] = ()) -> adapt.EnvTags:
    """The tags that all tasks share, and those of these objects' poses."""
    tags = dict(_OBSERVATION_TAGS)
    for name in objects:
        tag = functools.partial(adapt.StateTag, provenance="privileged", part=name)
        tags[f"{name}_pos"] = tag("x/object_pos")
        tags[f"{name}_quat"] = tag("x/object_rot", "quat_xyzw")
    return adapt.EnvTags(observation=tags, action=_ACTION)


def _space_of(value: Any) -> spaces.Space[Any]:
    if isinstance(value, str):
        return spaces.Text(256, charset=string.ascii_letters + string.digits + " ")
    return box_for(value)


class Libero(gymnasium.Env[dict[str, Any], Any]):
    """One LIBERO task, in which trial i is episode i of the convention's script.

    A reset without a trial index plays the episode whose seed it is given or, with no seed, the one
    after the last. There are 50 start states, so trial 50 is trial 0 again. An episode ends when it
    succeeds, and has no cap. A reset's info names the `task`.
    """

    def __init__(
        self,
        suite: str,
        task: str,
        convention: str = "openvla",
        frame_size: int | None = None,
        settling_steps: int = SETTLING_STEPS,
        render_mode: str | None = None,
    ) -> None:
        for what, name, known in (
            ("suite", suite, SUITES),
            ("task", task, SUITES.get(suite, ())),
            ("convention", convention, CONVENTIONS),
            ("render_mode", render_mode or "rgb_array", ["rgb_array"]),
        ):
            if name not in known:
                raise TargetError(unknown_name(what, name, known))
        self._suite, self._task, self._convention = suite, task, CONVENTIONS[convention]
        frame_size = self._convention.frame_size if frame_size is None else frame_size
        self._frame_size = whole_number("frame_size", frame_size, 1)
        self._settling_steps = whole_number("settling_steps", settling_steps, 0)
        self.render_mode, self._instruction = render_mode, instruction_for(task)

        libero = import_libero(assets := find_assets())
        bddl, starts = task_files(libero, suite, task)
        self._starts, self._next_trial = read_start_states(starts), 0
        try:
            # Building draws a scene too, which must not disturb the caller's generator.
            self._simulator = Stream(0).call(Simulator, libero, bddl, self._frame_size, self)
        except (OSError, ParseError, ValueError) as error:  # the last is from MuJoCo's compiler
            raise unusable_assets(assets, error) from None
        self._scenes = Scenes(self._simulator, self._convention)
        self._frames, core = self._simulator.frames, self._simulator.env
        self._skipped: set[str | int] = set()

        with self._frames.skipping():
            sample = self._observe(core._get_observations(force_update=True))
        sample |= dict.fromkeys(_IMAGES, np.empty((frame_size, frame_size, 3), np.uint8))
        self.observation_space = spaces.Dict({key: _space_of(x) for key, x in sample.items()})
        self.action_space = spaces.Box(-1, 1, (7,), np.float32)
        self.spec = EnvSpec(f"{suite}/{task}", kwargs=self.config)
        self.metadata = {
            "render_modes": ["rgb_array"],
            "render_fps": core.control_freq,
            ENV_RESET_OPTIONS_KEY: [TRIAL_INDEX],
            **tags_for(core.objects_dict).to_metadata(),
        }

    @property
    def config(self) -> dict[str, Any]:
        return {
            "suite": self._suite,
            "task": self._task,
            "convention": self._convention.name,
            "frame_size": self._frame_size,
            "settling_steps": self._settling_steps,
            "render_mode": self.render_mode,
        }

    def skip_rendering(self, leaves: frozenset[tuple[str | int, ...]]) -> None:
        """Until this is called again, nobody reads these image leaves of what `step` returns."""
        self._skipped = {name for name, *_ in leaves}

    def _observe(self, observation: dict[str, Any]) -> dict[str, Any]:
        return {**observation, "instruction": self._instruction}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if (trial := trial_index(options)) is None:
            trial = self._next_trial if seed is None else seed - self._convention.seed_base
        trial %= len(self._starts)
        self._next_trial = trial + 1
        with self._frames.skipping():
            self._scenes.reset(trial, seed)
            self._simulator.set_state(self._starts[trial])
            for _ in range(self._settling_steps):  # the objects start in the air
                self._simulator.step(_STAY_OPEN)
        observation = self._simulator.env._get_observations()
        return self._observe(observation), {"task": self._task, "is_success": False}

    def step(self, action: Action) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        with self._frames.skipping(self._skipped):
            observation, reward, done, _ = self._simulator.step(np.array(action, np.float64))
        return self._observe(observation), reward, bool(done), False, {"is_success": bool(done)}

    def render(self) -> Any:
        """The last frame of the main camera, upright. If it was skipped, it is drawn now."""
        return self._frames.last(_IMAGES[0])[::-1, ::-1].copy() if self.render_mode else None

    def close(self) -> None:
        self._simulator.close()
