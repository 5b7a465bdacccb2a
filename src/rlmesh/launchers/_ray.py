"""Workers as actors on a Ray cluster. Ray places them; steps go over rlmesh's own services."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
from typing import Any

from rlmesh._options import Ray
from rlmesh._remote.server.server import Server
from rlmesh._rlmesh import LostConnectionError, NoRoomError, RequestTimeoutError, needs_extra
from rlmesh._runtime.forks import restorers
from rlmesh.launchers._local import thread_limits
from rlmesh.launchers._protocol import LaunchRequest, LaunchResult
from rlmesh.launchers._worker import open_server

with needs_extra("ray", 'launcher="ray"'):
    import ray

_users_lock, _users = threading.Lock(), list[object]()
"""The runs that share a connection to Ray which one of them made."""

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
    def __init__(self, variables: dict[str, str]) -> None:
        self._server: Server | None = None
        os.environ.update(variables)
        restorers.append(lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # Ray handles it

    def placed(self) -> None:
        pass

    def serve(self, order: LaunchRequest) -> LaunchResult:
        self.close()
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._server, receipt = open_server(order, host, here=False)
        if self._server is not None:
            self._server.start()
        return receipt

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()


class RayLauncher:
    shares_files = False

    def __init__(self, settings: Ray) -> None:
        self._settings = settings

    def open(self) -> None:
        with _users_lock:
            if not ray.is_initialized():
                os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
                ray.init(self._settings.address, include_dashboard=False)
            elif not _users:
                return  # the connection is the user's
            _users.append(self)

    def host(self, kind: str) -> RayHost:
        asked = self._settings.env_resources if kind == "env" else self._settings.model_resources
        return RayHost({"num_cpus": 1, "scheduling_strategy": "SPREAD", **(asked or {})}, kind)

    def close(self) -> None:
        with _users_lock:
            if self in _users:
                _users.remove(self)
                if not _users:
                    ray.shutdown()


class RayHost:
    def __init__(self, resources: dict[str, Any], kind: str) -> None:
        self._resources, self._kind, self._lock = resources, kind, threading.Lock()
        self._actor: Any = None
        self._closing: Any = None
        self._ended = False

    def _place(self, seconds: float | None) -> Any:
        # Ray itself sets OMP_NUM_THREADS to the actor's CPUs, before NumPy is imported.
        variables = thread_limits(int(self._resources["num_cpus"])) if self._kind == "env" else {}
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

    def serve(self, order: LaunchRequest, seconds: float | None) -> LaunchResult:
        try:
            actor = self._actor or self._place(seconds)
            receipt: LaunchResult = ray.get(actor.serve.remote(order), timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            raise RequestTimeoutError(
                f"an actor did not build its {self._kind} within {seconds:g} s; to wait longer, "
                "raise request_timeout_seconds"
            ) from None
        except ray.exceptions.RayActorError as error:
            raise LostConnectionError(f"an actor died as it started: {error}") from None
        return receipt

    def exit_reason(self) -> None:
        """Ray takes many seconds to learn of a lost node, and then logs it."""

    def dismiss(self) -> None:
        with self._lock:
            if self._actor is not None and not self._ended:
                self._closing = self._actor.close.remote()
            self._ended = True

    def wait(self, seconds: float) -> None:
        if self._closing is not None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self._closing, timeout=seconds)

    def kill(self) -> None:
        with self._lock:
            actor, self._actor, self._closing, self._ended = self._actor, None, None, True
        if actor is not None:
            ray.kill(actor)
