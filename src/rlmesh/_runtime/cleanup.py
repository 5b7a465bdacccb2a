"""The list of what must be released when a run, a task or a session ends."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator

Cleanup = Callable[[], Awaitable[object]]


class CleanupStack:
    """Cleanup steps, which run in the reverse of the order in which they were pushed.

    Pass `pop_all()` to `Driver.clean_up`, which runs every step whatever fails. Unlike an
    `ExitStack`, it can be emptied in part, and the rest stays for a later attempt.
    """

    def __init__(self) -> None:
        self._entries: list[Cleanup | CleanupStack] = []

    def push(self, *entries: Cleanup | CleanupStack) -> None:
        """Add steps, or the stacks of shorter-lived things. Those of one call run in order."""
        self._entries += reversed(entries)

    def pop_all(self) -> Iterator[Cleanup]:
        """Remove and give each step in turn, so that none is ever run twice."""
        while self._entries:
            if isinstance(entry := self._entries[-1], CleanupStack):
                yield from entry.pop_all()
                self._entries.remove(entry)
            else:
                self._entries.pop()
                yield entry
