"""The live viewer, which takes snapshots of a run for a terminal or a web page to show.

The run only copies an observation, at most `fps` times a second. Displays do the rest on their own
threads, and whatever fails in them only turns them off.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Protocol

from rlmesh._data.values import Observation, snapshot
from rlmesh._episode.lane import Lane, StepObserver
from rlmesh._rlmesh import RetryableError, warn_softly
from rlmesh._runtime.timers import Sleep
from rlmesh._watch.display import Display, ViewerState
from rlmesh._watch.frames import NO_FRAMES, FrameReader, StepSnapshot
from rlmesh._watch.hooks import RunContext
from rlmesh._watch.view import View
from rlmesh.adapters import Image

_UNWATCHED_SECONDS = 1.0


class ViewedTask(RunContext, Protocol):
    """What the viewer asks about the env and the model that it shows."""

    def model_images(self) -> Mapping[str, Image]:
        """The model's image inputs, by name."""


class Viewer(ViewerState):
    """Follows one episode at a time, and publishes snapshots of it to displays that it opens."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._displays: list[Display] | None = None
        """They are opened with the first snapshot."""
        self._followed: Lane | None = None

    def step_observer(self, task: ViewedTask, lane: Lane, name: str | None) -> StepObserver:
        """Make what `lane` tells of each observation."""
        reader: list[FrameReader] = []  # filled by the first snapshot
        take = partial(self._take_snapshot, task, lane, name, reader)
        return SimpleNamespace(
            wants_frames=partial(self._is_due, lane), observe=partial(self._observe, lane, take)
        )

    def _is_due(self, lane: Lane) -> bool:
        return self._followed in (None, lane) and not self.off and time.monotonic() >= self._due

    async def _observe(
        self,
        lane: Lane,
        take_snapshot: Callable[[Observation], Awaitable[None]],
        observation: Observation,
        *,
        whole: bool,
        ended: bool,
    ) -> bool:
        if self._followed in (None, lane) and not self.off:
            self._followed = lane
            if whole and self._is_due(lane):
                await self._close_on_failure(take_snapshot(observation))
            skip = self._skipping and lane.tally.steps and lane.env.contract.resets_lanes
            if skip or ended:
                self._followed, self._skipping = None, False
            if skip:
                return True
        elif self._followed is not None and self._followed.episode is None:
            self._followed = None  # its episode has failed, or met a cap
        if self._failures:
            self._warn_of_failures()
        return self.quitting

    async def _close_on_failure(self, work: Awaitable[None]) -> None:
        try:
            await work
        except RetryableError:
            raise  # the env is lost, which is no fault of the viewer's
        except Exception as error:
            self.fail("the viewer", error)
            self.close()

    async def _take_snapshot(
        self,
        task: ViewedTask,
        lane: Lane,
        name: str | None,
        reader: list[FrameReader],
        observation: Observation,
    ) -> None:
        if not reader:
            sources = task.frame_sources()
            if not sources.labels:
                raise ValueError(NO_FRAMES)
            reader.append(
                FrameReader(
                    task.contract, sources.labels, sources.render_label, task.model_images()
                )
            )
        if self._displays is None:
            await self._open_displays(reader[0])
        began, tally, episode = time.monotonic(), lane.tally, lane.episode
        renders = self.source_in(reader[0]) == reader[0].render_label
        seed = "" if episode is None or episode.seed is None else f"seed {episode.seed}"
        self.latest = StepSnapshot(
            reader=reader[0],
            observation=snapshot(observation),
            render=snapshot(await lane.env.render()) if renders else None,
            title=", ".join(filter(None, [name or task.contract.id, seed])),
            step=tally.steps,
            reward=tally.reward,
            success=tally.success_final,
        )
        self._notify()
        watched = any(display.watched for display in self._displays or ())
        pause = 1 / self.view.fps if watched else _UNWATCHED_SECONDS
        self._due = began + max(pause, 2 * (time.monotonic() - began))  # a slow render gets half

    async def _open_displays(self, reader: FrameReader) -> None:
        from rlmesh._watch.terminal import TerminalDisplay
        from rlmesh._watch.web import WebDisplay

        if self.source not in (None, *reader.labels):
            self._failures.append(f"there is no source {self.source!r} among {reader.labels}")
        self._displays = []
        for name, kind in (("http", WebDisplay), ("terminal", TerminalDisplay)):
            if self.view.backend in (name, "both"):
                try:
                    self._displays.append(display := kind(self))
                except Exception as error:
                    self.fail(f"the {name} viewer", error)
                    continue
                while self.view.wait and not display.watched:
                    await Sleep(0.05)
        self.off = not self._displays

    def _warn_of_failures(self) -> None:
        while self._failures:
            warn_softly(self._failures.pop(0))

    def close(self) -> None:
        displays, self._displays, self.off = self._displays or [], [], True
        self._notify()
        for display in displays:
            try:
                display.close()
            except Exception as error:
                self.fail("the viewer", error)
        self._warn_of_failures()
