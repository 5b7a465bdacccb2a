"""Work that many lanes may find necessary at the same moment, such as dialling again."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from rlmesh._run.pending import Pending


class Joint:
    """The first to ask does the work. Whoever asks meanwhile shares its outcome."""

    def __init__(self) -> None:
        self.busy = False
        self._others: list[Pending[None]] = []

    async def do(self, work: Callable[[], Awaitable[object]]) -> None:
        if self.busy:
            self._others.append(done := Pending[None]())
            await done
            return
        self.busy = True
        try:
            await work()
        except BaseException as error:
            self._tell(error if isinstance(error, Exception) else InterruptedError("cancelled"))
            raise
        self._tell(None)

    def _tell(self, error: Exception | None) -> None:
        others, self._others, self.busy = self._others, [], False
        for other in others:
            other.finish(error=error)
