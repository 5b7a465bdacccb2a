from ._local import Local
from ._protocol import (
    Launcher,
    LaunchRequest,
    LaunchResult,
    LostConnectionError,
    NoRoomError,
    RequestTimeoutError,
    WorkerHandle,
    WorkerInfo,
)
from ._ray import Ray
from ._worker import WorkerServer

__all__ = [
    "LaunchRequest",
    "LaunchResult",
    "Launcher",
    "Local",
    "LostConnectionError",
    "NoRoomError",
    "Ray",
    "RequestTimeoutError",
    "WorkerHandle",
    "WorkerInfo",
    "WorkerServer",
]
