"""EnvServer: an env, a vector env or a list of lanes behind a socket."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import TypeVar

from rlmesh._data.contract import EnvContract
from rlmesh._data.frameworks import Framework
from rlmesh._envs.builder import EnvBuilder, SupportsMake, is_factory
from rlmesh._envs.env import Env, SupportsStep, has_gl_context, is_env
from rlmesh._envs.foreign import unwrap_env
from rlmesh._remote.address import Address, Transport
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.env_host import EnvHost, EnvLease, EnvSlot
from rlmesh._remote.server.server import Server
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh.adapters import EnvTags

T = TypeVar("T")


class EnvServer(Server):
    """Serves an env. It binds at once; `serve()` then blocks, and `start()` does not.

    Clients take turns on an env object, or on a list of them as lanes. Given an EnvFactory, each
    gets an env of its own, and may choose one of the factory's variants. `autoreset` says how a
    vector env restarts its lanes, if it does not say so itself.
    """

    def __init__(
        self,
        env: SupportsStep | Sequence[SupportsStep] | SupportsMake,
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        options: ServeOptions | None = None,
        tags: EnvTags | None = None,
        framework: str | None = None,
        device: object = None,
        autoreset: str | None = None,
        close_env_on_shutdown: bool = True,
    ) -> None:
        from rlmesh._remote.server.endpoint import GrpcEndpoint  # a local run never imports grpc
        from rlmesh._remote.server.env_catalog import EnvCatalog
        from rlmesh._remote.server.env_service import EnvService
        from rlmesh._remote.server.env_variants import FactoryVariants

        where, options = Address.of(address, host, port, path, transport), options or ServeOptions()
        super().__init__(where, options)
        builder = EnvBuilder.of(env, autoreset) if is_factory(env) and not is_env(env) else None
        actions = Framework.of(framework or (builder.framework if builder else None), device)
        make = methodcaller("build", actions, fixed=True) if builder else None
        variants, picked = FactoryVariants(builder), ""
        self._slots: list[EnvSlot] = []
        owns_envs = close_env_on_shutdown or builder is not None
        try:
            if builder and make:
                self._add_slots(builder)
                default, picked = _call_on(self._slots[0], variants.default)
                for slot in self._slots:
                    slot.builder, slot.env = default, _call_on(slot, partial(make, default))
            else:
                self._wrap_envs(env, actions, autoreset)
            env_host = EnvHost(
                EnvLease(self._slots), make, options.max_sessions, owns_envs=owns_envs
            )
            catalog = EnvCatalog(env_host, variants, picked, tags, options.max_message_bytes)
            self._contract = catalog.default.contract
            self._endpoint = GrpcEndpoint(EnvService(catalog), where, options)
        except BaseException:
            for slot in self._slots if builder else ():
                with contextlib.suppress(Exception):
                    _call_on(slot, slot.destroy)
                slot.thread.stop()
            raise
        self._description = f"env on {self.address} ({self._contract.id})"

    def _add_slots(self, builder: EnvBuilder) -> None:
        """Make the first client's slots, each with the thread that builds and steps its env."""
        # Some simulators run only on the main thread, so a lone env is built where it is served.
        self._thread.pinned = not (builder.served_here and builder.lanes == 1)
        for lane in range(builder.lanes):
            self._slots.append(EnvSlot(OwnerThread("env", pinned=True) if lane else self._thread))

    def _wrap_envs(self, env: object, actions: Framework | None, autoreset: str | None) -> None:
        """Fill the slots with the user's env objects."""
        lanes = list(env) if isinstance(env, list | tuple) else [env]
        if not all(map(is_env, lanes)):
            raise TypeError(
                f"env must have reset() and step(), or be a list of such or an EnvFactory: {env!r}"
            )
        if len({id(unwrap_env(lane)) for lane in lanes}) != len(lanes) or not lanes:
            raise ValueError("a list of envs must be non-empty, and hold no env twice")
        for lane in lanes:
            thread = self._thread if len(lanes) == 1 else OwnerThread("env")
            self._slots.append(EnvSlot(thread, Env(lane, actions, fixed=True, autoreset=autoreset)))

    @property
    def env_contract(self) -> EnvContract:
        return self._contract

    def _before_serving(self, *, here: bool) -> None:
        rendering = [x for x in self._slots if x.env and x.env.renders and not x.thread.pinned]
        if rendering and not here and has_gl_context():
            raise RuntimeError(
                "this env renders, and this thread holds an OpenGL context: on a background thread "
                "its frames would be black. Call serve() on this thread, or pass an EnvFactory so "
                "that the env is built on the thread that steps it"
            )
        for slot in rendering if here else ():
            slot.thread = self._thread
        self._endpoint.on_closed = self._thread.stop


def _call_on(slot: EnvSlot, function: Callable[[], T]) -> T:
    """Call a function on the slot's thread if that is pinned, and otherwise here."""
    if not slot.thread.pinned:
        return function()
    (call := slot.thread.submit(function)).join()
    return call.result()
