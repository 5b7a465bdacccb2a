"""What all the tasks and lanes of one run or session share, and the hooks that it adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlmesh._episode.resources import LaneCounter
from rlmesh._options import PlayOptions, SessionOptions
from rlmesh._runtime.driver import Driver
from rlmesh._watch.progress import progress_hooks

if TYPE_CHECKING:
    from rlmesh._watch.viewer import Viewer


class RunResources:
    def __init__(self, options: SessionOptions, driver: Driver) -> None:
        self.driver = driver
        self.lane_counter = LaneCounter(
            survives_errors=getattr(options, "on_error", None) == "record"
        )
        self.viewer: Viewer | None = None
        if options.live_view is not None:
            from rlmesh._watch.viewer import Viewer

            self.viewer = Viewer(options.live_view)

    def hooks_for(self, tasks: Sequence[PlayOptions]) -> list[list[Any]]:
        """Each task's own, with those that its keywords ask for."""
        has_terminal = self.viewer is None or self.viewer.view.backend == "http"
        progress = progress_hooks(has_terminal and tasks[0].progress, [one.count for one in tasks])
        return [[*_videos(one), *one.all_hooks, *progress] for one in tasks]

    async def close_viewer(self) -> None:
        if self.viewer is not None:
            self.viewer.close()


def _videos(options: PlayOptions) -> list[Any]:
    if options.video is None:
        return []
    if options.out is None:
        raise ValueError("video= keeps videos in the run's folder, so pass out=, or use a Recorder")
    from rlmesh._watch.filming import RunVideos

    return [RunVideos(lambda: options.out, options.video)]
