"""What a display of the live viewer is, and the state that it shares with the run."""

from __future__ import annotations

import threading
from typing import Protocol

from rlmesh._watch.frames import FrameReader, RgbImage, StepSnapshot
from rlmesh._watch.view import View


class Display(Protocol):
    """A terminal or a web page, which draws a ViewerState on its own thread and passes it keys."""

    @property
    def watched(self) -> bool:
        """Whether somebody is looking. If nobody is, snapshots are taken far less often."""

    def close(self) -> None: ...


class ViewerState:
    """What the displays should show, and what the user has asked for with their keys."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.source = view.source
        """The label of the frame source that was chosen. An env may not have it."""
        self.with_model = True
        """Whether the model's inputs are shown beside it."""
        self.latest: StepSnapshot | None = None
        self.version = 0
        """Counts changes to what should be shown. `changed` is notified of each."""
        self.changed = threading.Condition()
        self.off = self.quitting = self._skipping = False
        self._failures: list[str] = []
        self._due = 0.0
        """When the next snapshot is to be taken, on the monotonic clock."""

    def source_in(self, reader: FrameReader) -> str:
        """Return the chosen source if this env has it, or else its first."""
        return self.source if self.source in reader.labels else reader.labels[0]

    def images(self, snapshot: StepSnapshot) -> list[tuple[str, RgbImage]]:
        return snapshot.images(self.source_in(snapshot.reader), with_model=self.with_model)

    def _notify(self) -> None:
        with self.changed:
            self.version += 1
            self.changed.notify_all()

    def wake(self) -> None:
        """Have a snapshot taken at the next step, as when somebody has begun to watch."""
        self._due = 0.0

    def press(self, key: str) -> None:
        """Act on a key, from any thread: skip the episode, quit, or change what is shown."""
        labels = self.latest.reader.labels if self.latest else ()
        self._skipping |= key == "n"
        self.quitting |= key in ("q", "Escape")
        self.with_model ^= key == "m"
        if self.latest and key in ("Tab", "ArrowRight", "ArrowLeft"):
            place = labels.index(self.source_in(self.latest.reader))
            self.source = labels[(place + (-1 if key == "ArrowLeft" else 1)) % len(labels)]
        elif key.isdecimal() and 1 <= int(key) <= len(labels):
            self.source = labels[int(key) - 1]
        self.wake()
        self._notify()

    def fail(self, what: str, error: BaseException) -> None:
        """Note, from any thread, that `what` has failed. The run's own thread gives the warning."""
        self._failures.append(f"{what} is off: {error}")
