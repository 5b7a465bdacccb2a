"""EnvServer: an env behind a socket."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from rlmesh._api.factory import Recipe, is_factory
from rlmesh._contract import EnvContract
from rlmesh._env import Env, is_env
from rlmesh._opengl import has_current_context
from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._run.worker import Worker
from rlmesh.adapters import EnvTags, check_tags


@dataclasses.dataclass(frozen=True, slots=True)
class _BuildHere:
    """A factory whose first env is built on the calling thread, which is about to serve it."""

    make: Callable[[], Env]


class EnvServer:
    """Binds at once. `serve()` then blocks, and `start()` serves in the background.

    Clients take turns on an env object. Given an EnvFactory, each gets an env of its own.
    """

    def __init__(
        self,
        env: Any,
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: str | None = None,
        options: ServeOptions | None = None,
        tags: EnvTags | None = None,
        framework: str | None = None,
        device: Any = None,
        close_env_on_shutdown: bool = True,
    ) -> None:
        # Imported here, so that a local run never imports grpc.
        from rlmesh._remote.endpoint import Endpoint, check_exposure
        from rlmesh._remote.env_host import EnvHost, Seat
        from rlmesh._remote.env_service import EnvService

        where, options = Address.of(address, host, port, path, transport), options or ServeOptions()
        check_exposure(where, options)
        if framework not in (None, "numpy"):
            raise ValueError(f'framework must be "numpy" or None, got {framework!r}')
        if device is not None:
            raise ValueError("device=... requires framework='torch' or 'jax'")
        self._worker, self._started, self._lock = Worker("env"), False, threading.Lock()
        first, make = self._first_env(env)
        owns_env = close_env_on_shutdown or make is not None
        host_ = EnvHost(Seat(self._worker, first), make, options.max_sessions, owns_env=owns_env)
        self._renders = first.renders
        try:
            self._contract = _checked(first.contract, tags)
            service = EnvService(host_, self._contract, options.max_message_bytes)
            self._endpoint = Endpoint(service, where, options)
        except BaseException:
            with contextlib.suppress(Exception):
                if self._worker.pinned:
                    host_.close(5)
                elif make is not None:
                    first.destroy()
            raise

    def _first_env(self, env: Any) -> tuple[Env, Callable[[], Env] | None]:
        if isinstance(env, _BuildHere):
            return env.make(), env.make
        if is_env(env):
            return Env(env), None
        if not is_factory(env):
            raise TypeError(f"env must have reset() and step(), or be an EnvFactory, got {env!r}")
        self._worker.pinned = True
        (call := self._worker.submit(make := Recipe(env).build)).join()
        try:
            return call.result(), make
        except BaseException:
            self._worker.stop()
            raise

    @property
    def address(self) -> str:
        """With the port that was picked, if 0 was asked for."""
        return str(self._endpoint.address)

    @property
    def env_contract(self) -> EnvContract:
        return self._contract

    def _claim_thread(self) -> Callable[[], None]:
        """Returns the loop that runs the env's calls here, unless the env has a thread already."""
        return (lambda: None) if self._worker.pinned else self._worker.adopt()

    def _begin(self) -> None:
        if self._started or self._endpoint.stopping.is_set():
            raise RuntimeError("the server has already been started or shut down; make a new one")
        self._started = True

    def serve(self) -> None:
        """Serve until stopped, calling an env object on this thread.

        On the main thread, SIGTERM and Ctrl-C drain and close; Ctrl-C then raises.
        """
        self._serve(announce=False)

    def _serve(self, *, announce: bool) -> None:
        from rlmesh._remote.signals import stop_on_signals

        with self._lock:
            self._begin()
            run_calls = self._claim_thread()
            self._endpoint.start()
        with stop_on_signals(self._endpoint, self._worker):
            if announce:
                print(f"RLMesh serving env on {self.address} ({self._contract.id})", flush=True)
            run_calls()
            self._endpoint.stopped.wait()
        self._raise_close_error()

    def start(self) -> None:
        """Serve on background threads, which never hold up the process's exit."""
        if self._renders and not self._worker.pinned and has_current_context():
            raise RuntimeError(
                "this env renders, and this thread holds an OpenGL context: on a background thread "
                "its frames would be black. Call serve() on this thread, or pass an EnvFactory so "
                "that the env is built on the thread that steps it"
            )
        with self._lock:
            self._begin()
            self._endpoint.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the server has stopped."""
        if timeout is not None and not (math.isfinite(timeout) and timeout >= 0):
            raise ValueError(f"timeout must be finite and not negative, or None, got {timeout!r}")
        if not (self._started or self._endpoint.stopping.is_set()):
            raise RuntimeError("wait() was called before start()")
        return self._endpoint.stopped.wait(timeout)

    def shutdown(self) -> None:
        """Let calls in flight finish, close the env, and free the address."""
        with self._lock:
            first = not (self._started or self._endpoint.stopping.is_set())
            run_calls = self._claim_thread() if first else None
            self._endpoint.stop()
        if run_calls is not None:
            run_calls()
        if not self._worker.is_current:  # else this is the env's own call, which must end first
            self._endpoint.stopped.wait()
            self._raise_close_error()

    def _raise_close_error(self) -> None:
        error, self._endpoint.close_error = self._endpoint.close_error, None
        if error is not None:
            raise error

    def __enter__(self) -> EnvServer:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()


def _checked(contract: EnvContract, tags: EnvTags | None) -> EnvContract:
    if tags is not None:
        contract = dataclasses.replace(contract, metadata=contract.metadata | tags.to_metadata())
    if (tags := EnvTags.from_metadata(contract.metadata)) is not None:
        check_tags(tags, contract.observation_space, contract.action_space)
    return contract


def serve_factory(
    factory: Any, keywords: Mapping[str, Any], address: str | int, **settings: Any
) -> None:
    """Some simulators run only on the main thread, so the first env lives on this one."""
    EnvServer(_BuildHere(Recipe(factory, keywords).build), address, **settings)._serve(
        announce=True
    )
