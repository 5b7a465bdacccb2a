"""Workers as actors on a Ray cluster. Ray places them; steps go over rlmesh's own services.

Ray is optional and slow to import, so that happens in the functions that use it.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlmesh._rlmesh import LostConnectionError, NoRoomError, RequestTimeoutError, needs_extra
from rlmesh._runtime.forks import restorers
from rlmesh.launchers._local import thread_limits
from rlmesh.launchers._protocol import (
    Launcher,
    LaunchRequest,
    LaunchResult,
    WorkerHandle,
    WorkerInfo,
)

_users_lock, _users = threading.Lock(), list[int]()
"""The launcher's id for each run that shares a connection to Ray which one of them made."""

# DISPLAY is not among these, since it names a screen of this machine.
_RENDERING = re.compile(
    r"(MUJOCO|PYOPENGL|EGL|MESA|LIBGL|GALLIUM|__EGL|__GLX)_\w+|SDL_(VIDEO|AUDIO)_?DRIVER|MPLBACKEND"
)


def _rendering_variables(resources: dict[str, Any]) -> dict[str, str]:
    """This process's, except those that the actor's own options set."""
    own = (resources.get("runtime_env") or {}).get("env_vars", {})
    names = [name for name in os.environ if _RENDERING.fullmatch(name) and name not in own]
    picks_gpu = bool(resources.get("num_gpus"))  # then Ray says which device the actor has
    return {name: os.environ[name] for name in names if not (picks_gpu and "DEVICE" in name)}


class _Actor:
    """What runs in each of Ray's actors."""

    def __init__(self, variables: dict[str, str]) -> None:
        import ray

        from rlmesh.launchers._worker import WorkerServer

        os.environ.update(variables)
        restorers.append(lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # Ray handles it
        self._server = WorkerServer(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def placed(self) -> None:
        """This returns once Ray has found room for the actor."""

    def serve(self, request: LaunchRequest) -> LaunchResult:
        return self._server.serve(request)

    def close(self) -> None:
        self._server.close()


@dataclass(frozen=True, kw_only=True)
class Ray(Launcher):
    """As `launcher=`, where and how to place workers on a Ray cluster."""

    address: str | None = None
    """For `ray.init`, unless the process has called that already."""
    env_resources: Mapping[str, Any] | None = None
    """Ray's options for each env's actor, such as `num_cpus`, `num_gpus` and `resources`."""
    model_resources: Mapping[str, Any] | None = None
    """Likewise for each of the model's `replicas`. With None, the model stays in this process."""

    @property
    def places_models(self) -> bool:  # type: ignore[override]
        return self.model_resources is not None

    def open(self) -> None:
        with needs_extra("ray", 'launcher="ray"'):
            import ray
        with _users_lock:
            if not ray.is_initialized():
                os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
                ray.init(self.address, include_dashboard=False)
            elif not _users:
                return  # the connection is the user's
            _users.append(id(self))

    def create_worker(self, info: WorkerInfo) -> WorkerHandle:
        asked = self.env_resources if info.kind == "env" else self.model_resources
        resources = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **(asked or {})}
        return _ActorHandle(resources, info.kind)

    def close(self) -> None:
        import ray

        with _users_lock:
            if id(self) in _users:
                _users.remove(id(self))
                if not _users:
                    ray.shutdown()


class _ActorHandle(WorkerHandle):
    """One actor. It has no `exit_reason`, as Ray takes many seconds to learn of a lost node."""

    def __init__(self, resources: dict[str, Any], kind: str) -> None:
        self._resources, self._kind, self._lock = resources, kind, threading.Lock()
        self._actor: Any = None
        self._closing: Any = None
        self._ended = False

    def _place(self, seconds: float | None) -> Any:
        import ray

        # Ray itself sets OMP_NUM_THREADS to the actor's CPUs, before NumPy is imported.
        variables = (
            thread_limits(os.environ, int(self._resources["num_cpus"]))
            if self._kind == "env"
            else {}
        )
        variables |= _rendering_variables(self._resources)
        with self._lock:
            if self._ended:
                raise LostConnectionError("the run has ended")
            actor: Any = ray.remote(_Actor).options(**self._resources).remote(variables)
            self._actor = actor
        try:
            ray.get(actor.placed.remote(), timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            raise NoRoomError(
                f"Ray found no room for an actor with {self._resources} within {seconds:g} s"
            ) from None
        return actor

    def serve(self, request: LaunchRequest, timeout: float | None) -> LaunchResult:
        import ray

        try:
            actor = self._actor or self._place(timeout)
            result: LaunchResult = ray.get(actor.serve.remote(request), timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise RequestTimeoutError(
                f"an actor did not build its {self._kind} within {timeout:g} s; to wait longer, "
                "raise request_timeout_seconds"
            ) from None
        except ray.exceptions.RayActorError as error:
            raise LostConnectionError(f"an actor died as it started: {error}") from None
        return result

    def stop(self) -> None:
        with self._lock:
            if self._actor is not None and not self._ended:
                self._closing = self._actor.close.remote()
            self._ended = True

    def wait(self, seconds: float) -> None:
        import ray

        if self._closing is not None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self._closing, timeout=seconds)

    def kill(self) -> None:
        import ray

        with self._lock:
            actor, self._actor, self._closing, self._ended = self._actor, None, None, True
        if actor is not None:
            ray.kill(actor)
