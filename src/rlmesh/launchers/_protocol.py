"""x"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from rlmesh.launchers._shipping.packing import Shipment


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchRequest:
    """It comes from the run that started this process, never from a client."""

    shipment: Shipment | None
    """It is None if the worker has been sent it before."""
    index: int
    """Which of the shipment's Recipes or models to serve."""
    argv: list[str]
    token: str


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchResult:
    address: str = ""
    rule: bytes | None = None
    """The env's success rule, pickled, if it is a function and so cannot be in its contract."""
    failure: str | None = None


class WorkerHandle(Protocol):
    """One worker, which starts with its first order. `dismiss` and `kill` do not block."""

    def serve(self, order: LaunchRequest, seconds: float | None) -> LaunchResult:
        """In place of what it was serving."""

    def exit_reason(self) -> str | None:
        """How it died, if it has."""

    def dismiss(self) -> None:
        """Have it close what it serves, and end."""

    def wait(self, seconds: float) -> object: ...

    def kill(self) -> None: ...


class Launcher(Protocol):
    shares_files: bool
    """Whether its workers can import what this process can."""

    def open(self) -> None: ...

    def host(self, kind: str) -> WorkerHandle:
        """For an "env" or a "model"."""

    def close(self) -> None: ...
