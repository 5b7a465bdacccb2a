"""What all the tasks of one run, or all the runs of one session, share."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlmesh._episode.resources import LaneCounter, TaskResources
from rlmesh._runtime.cleanup import CleanupStack
from rlmesh._runtime.driver import Driver
from rlmesh._watch.view import View

if TYPE_CHECKING:
    from rlmesh._watch.viewer import Viewer


@dataclass(frozen=True, slots=True)
class RunResources:
    """The driver, the count of busy lanes, the live viewer, and the run's cleanup stack."""

    driver: Driver
    lane_counter: LaneCounter
    viewer: Viewer | None
    cleanup: CleanupStack = field(default_factory=CleanupStack)

    @classmethod
    def create(
        cls, driver: Driver, view: View | None, *, survives_errors: bool = False
    ) -> RunResources:
        counter = LaneCounter(survives_errors=survives_errors)
        if view is None:
            return cls(driver, counter, None)
        from rlmesh._watch.viewer import Viewer

        return cls(driver, counter, Viewer(view))

    def for_task(self, cleanup: CleanupStack) -> TaskResources:
        return TaskResources(lane_counter=self.lane_counter, cleanup=cleanup)

    @property
    def quitting(self) -> bool:
        """Whether somebody has asked, from the viewer, for the run to end."""
        return self.viewer is not None and self.viewer.quitting

    def forget_quit(self) -> None:
        """A session goes on after the viewer's key has ended one of its runs or episodes."""
        if self.viewer is not None:
            self.viewer.quitting = False

    async def close_viewer(self) -> None:
        if self.viewer is not None:
            self.viewer.close()
