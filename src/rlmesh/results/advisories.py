"""Things about a run that its user should know."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator

from rlmesh._secrets import redact

_MOST = 200  # infos with ever new keys must not grow this without end


class RunAdvisory(str):
    """A message, with a `severity` of "caution" or "info"."""

    severity = "caution"

    @property
    def message(self) -> str:
        return str(self)


class Advisories:
    """Collects advisories, each kind once."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, RunAdvisory] = {}

    def __iter__(self) -> Iterator[RunAdvisory]:
        return iter(list(self._seen.values()))

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, message: str, *, once: Hashable = None, severity: str = "caution") -> bool:
        """Returns whether it is the first of its kind, which is `once` or else the message."""
        key = once or message
        if key in self._seen or len(self._seen) >= _MOST:
            return False
        self._seen[key] = RunAdvisory(redact(message))
        self._seen[key].severity = severity
        return True

    def report(self, severity: str, message: str) -> None:
        if severity == "warning":
            self.warn(message)
        else:
            self.add(message, severity=severity)

    def warn(self, message: str, *, once: Hashable = None) -> None:
        if self.add(message, once=once):
            warnings.warn(redact(message), stacklevel=2)
