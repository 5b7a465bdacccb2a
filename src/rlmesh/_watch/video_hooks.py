"""Hooks that record videos. Frames are encoded on other threads, and only a few ever wait."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rlmesh._envs.autoreset import SAME_STEP
from rlmesh._rlmesh import RetryableError, warn_softly
from rlmesh._runtime.machine import cores
from rlmesh._runtime.owner_thread import OwnerThread, ThreadCall
from rlmesh._watch.frames import NO_FRAMES, RgbImage, to_rgb
from rlmesh._watch.hooks import FrameSources, Render, RunContext, RunHooks, StepEvent, native
from rlmesh.results import EpisodeResult, RunResult
from rlmesh.results.files import distinct_names, videos_of

if TYPE_CHECKING:
    from rlmesh._watch.video_writer import VideoWriter

_MAX_QUEUED = 8  # frames, for each episode in progress


@dataclass(slots=True)
class _EpisodeVideos:
    """The videos of an episode in progress, with the thread that encodes them and its queue."""

    writers: list[VideoWriter]
    encoder: OwnerThread
    queued: deque[ThreadCall[None]] = field(default_factory=deque)

    def finish(self, keep: bool) -> list[VideoWriter]:
        """Keep or discard them all, and return those that are now files."""
        return [writer for writer in self.writers if writer.finish(keep)]


class VideoHooks(RunHooks):
    """Records a video of each episode from each camera. A subclass says where they go."""

    def __init__(self, cameras: Sequence[str] | None, keep: str, fps: int, quality: int) -> None:
        if keep not in ("all", "failures"):
            raise ValueError(f'keep must be "all" or "failures", got {keep!r}')
        if isinstance(cameras, str):
            raise TypeError(f"cameras must be a list of labels, such as [{cameras!r}]")
        self.context: RunContext | None = None
        self._requested = None if cameras is None else list(dict.fromkeys(cameras))
        self._keep, self._settings = keep, (fps, quality)
        self._sources: FrameSources | None = None
        self._cameras: dict[str, str] = {}  # with the names of their files
        self._episodes: dict[int, _EpisodeVideos] = {}
        self._encoders = [OwnerThread("video") for _ in range(min(cores(), 8))]
        self._warned: set[str] = set()

    def folder_of(self, episode: int) -> Path:
        """Return the folder for that episode's videos, as it begins."""
        raise NotImplementedError

    def videos_finished(
        self, result: EpisodeResult, writers: list[VideoWriter], *, kept: bool
    ) -> None:
        """Called as an episode ends, with its videos. `kept` is False if none was wanted."""

    def no_frames(self) -> None:
        """Called if the env has neither cameras nor a render."""
        warn_softly(f"no video is recorded, as {NO_FRAMES}")

    def on_run_start(self, context: RunContext) -> None:
        self.context, self._sources = context, None
        self._find_cameras()

    def _find_cameras(self) -> FrameSources:
        """Settle, once for each run, which cameras are recorded."""
        if self._sources is None:
            known = self.context is not None and self._requested != []
            sources = self.context.frame_sources() if self.context and known else FrameSources()
            cameras = sources.labels if self._requested is None else self._requested
            if not cameras and self._requested is None:
                self.no_frames()
            elif cameras:
                import rlmesh._watch.video_writer  # noqa: F401 (to report a missing extra now)
            self._sources, self._cameras = sources, distinct_names(cameras)
        return self._sources

    def _warn_once(self, camera: str, message: str) -> None:
        if camera not in self._warned:
            self._warned.add(camera)
            warn_softly(message)

    def _begin_episode(self, episode: int) -> _EpisodeVideos:
        from rlmesh._watch.video_writer import VideoWriter

        folder = self.folder_of(episode)
        writers = [
            VideoWriter(c, folder / f"{name}.mp4", *self._settings)
            for c, name in self._cameras.items()
        ]
        encoder = min(
            self._encoders, key=[videos.encoder for videos in self._episodes.values()].count
        )
        self._episodes[episode] = _EpisodeVideos(writers, encoder)
        return self._episodes[episode]

    async def _frame(self, camera: str, event: StepEvent) -> RgbImage | None:
        """Read one camera's frame of this step. Returns None if that frame is to be skipped."""
        sources = self._find_cameras()
        render = event.render or sources.render
        try:
            if (
                render is None
                or camera != (sources.render_label or "render")
                or camera in sources.roles
            ):
                return to_rgb(event.read(camera))
            ended = event.terminated or event.truncated
            if ended and self.context and self.context.contract.autoreset_mode == SAME_STEP:
                return None  # the lane shows its next episode already
            return to_rgb(await render.later() if isinstance(render, Render) else render())
        except RetryableError:
            raise
        except Exception as error:
            offered = "" if camera in sources.labels else f"; the env has {sources.labels}"
            self._warn_once(camera, f"a frame of {camera!r} is skipped: {error}{offered}")
            return None

    async def _finish_episode(self, episode: int, *, keep: bool) -> list[VideoWriter]:
        """Keep or discard an episode's videos, and stop recording any camera that has failed."""
        if (videos := self._episodes.pop(episode, None)) is None:
            return []
        (finishing := videos.encoder.submit(videos.finish, keep)).essential = True
        writers = await finishing
        for writer in videos.writers:
            writer.raise_if_unwritten()
            if writer.failure is not None and writer.camera in self._cameras:
                del self._cameras[writer.camera]
                warn_softly(f"{writer.camera!r} is no longer recorded: {writer.failure}")
        return writers

    @native
    async def on_episode_start(self, *, episode: int, seed: int | None) -> None:
        await self._finish_episode(episode, keep=False)  # it is being played again

    async def record_step(self, event: StepEvent) -> None:
        """Queue this step's frames, and wait only if the encoder has fallen behind."""
        self._find_cameras()
        if not self._cameras:
            return
        videos = self._episodes.get(event.episode) or self._begin_episode(event.episode)
        for writer in videos.writers:
            if (
                writer.failure is None
                and (image := await self._frame(writer.camera, event)) is not None
            ):
                videos.queued.append(videos.encoder.submit(writer.add, image))
        allowed = _MAX_QUEUED
        if event.terminated or event.truncated:
            # Before the episode is saved, so that a resumed run records it if this fails.
            videos.queued += (videos.encoder.submit(writer.close) for writer in videos.writers)
            allowed = 0
        while videos.queued and (videos.queued[0].done or len(videos.queued) > allowed):
            if not (oldest := videos.queued.popleft()).done:
                await oldest
        for writer in videos.writers:
            writer.raise_if_unwritten()

    on_step = native(record_step)

    @native
    async def on_episode_end(self, result: EpisodeResult) -> None:
        kept = self._keep == "all" or not result.success
        self.videos_finished(result, await self._finish_episode(result.index, keep=kept), kept=kept)

    async def stop_recording(self, result: RunResult | None = None) -> None:
        """Discard the videos of unfinished episodes, and stop the encoders."""
        unfinished, self._episodes, self.context = self._episodes.values(), {}, None
        calls = [videos.encoder.submit(videos.finish, False) for videos in unfinished]
        for encoder in self._encoders:
            encoder.stop()
        for call in calls:
            await call

    on_run_end = native(stop_recording)


class RunVideos(VideoHooks):
    """Keeps the videos that `video=` asks for, in the folder of the saved run."""

    def __init__(self, out: Callable[[], str | os.PathLike[str] | None], keep: str) -> None:
        """`out` gives the folder, which a suite settles only as it starts."""
        super().__init__(None, keep, fps=30, quality=60)
        self._out = out

    def on_run_start(self, context: RunContext) -> None:
        if isinstance(fps := context.contract.metadata.get("render_fps"), int | float) and fps >= 1:
            self._settings = round(min(fps, 120)), self._settings[1]
        out = self._out()
        assert out is not None  # a run with `video` and no `out` is refused before it starts
        self._folder = Path(out).expanduser().absolute()
        super().on_run_start(context)

    def folder_of(self, episode: int) -> Path:
        shutil.rmtree(folder := videos_of(self._folder, episode), ignore_errors=True)
        return folder  # empty of an earlier run's videos

    def videos_finished(
        self, result: EpisodeResult, writers: list[VideoWriter], *, kept: bool
    ) -> None:
        if not writers:  # any that are there are of an earlier run's attempt
            shutil.rmtree(videos_of(self._folder, result.index), ignore_errors=True)

    def no_frames(self) -> None:
        raise ValueError(f"video was asked for, but {NO_FRAMES}")
