"""The live viewer: which moments it takes from a run, and what its keys do.

The run only copies an observation, at most `fps` times a second. Displays do the rest on their own
threads, and whatever fails in them only turns them off.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from rlmesh._data.values import snapshot
from rlmesh._episode.lane import Lane
from rlmesh._rlmesh import RetryableError, warn_softly
from rlmesh._runtime.timers import Sleep
from rlmesh._watch.hooks import RunContext
from rlmesh._watch.pictures import NO_FRAMES, Picture
from rlmesh._watch.scene import Scene, Studio
from rlmesh._watch.view import View
from rlmesh.adapters import Image

_UNWATCHED_SECONDS = 1.0


class ViewedTask(RunContext, Protocol):
    """What the viewer asks about the env and the model that it shows."""

    def model_images(self) -> Mapping[str, Image]:
        """The model's image inputs, by name."""


class Display(Protocol):
    @property
    def watched(self) -> bool: ...

    def close(self) -> None: ...


class Viewer:
    def __init__(self, view: View) -> None:
        self.view, self.source, self.with_model = view, view.source, True
        self.scene: Scene | None = None
        self.version = 0
        """Counts changes to what should be shown. `changed` is notified of each."""
        self.changed = threading.Condition()
        self.off = self.quitting = False
        self._displays: list[Display] | None = None
        self._failures: list[str] = []
        self._followed: Lane | None = None
        self._skipping, self._due = False, 0.0

    def step_observer(self, pair: ViewedTask, lane: Lane, task: str | None) -> Callable[..., Any]:
        """For that lane to call with each observation. It returns whether to end the episode."""
        studio: list[Studio] = []

        async def look(observation: Any, ended: bool) -> bool:
            if self._followed in (None, lane) and not self.off:
                self._followed = lane
                if time.monotonic() >= self._due:
                    await self._guarded(self._take(pair, lane, task, studio, observation))
                cut = self._skipping and lane.tally.steps and pair.contract.resets_lanes
                if cut or ended:
                    self._followed, self._skipping = None, False
                if cut:
                    return True
            elif self._followed is not None and self._followed.episode is None:
                self._followed = None  # its episode has failed, or met a cap
            if self._failures:
                self._report()
            return self.quitting

        return look

    async def _guarded(self, work: Any) -> None:
        try:
            await work
        except RetryableError:
            raise  # the env is lost, which is no fault of the viewer's
        except Exception as error:
            self.fail("the viewer", error)
            self.close()

    async def _take(
        self, pair: ViewedTask, lane: Lane, task: str | None, studio: list[Studio], observation: Any
    ) -> None:
        if not studio:
            sources = pair.frame_sources()
            if not sources.labels:
                raise ValueError(NO_FRAMES)
            studio.append(
                Studio(pair.contract, sources.labels, sources.render_label, pair.model_images())
            )
        if self._displays is None:
            await self._open(studio[0])
        began, tally, episode = time.monotonic(), lane.tally, lane.episode
        renders = self.source_in(studio[0]) == studio[0].render_label
        seed = "" if episode is None or episode.seed is None else f"seed {episode.seed}"
        self.scene = Scene(
            studio=studio[0],
            observation=snapshot(observation),
            render=snapshot(await lane.env.render()) if renders else None,
            title=", ".join(filter(None, [task or pair.contract.id, seed])),
            step=tally.steps,
            reward=tally.reward,
            success=tally.success_final,
        )
        self._tell()
        watched = any(display.watched for display in self._displays or ())
        pause = 1 / self.view.fps if watched else _UNWATCHED_SECONDS
        self._due = began + max(pause, 2 * (time.monotonic() - began))  # a slow render gets half

    async def _open(self, studio: Studio) -> None:
        from rlmesh._watch.terminal import Terminal
        from rlmesh._watch.web import Web

        if self.source not in (None, *studio.labels):
            self._failures.append(f"there is no source {self.source!r} among {studio.labels}")
        self._displays = []
        for name, kind in (("http", Web), ("terminal", Terminal)):
            if self.view.backend in (name, "both"):
                try:
                    self._displays.append(display := kind(self))
                except Exception as error:
                    self.fail(f"the {name} viewer", error)
                    continue
                while self.view.wait and not display.watched:
                    await Sleep(0.05)
        self.off = not self._displays

    def source_in(self, studio: Studio) -> str:
        return self.source if self.source in studio.labels else studio.labels[0]

    def pictures(self, scene: Scene) -> list[tuple[str, Picture]]:
        return scene.pictures(self.source_in(scene.studio), with_model=self.with_model)

    def _tell(self) -> None:
        with self.changed:
            self.version += 1
            self.changed.notify_all()

    def wake(self) -> None:
        """Somebody has begun to watch."""
        self._due = 0.0

    def press(self, key: str) -> None:
        """From any thread."""
        labels = self.scene.studio.labels if self.scene else ()
        self._skipping |= key == "n"
        self.quitting |= key in ("q", "Escape")
        self.with_model ^= key == "m"
        if self.scene and key in ("Tab", "ArrowRight", "ArrowLeft"):
            place = labels.index(self.source_in(self.scene.studio))
            self.source = labels[(place + (-1 if key == "ArrowLeft" else 1)) % len(labels)]
        elif key.isdecimal() and 1 <= int(key) <= len(labels):
            self.source = labels[int(key) - 1]
        self.wake()
        self._tell()

    def fail(self, what: str, error: BaseException) -> None:
        """From any thread. The warning is left to the run's."""
        self._failures.append(f"{what} is off: {error}")

    def _report(self) -> None:
        while self._failures:
            warn_softly(self._failures.pop(0))

    def close(self) -> None:
        displays, self._displays, self.off = self._displays or [], [], True
        self._tell()
        for display in displays:
            try:
                display.close()
            except Exception as error:
                self.fail("the viewer", error)
        self._report()
