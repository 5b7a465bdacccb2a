"""A worker's side: it is sent an env or a model, and serves it. Ray's actors use this too."""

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
from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.env_server import EnvServer
from rlmesh._remote.server.model_server import ModelServer
from rlmesh._remote.server.server import Server
from rlmesh._rlmesh import with_trace
from rlmesh._secrets import redact, remember
from rlmesh.launchers._protocol import LaunchRequest, LaunchResult
from rlmesh.launchers._shipping.unpacking import Unpacker

_unpackers: dict[str, Unpacker] = {}


class _PlacedRecipe(EnvBuilder):
    """Builds what a run in one process would."""

    rule: Any = None
    is_placed = True

    def build(self, framework: Framework | None = None, *, fixed: bool = False) -> Env:
        env = self.build_for_run()
        if env.contract.num_envs > 1:
            env.destroy()
            raise ValueError("a worker plays one env, but the factory made a vector env")
        if callable(env.contract.metadata.get(SUCCESS_RULE_KEY)):
            self.rule = env.contract.metadata.pop(SUCCESS_RULE_KEY)
        return env


def open_server(
    order: LaunchRequest, host: str, *, here: bool
) -> tuple[Server | None, LaunchResult]:
    """`here`: the calling thread is about to serve it."""
    try:
        sys.argv = order.argv
        hook_generators()  # first, so that what is unpickled refers to the hooked ones
        if order.shipment is not None:
            _unpackers[order.token] = Unpacker(order.shipment)
        thing, options = _unpackers[order.token].thing(order.index), ServeOptions(token=order.token)
        address = str(Address(host))
        if not isinstance(thing, EnvBuilder):
            server: Server = ModelServer(thing, address, options=options)
            return server, LaunchResult(address=server.address)
        remember(thing.keywords)
        builder = _PlacedRecipe(thing.factory, thing.keywords, served_here=here)
        builder.home = thing.home
        server = EnvServer(builder, address, options=options)
        rule = builder.rule and cloudpickle.dumps(builder.rule)
        return server, LaunchResult(address=server.address, rule=rule)
    except (Exception, SystemExit) as error:
        failure = with_trace(f"{type(error).__name__}: {error}", traceback.format_exc())
        return None, LaunchResult(failure=redact(failure))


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


def main(channel: int, lifeline: int) -> None:
    """Serves one order after another on the main thread, which some simulators need."""
    _die_with(lifeline)
    if sys.platform == "linux":  # so that waking a worker does not take the core of whoever woke it
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for inherited in (channel, lifeline):
        os.set_inheritable(inherited, False)
    parent, orders = Connection(channel), SimpleQueue[LaunchRequest | None]()
    serving, handover = list[Server](), threading.Lock()

    def make_way() -> None:
        with handover:
            for server in serving if not orders.empty() else ():
                server._endpoint.stop()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                orders.put(parent.recv())
                make_way()
        orders.put(None)
        make_way()

    def serve(order: LaunchRequest) -> None:
        server, receipt = open_server(order, "127.0.0.1", here=True)
        if server is None:
            parent.send(receipt)
            return

        def ready() -> None:
            with handover:
                serving.append(server)
            make_way()
            parent.send(receipt)

        try:
            server._serve(ready)
        finally:
            serving.clear()
            server.shutdown()

    threading.Thread(target=listen, name="rlmesh-orders", daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        parent.send(None)
        while (order := orders.get()) is not None:
            serve(order)
