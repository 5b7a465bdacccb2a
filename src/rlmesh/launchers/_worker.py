"""A worker's side: it is sent an env or a model, and serves it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cloudpickle

from rlmesh._core.streams import hook_generators
from rlmesh._data.contract import SUCCESS_RULE_KEY
from rlmesh._data.frameworks import Framework
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import Env
from rlmesh._envs.rendering import choose_renderer_on_import
from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_GRACE, ServeOptions
from rlmesh._remote.server.env_server import EnvServer
from rlmesh._remote.server.model_server import ModelServer
from rlmesh._remote.server.server import Server
from rlmesh._rlmesh import with_trace
from rlmesh._secrets import redact, remember
from rlmesh.launchers._local import LocalWorker
from rlmesh.launchers._protocol import LaunchRequest, LaunchResult
from rlmesh.launchers._shipping.by_name import ByName
from rlmesh.launchers._shipping.unpacking import Unpacker

_unpackers: dict[str, Unpacker] = {}


class _WorkerEnvBuilder(EnvBuilder):
    """Builds the env as a run in one process would, and keeps a rule that cannot be served."""

    rule: object = None
    sends_rule = True
    """False in another interpreter, whose functions the run could not load."""
    is_on_worker = True

    def build(self, framework: Framework | None = None, *, fixed: bool = False) -> Env:
        env = self.build_for_run()
        if self.sends_rule and callable(env.contract.metadata.get(SUCCESS_RULE_KEY)):
            self.rule = env.contract.metadata.pop(SUCCESS_RULE_KEY)
        return env


def _load(request: LaunchRequest) -> Any:
    if isinstance(request.shipment, ByName):
        return request.shipment.load()
    if request.shipment is not None:
        _unpackers[request.token] = Unpacker(request.shipment)
    return _unpackers[request.token].load_root(request.index)


def _failure(error: BaseException) -> LaunchResult:
    failure = with_trace(f"{type(error).__name__}: {error}", traceback.format_exc())
    return LaunchResult(failure=redact(failure))


def _open_server(
    request: LaunchRequest, host: str, *, here: bool
) -> tuple[Server | None, LaunchResult]:
    """Build what is asked for, and its server. `here`: the calling thread is to serve it."""
    try:
        sys.argv = request.argv
        hook_generators()  # first, so that what is unpickled refers to the hooked ones
        choose_renderer_on_import(request.worker)
        root, address = _load(request), str(Address(host))
        options, rule = ServeOptions(token=request.token), None
        if isinstance(root, EnvBuilder):
            remember(root.keywords)
            builder = _WorkerEnvBuilder(
                root.factory, root.keywords, served_here=here, autoreset=root.autoreset
            )
            builder.home, builder.sends_rule = root.home, request.environment is None
            server: Server = EnvServer(builder, address, options=options)
            rule = None if builder.rule is None else cloudpickle.dumps(builder.rule)
        elif request.environment is None:
            server = ModelServer(root, address, options=options)
        else:  # a file's own env object, which a later request may want again
            server = EnvServer(root, address, options=options, close_env_on_shutdown=False)
        return server, LaunchResult(address=server.address, rule=rule)
    except (Exception, SystemExit) as error:
        return None, _failure(error)


class WorkerServer:
    """What a launcher runs in each worker: it serves the env or the model of the latest request.

    It replaces the process's `sys.argv` and sets variables in the user's modules, so give it a
    process of its own.
    """

    def __init__(self, host: str = "127.0.0.1") -> None:
        """It listens on a free port of `host`, at which the run must be able to reach it."""
        self._host = host
        self._server: Server | None = None
        self._child: LocalWorker | None = None

    def serve(self, request: LaunchRequest) -> LaunchResult:
        """Close what it was serving, and serve this on background threads.

        An env that needs another interpreter is served by a child process, on this machine.
        """
        if request.environment is not None:
            return self._serve_in_child(request)
        self.close()
        self._server, result = _open_server(request, self._host, here=False)
        if self._server is not None:
            self._server.start()
        return result

    def _serve_in_child(self, request: LaunchRequest) -> LaunchResult:
        if self._child is None:
            self.close()
            self._child = LocalWorker(dict(os.environ), contextlib.nullcontext(), self._host)
        try:
            return self._child.serve(request, None)
        except Exception as error:
            self.close()
            return _failure(error)

    def close(self) -> None:
        server, child, self._server, self._child = self._server, self._child, None, None
        if server is not None:
            server.shutdown()
        if child is not None:
            child.stop()
            child.wait(DEFAULT_GRACE)
            child.kill()


def _die_with(lifeline: int) -> None:
    """Once the pipe's other end closes, this process and all that it has started are killed."""
    if sys.platform == "linux":  # by the kernel, so even if a simulator hangs holding the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="rlmesh-lifeline", daemon=True).start()


def main(channel_fd: str, lifeline_fd: str, host: str) -> None:
    """The program of a local worker. It serves on the main thread, which some simulators need."""
    channel, lifeline = int(channel_fd), int(lifeline_fd)
    _die_with(lifeline)
    if sys.platform == "linux":  # so that waking a worker does not take the core of whoever woke it
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for inherited in (channel, lifeline):
        os.set_inheritable(inherited, False)
    parent, requests = Connection(channel), SimpleQueue[LaunchRequest | None]()
    serving, handover = list[Server](), threading.Lock()

    def stop_if_superseded() -> None:
        with handover:
            for server in serving if not requests.empty() else ():
                server._endpoint.stop()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                requests.put(parent.recv())
                stop_if_superseded()
        requests.put(None)
        stop_if_superseded()

    def serve(request: LaunchRequest) -> None:
        server, result = _open_server(request, host, here=True)
        if server is None:
            parent.send(result)
            return

        def ready() -> None:
            with handover:
                serving.append(server)
            stop_if_superseded()
            parent.send(result)

        try:
            server._serve(ready)
        finally:
            serving.clear()
            server.shutdown()

    threading.Thread(target=listen, name="rlmesh-requests", daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        parent.send(None)
        while (request := requests.get()) is not None:
            serve(request)
