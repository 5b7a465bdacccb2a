"""Hooks that film each episode. Frames are encoded on other threads, and only a few ever wait."""

from __future__ import annotations

import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlmesh._envs.vector import SAME_STEP
from rlmesh._rlmesh import RetryableError, warn_softly
from rlmesh._runtime.machine import cores
from rlmesh._runtime.owner_thread import OwnerThread, ThreadCall
from rlmesh._watch.hooks import FrameSources, Render, RunContext, RunHooks, StepEvent, native
from rlmesh._watch.pictures import NO_FRAMES, Picture, as_picture
from rlmesh.results import EpisodeResult, RunResult
from rlmesh.results.files import distinct_names, videos_of

if TYPE_CHECKING:
    from rlmesh._watch.clip import Clip

_MOST_WAITING = 8  # frames, for each episode in progress


@dataclass(slots=True)
class _Take:
    clips: list[Clip]
    encoder: OwnerThread
    waiting: deque[ThreadCall[None]] = field(default_factory=deque)

    def finish(self, keep: bool) -> list[Clip]:
        return [clip for clip in self.clips if clip.finish(keep)]


class Filming(RunHooks):
    def __init__(self, cameras: Sequence[str] | None, keep: str, fps: int, quality: int) -> None:
        if keep not in ("all", "failures"):
            raise ValueError(f'keep must be "all" or "failures", got {keep!r}')
        if isinstance(cameras, str):
            raise TypeError(f"cameras must be a list of labels, such as [{cameras!r}]")
        self.context: RunContext | None = None
        self._asked = None if cameras is None else list(dict.fromkeys(cameras))
        self._keep, self._settings = keep, (fps, quality)
        self._sources: FrameSources | None = None
        self._cameras: dict[str, str] = {}  # with the names of their files
        self._takes: dict[int, _Take] = {}
        self._encoders = [OwnerThread("video") for _ in range(min(cores(), 8))]
        self._warned: set[str] = set()

    def folder_of(self, episode: int) -> Path:
        raise NotImplementedError

    def filmed(self, result: EpisodeResult, clips: list[Clip], *, kept: bool) -> None:
        """The episode has ended, and its videos are whole."""

    def no_frames(self) -> None:
        warn_softly(f"no video is recorded, as {NO_FRAMES}")

    def on_run_start(self, context: RunContext) -> None:
        self.context, self._sources = context, None
        self._find_cameras()

    def _find_cameras(self) -> FrameSources:
        if self._sources is None:
            known = self.context is not None and self._asked != []
            sources = self.context.frame_sources() if self.context and known else FrameSources()
            cameras = sources.labels if self._asked is None else self._asked
            if not cameras and self._asked is None:
                self.no_frames()
            elif cameras:
                import rlmesh._watch.clip  # noqa: F401 (so that a missing extra is said at once)
            self._sources, self._cameras = sources, distinct_names(cameras)
        return self._sources

    def _warn_once(self, camera: str, message: str) -> None:
        if camera not in self._warned:
            self._warned.add(camera)
            warn_softly(message)

    def _begin(self, episode: int) -> _Take:
        from rlmesh._watch.clip import Clip

        folder = self.folder_of(episode)
        clips = [
            Clip(c, folder / f"{name}.mp4", *self._settings) for c, name in self._cameras.items()
        ]
        encoder = min(self._encoders, key=[take.encoder for take in self._takes.values()].count)
        self._takes[episode] = _Take(clips, encoder)
        return self._takes[episode]

    async def _picture(self, camera: str, event: StepEvent) -> Picture | None:
        sources = self._find_cameras()
        render = event.render or sources.render
        try:
            if (
                render is None
                or camera != (sources.render_label or "render")
                or camera in sources.roles
            ):
                return as_picture(event.read(camera))
            ended = event.terminated or event.truncated
            if ended and self.context and self.context.contract.autoreset_mode == SAME_STEP:
                return None  # the lane shows its next episode already
            return as_picture(await render.later() if isinstance(render, Render) else render())
        except RetryableError:
            raise
        except Exception as error:
            offered = "" if camera in sources.labels else f"; the env has {sources.labels}"
            self._warn_once(camera, f"a frame of {camera!r} is skipped: {error}{offered}")
            return None

    async def _cut(self, episode: int, *, keep: bool) -> list[Clip]:
        if (take := self._takes.pop(episode, None)) is None:
            return []
        (finishing := take.encoder.submit(take.finish, keep)).essential = True
        clips = await finishing
        for clip in take.clips:
            clip.raise_if_unwritten()
            if clip.failure is not None and clip.camera in self._cameras:
                del self._cameras[clip.camera]
                warn_softly(f"{clip.camera!r} is no longer recorded: {clip.failure}")
        return clips

    @native
    async def on_episode_start(self, *, episode: int, seed: int | None) -> None:
        await self._cut(episode, keep=False)  # it is being played again

    async def film(self, event: StepEvent) -> None:
        self._find_cameras()
        if not self._cameras:
            return
        take = self._takes.get(event.episode) or self._begin(event.episode)
        for clip in take.clips:
            if (
                clip.failure is None
                and (picture := await self._picture(clip.camera, event)) is not None
            ):
                take.waiting.append(take.encoder.submit(clip.add, picture))
        most = _MOST_WAITING
        if event.terminated or event.truncated:
            # Before the episode is saved, so that a resumed run films it if this fails.
            take.waiting += (take.encoder.submit(clip.close) for clip in take.clips)
            most = 0
        while take.waiting and (take.waiting[0].done or len(take.waiting) > most):
            if not (oldest := take.waiting.popleft()).done:
                await oldest
        for clip in take.clips:
            clip.raise_if_unwritten()

    on_step = native(film)

    @native
    async def on_episode_end(self, result: EpisodeResult) -> None:
        kept = self._keep == "all" or not result.success
        self.filmed(result, await self._cut(result.index, keep=kept), kept=kept)

    async def wrap(self, result: RunResult | None = None) -> None:
        takes, self._takes, self.context = self._takes.values(), {}, None
        calls = [take.encoder.submit(take.finish, False) for take in takes]
        for encoder in self._encoders:
            encoder.stop()
        for call in calls:
            await call

    on_run_end = native(wrap)


class RunVideos(Filming):
    """`video=`: the videos of a saved run, in its folder."""

    def __init__(self, out: Callable[[], Any], keep: str) -> None:
        """`out` gives the folder, which a suite settles only as it starts."""
        super().__init__(None, keep, fps=30, quality=60)
        self._out = out

    def on_run_start(self, context: RunContext) -> None:
        if isinstance(fps := context.contract.metadata.get("render_fps"), int | float) and fps >= 1:
            self._settings = round(min(fps, 120)), self._settings[1]
        self._folder = Path(self._out()).expanduser().absolute()
        super().on_run_start(context)

    def folder_of(self, episode: int) -> Path:
        shutil.rmtree(folder := videos_of(self._folder, episode), ignore_errors=True)
        return folder  # empty of an earlier sitting's

    def no_frames(self) -> None:
        raise ValueError(f"video was asked for, but {NO_FRAMES}")
