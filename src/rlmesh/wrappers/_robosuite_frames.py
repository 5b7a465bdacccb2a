"""Puts off the drawing of a robosuite env's frames until they are read.

robosuite samples a camera by a timer, partway through a step or even in an earlier one. Turning the
observable off would upset that timer, and drawing after the step would give another frame. So every
observable runs as ever, but a camera only notes MuJoCo's abstract scene, which takes microseconds.
"""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

_Sensor = Callable[[dict[str, Any]], Any]
_DRAWN = re.compile(r"(?P<camera>.+)_(?P<kind>image|segmentation_[a-z]+)")


@dataclass(frozen=True, slots=True)
class _Undrawn:
    """Stands for a frame inside robosuite. It is no array, so nothing can mistake it for one."""

    draw: Callable[[], dict[str, Any]]
    """Draws once, and gives this frame and any that comes with it, by name."""


class DeferredFrames:
    """Makes a robosuite env, which may be yet to be initialized, draw only what it returns."""

    def __init__(self, simulator: Any) -> None:
        self._simulator = simulator
        self._skipped: Container[object] | None = ()
        self._mujoco = import_module("mujoco")
        self._macros = import_module("robosuite.macros")
        self._defaults = import_module("robosuite.utils.observables")
        for name, observable in getattr(simulator, "_observables", {}).items():
            observable._sensor = self._deferring(name, observable._sensor)
        # Each hard reset makes the sensors anew.
        self._create_sensors = simulator._create_camera_sensors
        simulator._create_camera_sensors = self._create_deferring_sensors
        self._get_undrawn = simulator._get_observations
        simulator._get_observations = self._get_observations

    @contextlib.contextmanager
    def skipping(self, names: Container[object] | None = None) -> Iterator[None]:
        """Within this, the env gives None for these frames, or by default for all that it can."""
        before, self._skipped = self._skipped, names
        try:
            yield
        finally:
            self._skipped = before

    def last(self, name: str) -> Any:
        """The frame of this name that the env last sampled, whether or not it was skipped."""
        with self.skipping(self._simulator.observation_names - {name}):
            return self._get_observations()[name]

    def use_own_context(self) -> None:
        """robosuite draws and frees in the thread's current GL context, which may be another's."""
        if context := getattr(self._simulator.sim, "_render_context_offscreen", None):
            context.gl_ctx.make_current()

    def _get_observations(self, force_update: bool = False) -> dict[str, Any]:
        observation: dict[str, Any] = self._get_undrawn(force_update)
        for name, value in observation.items():
            if isinstance(value, np.ndarray) and value.dtype.hasobject and not value.shape:
                skipped = self._skipped is None or name in self._skipped
                observation[name] = None if skipped else np.array(value.item().draw()[name])
        return observation

    def _create_deferring_sensors(self, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        sensors, names = self._create_sensors(*arguments, **keywords)
        return list(map(self._deferring, names, sensors)), names

    def _deferring(self, name: str, sensor: _Sensor) -> _Sensor:
        """A sensor that draws later. Only robosuite's own are known to read nothing else."""
        parts = _DRAWN.fullmatch(name)
        if not parts or sensor.__module__ != "robosuite.environments.robot_env":
            return sensor
        # The colour sensor leaves the depth in the cache, where the depth sensor finds it.
        names = [name, f"{parts['camera']}_depth"] if parts["kind"] == "image" else [name]

        def note_scene(cache: dict[str, Any]) -> Any:
            if self._needs_pixels(names):
                self.use_own_context()
                return sensor(cache)
            cache.update(dict.fromkeys(names, self._undrawn(name, sensor, parts["camera"])))
            return cache[name]

        note_scene.__modality__ = sensor.__modality__  # type: ignore[attr-defined]
        return note_scene

    def _needs_pixels(self, names: list[str]) -> bool:
        """Whether robosuite itself works on these frames, to join, corrupt or filter them."""
        observables = filter(None, map(self._simulator._observables.get, names))
        untouched = self._defaults.NO_CORRUPTION, self._defaults.NO_FILTER
        return self._macros.CONCATENATE_IMAGES or any(
            (one._corrupter, one._filter) != untouched for one in observables
        )

    def _undrawn(self, name: str, sensor: _Sensor, camera: str) -> _Undrawn:
        """Note all that the camera would draw now."""
        mujoco, sim = self._mujoco, self._simulator.sim
        context, model = sim._render_context_offscreen, sim.model._model
        # Making a scene takes 2 ms, so one is used again once no frame waits for it.
        spare = vars(context).setdefault("spare_scenes", [])
        scene = spare.pop() if spare else mujoco.MjvScene(model, context.scn.maxgeom)
        scene.flags[:] = context.scn.flags
        context.cam.type = mujoco.mjtCamera.mjCAMERA_FIXED
        context.cam.fixedcamid = sim.model.camera_name2id(camera)
        view = context.vopt, context.pert, context.cam, mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, sim.data._data, *view, scene)
        draw = functools.partial(self._draw, name, sensor, scene)
        weakref.finalize(draw, spare.append, scene)
        return _Undrawn(functools.cache(draw))

    def _draw(self, name: str, sensor: _Sensor, scene: Any) -> dict[str, Any]:
        """Run robosuite's sensor, with that scene in place of the present one."""
        sim, frames = self._simulator.sim, dict[str, Any]()
        context = sim._render_context_offscreen
        self.use_own_context()
        present, context.scn, context.render = context.scn, scene, self._render
        try:
            frames[name] = sensor(frames)
        finally:
            context.scn = present
            del context.render
        return frames

    def _render(self, width: int, height: int, camera_id: int, segmentation: bool = False) -> None:
        """Stands in for the context's own `render`, which would update its scene first."""
        mujoco, context = self._mujoco, self._simulator.sim._render_context_offscreen
        if width > context.con.offWidth or height > context.con.offHeight:
            size = context.model.vis.global_
            context.update_offscreen_size(max(width, size.offwidth), max(height, size.offheight))
        if segmentation:
            flags = mujoco.mjtRndFlag
            context.scn.flags[[flags.mjRND_SEGMENT.value, flags.mjRND_IDCOLOR.value]] = 1
        mujoco.mjr_render(mujoco.MjrRect(0, 0, width, height), context.scn, context.con)
