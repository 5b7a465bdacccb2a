"""Builds a task's robosuite env so that it gives LIBERO's bits without repeating LIBERO's work."""

from __future__ import annotations

import contextlib
import weakref
from importlib import import_module
from pathlib import Path
from typing import Any

from rlmesh.bench.libero.physics import CompiledModel, sharing_stages
from rlmesh.wrappers._robosuite_frames import DeferredFrames

CAMERAS = ("agentview", "robot0_eye_in_hand")
# The garbage collector would free a simulator's meshes and textures by number, in whichever GL
# context is current, and so spoil another's frames. These wait to be closed by the next one.
_abandoned: list[Simulator] = []


class Simulator:
    """Holds, as `env`, the robosuite env that LIBERO's `OffScreenRenderEnv` would hold.

    Its reset is still robosuite's hard reset, which writes the task's XML anew. But while that XML
    stays the same, the compiled model is restored, and the GL context is kept.
    """

    def __init__(self, libero: Any, bddl: Path, frame_size: int, owner: object) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _abandoned.pop().close()
        self._frame_size = frame_size
        self._compiled: CompiledModel | None = None
        problem = libero.envs.bddl_utils.get_problem_info(str(bddl))["problem_name"]
        kind = libero.envs.TASK_MAPPING[problem]
        # Its constructor compiles and draws, so these must be in place before that runs.
        self.env = env = kind.__new__(kind)
        self.frames = DeferredFrames(env)
        env.sim, env._initialize_sim, env._destroy_sim = None, self._initialize_sim, lambda: None
        env.__init__(
            str(bddl),
            robots=["Panda"],
            controller_configs=import_module("robosuite").load_controller_config(None, "OSC_POSE"),
            initialization_noise=None,
            camera_names=list(CAMERAS),
            camera_heights=frame_size,
            camera_widths=frame_size,
            ignore_done=True,  # or robosuite would refuse a step after its thousandth
        )
        weakref.finalize(owner, _abandoned.append, self)

    def _initialize_sim(self) -> None:
        env, xml = self.env, self.env.model.get_xml()
        if self._compiled and self._compiled.can_stand_for(xml):
            self.restore()
        else:
            self.close()
            self._compiled = CompiledModel(xml, self._frame_size)
            env.sim = import_module("robosuite.utils.binding_utils").MjSim(self._compiled.model)
            env.sim.forward()
        env.initialize_time(env.control_freq)

    def restore(self) -> None:
        """Make the model and the data what they are once a hard reset has compiled the XML."""
        assert self._compiled
        self._compiled.restore()
        self.env.sim.reset()
        # Each of these moves the solver's warm start. The second is that of a new GL context.
        self.env.sim.forward()
        self.env.sim.forward()

    def set_state(self, state: Any) -> None:
        """Do what LIBERO's `set_init_state` does."""
        env = self.env
        env.sim.set_state_from_flattened(state)
        env.sim.forward()
        env._check_success()
        env._post_process()
        env._update_observables(force=True)

    def step(self, action: Any) -> Any:
        with sharing_stages(self.env.sim):
            return self.env.step(action)

    def close(self) -> None:
        self.frames.use_own_context()
        self._compiled = None
        type(self.env)._destroy_sim(self.env)
