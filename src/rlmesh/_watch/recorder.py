"""`Recorder`, and the hooks with which it captures a run."""

from __future__ import annotations

import bisect
import datetime
import errno
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlmesh._data.arguments import whole_number
from rlmesh._data.values import sanitize_metadata
from rlmesh._episode.ports import uuid7
from rlmesh._rlmesh import warn_softly
from rlmesh._secrets import redact
from rlmesh._watch import bundle
from rlmesh._watch.bundle import Media, RecordedEpisode, Workload
from rlmesh._watch.hooks import RunContext, RunHooks, StepEvent, native
from rlmesh._watch.video_hooks import VideoHooks
from rlmesh.results import EpisodeResult, RunResult
from rlmesh.results.files import distinct_names, file_name
from rlmesh.results.text import strict_json

if TYPE_CHECKING:
    from rlmesh._watch.video_writer import VideoWriter

_ARCHIVES = {"zip": True, "folder": False, "dir": False}


class Recorder:
    """Gathers the results and videos of any number of runs, to export as one bundle."""

    def __init__(
        self, *, result_set_id: str | None = None, fps: int = 30, quality: int = 60
    ) -> None:
        """`quality` is from 1 to 100, and higher gives larger files."""
        self.fps, self.quality = whole_number("fps", fps, 1), whole_number("quality", quality, 1)
        if quality > 100:
            raise ValueError(f"quality must be at most 100, got {quality}")
        self.result_set_id = result_set_id or uuid7()
        self.workloads: list[Workload] = []
        self._staging: tempfile.TemporaryDirectory[str] | None = None
        self._closed = False

    def _add_workload(
        self,
        model: str,
        env: str,
        task: str | None,
        config: Mapping[str, object] | None,
        included: bool,
    ) -> Workload:
        config = redact(sanitize_metadata(config or {}))
        model, env, task = (
            redact(str(name)) for name in (model, env, env if task is None else task)
        )
        self.workloads.append(
            Workload(model=model, env=env, task=task, config=config, included_in_metrics=included)
        )
        return self.workloads[-1]

    def add(
        self,
        result: RunResult,
        *,
        model: str,
        env: str,
        task: str | None = None,
        config: Mapping[str, object] | None = None,
        included_in_metrics: bool = True,
    ) -> Workload:
        """Record a finished run, without videos."""
        episodes = [RecordedEpisode.of(e, e.index, included_in_metrics) for e in result.episodes]
        workload = self._add_workload(model, env, task, config, included_in_metrics)
        workload.episodes += episodes
        return workload

    def capture(
        self,
        *,
        model: str,
        env: str,
        task: str | None = None,
        config: Mapping[str, object] | None = None,
        included_in_metrics: bool = True,
        cameras: Sequence[str] | None = None,
        keep: Literal["all", "failures"] = "all",
        session: RunContext | None = None,
        video_info_keys: Sequence[str] = ("video_artifact_path", "video_url"),
    ) -> RunHooks:
        """Hooks that record each episode, with a video from each of `cameras`: all, by default.

        `session` is for calling the hooks by hand, without `on_run_start`.
        """
        hooks = _CaptureHooks(self, cameras, keep, included_in_metrics, video_info_keys)
        hooks.context = session
        hooks.workload = self._add_workload(model, env, task, config, included_in_metrics)
        names = (
            f"w{len(self.workloads) - 1:03d}-{file_name(hooks.workload.model)}",
            file_name(hooks.workload.task),
        )
        hooks.place = Path("media", *names)
        return hooks

    def _staging_folder(self) -> Path:
        if self._closed:
            raise RuntimeError("the recorder is closed, and its videos are deleted")
        self._staging = self._staging or tempfile.TemporaryDirectory(prefix="rlmesh-media-")
        return Path(self._staging.name)

    def to_dict(self, *, recorded_at: str | datetime.datetime | None = None) -> dict[str, Any]:
        """Return what result.json would hold."""
        moment = recorded_at or datetime.datetime.now(datetime.timezone.utc)
        return {
            "schema": bundle.SCHEMA,
            "resultSetId": self.result_set_id,
            "recordedAt": moment if isinstance(moment, str) else moment.isoformat(),
            "workloads": [workload.to_dict() for workload in self.workloads],
        }

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        archive: bool | str | None = None,
        recorded_at: str | datetime.datetime | None = None,
    ) -> Path:
        """Write result.json and the videos: as a zip if `path` ends so, and else as a folder."""
        if not (isinstance(archive, bool | None) or archive in _ARCHIVES):
            raise ValueError(f'archive must be a bool, "zip", "folder" or "dir", got {archive!r}')
        target = Path(path).expanduser()
        zipped = _ARCHIVES[archive] if isinstance(archive, str) else archive
        zipped = target.suffix.lower() == ".zip" if zipped is None else zipped
        episodes = (episode for workload in self.workloads for episode in workload.episodes)
        media = {one.path: self._staging_folder() / one.path for e in episodes for one in e.media}
        document = strict_json(self.to_dict(recorded_at=recorded_at), indent=2) + "\n"
        (bundle.write_zip if zipped else bundle.write_folder)(target, document, media)
        return target

    def close(self) -> None:
        """Delete the videos that are staged here, so export first."""
        self._closed = True
        if self._staging is not None:
            self._staging.cleanup()

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _CaptureHooks(VideoHooks):
    """Adds each episode of a run to one workload, with its videos and any that its infos name."""

    workload: Workload
    place: Path
    """The folder of its media, relative to the root of the bundle."""

    def __init__(
        self,
        recorder: Recorder,
        cameras: Sequence[str] | None,
        keep: str,
        included: bool,
        info_keys: Sequence[str],
    ) -> None:
        super().__init__(cameras, keep, recorder.fps, recorder.quality)
        self._recorder, self._included, self._info_keys = recorder, included, tuple(info_keys)
        self._first, self._running = 0, False
        self._named: dict[int, dict[str, str | os.PathLike[str]]] = {}
        """For each episode, the video files that its infos have named, by key."""

    def on_run_start(self, context: RunContext) -> None:
        if self._running:
            raise ValueError("a capture follows one run at a time; give each Task its own hooks")
        self._first = self.workload.episodes[-1].index + 1 if self.workload.episodes else 0
        self._running = True
        super().on_run_start(context)

    def _bundle_path(self, episode: int) -> Path:
        return self.place / f"ep{self._first + episode:05d}"

    def folder_of(self, episode: int) -> Path:
        return self._recorder._staging_folder() / self._bundle_path(episode)

    @native
    async def on_step(self, event: StepEvent) -> None:
        found = ((key, event.info.get(key)) for key in self._info_keys)
        if named := {
            key: name for key, name in found if isinstance(name, str | os.PathLike) and name
        }:
            self._named.setdefault(event.episode, {}).update(named)
        await self.record_step(event)

    def _copy_named_video(
        self, key: str, named: str | os.PathLike[str], episode: int, taken: list[Media]
    ) -> Media | None:
        """Copy a video that `info[key]` named into the bundle, or warn and return None."""
        try:  # an env on another machine must not be able to name any file on this one
            source = Path(named).resolve(strict=True)
            if not (source.is_file() and source.is_relative_to(Path.cwd().resolve())):
                raise OSError("it is not a regular file under the working directory")
            stem = distinct_names([key], [Path(one.path).stem for one in taken])[key]
            kind = file_name(source.suffix[1:].lower() or "mp4")
            (folder := self.folder_of(episode)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / f"{stem}.{kind}")
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            message = f"info[{key!r}] is not a readable local file, so is left out: {error}"
            warn_softly(message)
            return None
        return Media(camera=key, path=f"{self._bundle_path(episode)}/{stem}.{kind}", format=kind)

    def videos_finished(
        self, result: EpisodeResult, writers: list[VideoWriter], *, kept: bool
    ) -> None:
        place, fps = self._bundle_path(result.index), self._recorder.fps
        media = [
            Media(
                camera=writer.camera,
                path=f"{place}/{writer.path.name}",
                frame_count=writer.frames,
                width=writer.width,
                height=writer.height,
                fps=fps,
            )
            for writer in writers
        ]
        for key, named in self._named.pop(result.index, {}).items():
            if kept and (copy := self._copy_named_video(key, named, result.index, media)):
                media.append(copy)
        episode = RecordedEpisode.of(result, self._first + result.index, self._included, (*media,))
        bisect.insort(self.workload.episodes, episode, key=lambda one: one.index)

    @native
    async def on_run_end(self, result: RunResult) -> None:
        self._running, self._named, first = False, {}, self._first
        # The metrics are the run's: with episodes saved before, and without any past an early stop.
        recorded = {one.index: one for one in self.workload.episodes}
        if result.until_width is not None:
            last = first + result.num_episodes + result.num_missing
            recorded = {index: one for index, one in recorded.items() if index < last}
        for one in result.episodes:
            recorded.setdefault(
                first + one.index, RecordedEpisode.of(one, first + one.index, self._included)
            )
        self.workload.episodes[:] = (recorded[index] for index in sorted(recorded))
        await self.stop_recording()
