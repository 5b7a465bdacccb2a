"""What a launcher must do, and what it passes between a run and a worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from rlmesh._rlmesh import LostConnectionError as LostConnectionError
from rlmesh._rlmesh import NoRoomError as NoRoomError
from rlmesh._rlmesh import RequestTimeoutError as RequestTimeoutError

if TYPE_CHECKING:
    from rlmesh._venvs.environment import Environment
    from rlmesh.launchers._shipping.by_name import ByName
    from rlmesh.launchers._shipping.packing import Shipment


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerInfo:
    """Which of a run's workers is wanted."""

    kind: Literal["env", "model"]
    index: int
    """Its number among those of its kind, from 0. A replacement has the same."""
    count: int
    """How many of its kind the run expects to have. With workers="auto", it may have more."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchRequest:
    """Tells a worker what to serve next. A launcher only carries it there, by pickling.

    It holds code, so send it over a channel that nobody else can write to.
    """

    shipment: Shipment | ByName | None
    """The run's factories or its model. It is None if the worker has been sent them before."""
    index: int
    """Which of those to serve: for an env, the number of its task."""
    argv: list[str]
    token: str
    """What the worker's server is to ask of its clients."""
    environment: Environment | None = None
    """Where the env must be built, if that is not in the run's own Python environment."""
    worker: int = 0
    """The worker's index, by which envs are spread over the GPUs."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchResult:
    """A worker's answer to a request. A launcher only carries it back, by pickling."""

    address: str = ""
    rule: bytes | None = None
    """The env's success rule, pickled, if it is a function and so cannot be in its contract."""
    failure: str | None = None
    """Why the env or the model could not be built."""


class WorkerHandle(Protocol):
    """A run's hold on one worker, which starts only with its first request.

    `serve` and `exit_reason` are called on a thread that belongs to this worker. The others may be
    called from any thread, more than once, before the worker has started, and during `serve`. After
    `stop` or `kill`, `serve` must not start it.
    """

    def serve(self, request: LaunchRequest, timeout: float | None) -> LaunchResult:
        """Pass the request to the worker's `WorkerServer`, and return what that returns.

        Raise LostConnectionError if the worker dies, RequestTimeoutError after `timeout` seconds,
        and NoRoomError if there is nowhere to start it.
        """

    def stop(self) -> None:
        """Ask the worker to close what it serves and to exit. Do not wait for that."""

    def wait(self, seconds: float) -> object:
        """Wait for the worker to exit, for that long at most."""

    def kill(self) -> None:
        """End the worker at once. Every handle gets this as a run ends, so close channels here."""

    def exit_reason(self) -> str | None:
        """How the worker died, if it has and that is known. This is added to the run's error."""
        return None


@runtime_checkable
class Launcher(Protocol):
    """Starts a run's workers. Subclass it, and you need only define `create_worker`."""

    shares_files: bool = False
    """Whether workers can import what this process can. If not, the user's files are sent."""
    places_models: bool = False
    """Whether each of the model's `replicas` gets a worker too. If not, the model stays here."""

    def create_worker(self, info: WorkerInfo) -> WorkerHandle:
        """Give the handle of a new worker. Do not block here: start it in the handle's `serve`."""

    def open(self) -> None:
        """Called once by each run before it creates workers. It may block."""
        return None  # noqa: RET501 (or type checkers would take it for abstract)

    def close(self) -> None:
        """Called by each run whose `open` has returned, once its workers have ended."""
        return None  # noqa: RET501
