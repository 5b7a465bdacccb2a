"""Spares MuJoCo from working out again what it has just worked out."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

# These are most of a model's 250 MB, and a GL context has its own copy of what it draws of them.
_ASSETS = ("tex_", "mesh_", "bvh_", "hfield_", "skin_")
_SETTINGS = ("opt", "stat", "vis")


class CompiledModel:
    """A MuJoCo model that can be made again what the compiler gave.

    Every array is either copied, to be put back, or made read-only, so that no change is missed.
    """

    def __init__(self, xml: str, frame_size: int) -> None:
        self._xml, self.model = xml, import_module("mujoco").MjModel.from_xml_string(xml)
        size = self.model.vis.global_  # which robosuite would enlarge by making a second context
        size.offwidth = max(size.offwidth, frame_size)
        size.offheight = max(size.offheight, frame_size)
        self._settings = {name: copy.copy(getattr(self.model, name)) for name in _SETTINGS}
        self._arrays = {}
        for name in dir(self.model):
            if isinstance(array := getattr(self.model, name), np.ndarray):
                if name.startswith(_ASSETS):
                    array.flags.writeable = False
                elif array.flags.writeable:
                    self._arrays[name] = array.copy()

    def can_stand_for(self, xml: str) -> bool:
        """Whether `restore` would give what compiling this XML would."""
        same = (getattr(self.model, name) == value for name, value in self._settings.items())
        return xml == self._xml and all(same)

    def restore(self) -> None:
        for name, array in self._arrays.items():
            getattr(self.model, name)[...] = array


@contextlib.contextmanager
def sharing_stages(sim: Any) -> Iterator[None]:
    """Within this, robosuite's `sim` finds contacts and inertias only once for each state.

    robosuite does so three times for each substep: for the env, for the controller, and in
    `mj_step`. The solver still runs each time, since each run starts from the last one's answer.
    Nothing but a step may change the model's dynamics or the mocap poses meanwhile.
    """
    mujoco, model, data = import_module("mujoco"), sim.model._model, sim.data._data
    known = None

    def state() -> bytes:
        return bytes(data.qpos) + bytes(data.qvel)

    def forward() -> None:
        nonlocal known
        if known == (now := state()):
            mujoco.mj_forwardSkip(model, data, mujoco.mjtStage.mjSTAGE_VEL, 0)
        else:
            mujoco.mj_forward(model, data)
            known = now

    def step() -> None:
        nonlocal known
        mujoco.mj_checkPos(model, data)  # each resets the data if the state has blown up
        mujoco.mj_checkVel(model, data)
        # With Euler's integrator, which LIBERO uses, `mj_step2` is the rest of `mj_step`.
        (mujoco.mj_step2 if known == state() else mujoco.mj_step)(model, data)
        known = None

    sim.forward, sim.step = forward, step
    try:
        yield
    finally:
        del sim.forward, sim.step
