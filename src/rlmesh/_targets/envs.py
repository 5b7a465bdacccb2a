"""What `env=` may be. Each kind is an EnvTarget, which knows how to open and release it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from rlmesh._data.contract import choose_edition
from rlmesh._data.frameworks import Framework
from rlmesh._envs.autoreset import DISABLED, UNDECLARED, agreed_mode, refuse_undeclared
from rlmesh._envs.builder import EnvBuilder, SupportsMake, is_factory
from rlmesh._envs.env import Env, SupportsStep, has_gl_context, is_env
from rlmesh._envs.foreign import unwrap_env
from rlmesh._envs.identity import builder_reader, env_reporter, objects_reader
from rlmesh._envs.local import LocalEnvPort
from rlmesh._envs.lockstep import Lockstep, LockstepPort
from rlmesh._episode.ports import EnvPort
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance, brief, differences
from rlmesh._identity.tree import Content
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._remote.address import Address
from rlmesh._remote.client.handles import EnvHandle
from rlmesh._remote.options import ConnectOptions
from rlmesh._remote.server.server import Server
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.owner_thread import OwnerThread, owner_thread_of
from rlmesh._runtime.scheduler import gather
from rlmesh._targets.isolated import IsolatedEnv, SoleWorker
from rlmesh._targets.lookup import env_here, is_address, named_env
from rlmesh.launchers._shipping.by_name import ByName

if TYPE_CHECKING:
    from rlmesh._remote.client.env_client import EnvClient


class HasAddress(Protocol):
    """A server, or a handle on one."""

    @property
    def address(self) -> str: ...


EnvLike = (
    str
    | SupportsStep
    | SupportsMake
    | Callable[..., object]
    | HasAddress
    | IsolatedEnv
    | Sequence[str | HasAddress]
)
"""A name or an address, an env, a factory or its class, a function, or one or more servers."""


class EnvInfo(ABC):
    """What a run asks about an env that is open."""

    @property
    def lanes_alike(self) -> bool:
        """Whether an episode is known to come out the same on any of its lanes."""
        return True

    def framework(self) -> Framework | None:
        """That of the values which the env's user sees."""
        return None

    @abstractmethod
    async def provenance(self) -> Provenance: ...

    @abstractmethod
    async def content(self) -> Content | None:
        """Its code and data as digests, or None for a server that does not tell."""

    async def disconnect(self) -> bool:
        """Free a server for other clients. Returns True if the env must then be opened again."""
        return False


class EnvTarget(EnvInfo):
    """The env of a task or a session. Nothing is built or connected until it is opened."""

    is_built_here = False
    """Whether it is made afresh, so that the run may choose its seeds."""

    @property
    def edition(self) -> str | None:
        """The workflow edition that was agreed with its server, if it has one."""
        return None

    @abstractmethod
    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        """A port for each lane. This may be called again after it has failed or been cancelled."""

    @abstractmethod
    async def close(self) -> None:
        """Release what was made here, and with `close_env`, stop what was borrowed."""


def env_target(
    env: EnvLike, options: SessionOptions, driver: Driver, worker: SoleWorker
) -> EnvTarget:
    """Check the user's `env`, which has been looked up, and give the target of its kind."""
    if isinstance(env, IsolatedEnv):
        return _EnvOnWorker(env, options, worker)
    if isinstance(env, str):
        return _EnvAtAddress(env, options, driver)
    if isinstance(env, list | tuple) and env and all(map(is_served, env)):
        return _ServerList([env_target(one, options, driver, worker) for one in env], driver)
    if isinstance(env, EnvHandle):
        return _EnvBehindHandle(env, options)
    if is_env(env):
        return _BorrowedEnv(env, options, driver)
    if is_factory(env):
        builder = EnvBuilder.of(env, options.autoreset)
        choose_edition(options.workflow_edition, getattr(builder.factory, "workflow_edition", None))
        return _BuiltEnv(builder, options, driver)
    if isinstance(address := getattr(env, "address", None), str):
        return _EnvAtAddress(address, options, driver, env)
    raise TypeError(
        "env must be an address or a list of them, an env with reset() and step(), an EnvFactory "
        f"or an EnvServer, got {env!r}" + ("; call it to get an env" if callable(env) else "")
    )


def is_served(env: object) -> bool:
    return is_address(getattr(env, "address", env))


@dataclasses.dataclass(frozen=True, slots=True)
class _ServedVariant:
    """One variant of a server, which may be an object whose token is needed to reach it."""

    address: str
    server: object


def variant_of(server: object, variant: str) -> HasAddress:
    """As an `env`, that variant of a server, which is given as an object or by its address."""
    address = Address.parse(str(getattr(server, "address", server)))
    return _ServedVariant(str(dataclasses.replace(address, variant=variant)), server)


def connect_options(options: SessionOptions, server: object) -> ConnectOptions:
    """How to connect to a server. One in this process lends its token."""
    server = server.server if isinstance(server, _ServedVariant) else server
    return ConnectOptions(
        request_timeout_seconds=options.request_timeout_seconds,
        workflow_edition=options.workflow_edition,
        token=server._token if isinstance(server, Server) else None,
        skip_proxy=isinstance(server, Server),
    )


def builder_for_workers(env: EnvLike) -> EnvBuilder | ByName:
    """Check that each worker could build the user's `env` for itself."""
    if isinstance(env, IsolatedEnv):
        return env.by_name(env_here)
    env = env if isinstance(env, EnvBuilder) else named_env(env, {})
    if isinstance(env, list | tuple) or is_served(env):
        raise ValueError(
            "workers= and launcher= start env servers, so they take an EnvFactory, a file or a "
            "Gymnasium id; to use servers that are running, pass a list of their addresses as env, "
            "or start one with --num-envs, and leave workers= out"
        )
    if is_env(env) or not is_factory(env):
        raise TypeError(
            f"each worker builds an env of its own, so {env!r} cannot be used with workers=; pass "
            'an EnvFactory, a function that makes the env, a file ("env.py") or a Gymnasium id'
        )
    return EnvBuilder.of(env)


def _local_lanes(port: LocalEnvPort, resources: TaskResources) -> Sequence[EnvPort]:
    refuse_undeclared(port.contract.autoreset_mode)
    port.check_values(resources.advisories)
    return [port] if port.contract.num_envs == 1 else Lockstep(port, resources.lane_counter).lanes()


async def _served_lanes(
    client: EnvClient, resources: TaskResources, autoreset: str | None
) -> Sequence[EnvPort]:
    from rlmesh._remote.client.env_ports import ServedEnvPort, ServedVectorPort

    await client.begin_session(resources)
    if client.steps_lanes_alone:
        return [ServedEnvPort(client, lane) for lane in range(client.contract.num_envs)]
    batch, contract = ServedVectorPort(client), client.contract
    # Another implementation may have guessed the mode that it declares, so its user's word wins.
    unusable = contract.autoreset_mode == DISABLED and not contract.resets_lanes
    doubtful = unusable or (autoreset is not None and not client.exact)
    mode = agreed_mode(UNDECLARED if doubtful else contract.autoreset_mode, autoreset)
    if mode == UNDECLARED:
        raise ValueError(
            f"the vector env at {client.connection.address} cannot reset one lane, and declares no "
            'autoreset; if it does restart its lanes, pass autoreset="next_step" or "same_step"'
        )
    batch.contract = dataclasses.replace(contract, autoreset_mode=mode)
    return Lockstep(batch, resources.lane_counter).lanes()


class _BorrowedEnv(EnvTarget):
    """An env object that the user has built."""

    def __init__(self, env: object, options: SessionOptions, driver: Driver) -> None:
        self._env = Env(env, autoreset=options.autoreset)
        self._port = LocalEnvPort(self._env, owner_thread_of(unwrap_env(env)), driver)
        self._stops, self._driver = options.close_env, driver
        self._read_content = objects_reader([env])

    @property
    def lanes_alike(self) -> bool:
        return self._env.contract.num_envs == 1

    async def content(self) -> Content:
        return await self._driver.to_thread(self._read_content)

    def framework(self) -> Framework | None:
        return self._env.framework

    async def provenance(self) -> Provenance:
        return await self._driver.to_thread(lambda: env_reporter(self._env, None)())

    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        return _local_lanes(self._port, resources)

    async def close(self) -> None:
        if self._stops:
            await self._port.call(getattr(self._env.source, "shutdown", self._env.close))


class _BuiltEnv(EnvTarget):
    """An env that is built here from a factory, and destroyed afterwards."""

    is_built_here = True

    def __init__(self, builder: EnvBuilder, options: SessionOptions, driver: Driver) -> None:
        self._builder, self._driver = builder, driver
        self._run = options if isinstance(options, RunOptions) else None
        self._thread = OwnerThread("env")
        self._env: Env | None = None
        self._port: LocalEnvPort | None = None
        self._content_before: Content | None = None

    @property
    def lanes_alike(self) -> bool:
        return self._port is not None and self._port.contract.num_envs == 1

    async def content(self) -> Content:
        """At first as it was before the env was built, which is how a run on workers sees it."""
        before, self._content_before = self._content_before, None
        return before or await self._driver.to_thread(builder_reader(self._builder))

    def framework(self) -> Framework | None:
        return None if self._env is None else self._env.framework

    async def provenance(self) -> Provenance:
        return await self._driver.to_thread(lambda: env_reporter(self._build(), self._builder)())

    def _build(self) -> Env:
        # Kept here, not returned only, so that it is closed even if its caller was cancelled.
        self._env = (
            self._env or (self._builder.build_for_run if self._run else self._builder.build)()
        )
        return self._env

    def _destroy(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.destroy()

    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        if self._env is None and self._run is not None and self._run.out is not None:
            self._content_before = await self.content()
        # On a thread that has an OpenGL context, a new env would displace it and blind its owner.
        if self._env is None and (not self._driver.blocking or has_gl_context()):
            self._thread.pinned = True
        env = await self._driver.call(self._thread, self._build)
        self._port = LocalEnvPort(env, self._thread, self._driver)
        return _local_lanes(self._port, resources)

    async def close(self) -> None:
        try:
            if self._port is not None:
                await self._port.call(self._destroy)
            elif self._thread.pinned:
                await self._driver.call(self._thread, self._destroy)
        finally:
            self._thread.stop()


class _ServedEnv(EnvTarget):
    """An env on a server."""

    _client: EnvClient

    @property
    def lanes_alike(self) -> bool:
        return self._client.lanes_alike

    @property
    def edition(self) -> str:
        return self._client.connection.edition

    async def provenance(self) -> Provenance:
        return await self._client.connection.provenance()

    async def content(self) -> Content | None:
        return await self._client.connection.content()


class _EnvAtAddress(_ServedEnv):
    """A server to which the run makes a connection of its own."""

    def __init__(
        self, address: str, options: SessionOptions, driver: Driver, server: object = None
    ) -> None:
        self._connect_options = connect_options(options, server)
        self._address = Address.parse(address)
        self._client = self._new_client()
        # Other tasks of its suite need the server of a variant.
        self._stops = options.close_env and not isinstance(server, _ServedVariant)
        self._server, self._driver = server, driver
        self._autoreset = options.autoreset

    def _new_client(self) -> EnvClient:
        from rlmesh._remote.client.env_client import EnvClient  # a local run never imports grpc

        return EnvClient(self._address, self._connect_options)

    async def disconnect(self) -> bool:
        await self._client.close()
        self._client = self._new_client()
        return True

    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        try:
            await self._client.connect()
        except TimeoutError as error:
            if isinstance(self._server, Server) and not self._server._started:
                raise TimeoutError(f"{error}, as nobody has called its start()") from None
            raise
        return await _served_lanes(self._client, resources, self._autoreset)

    async def close(self) -> None:
        stop_server = getattr(self._server, "shutdown", None)
        try:
            if self._stops and stop_server is None:
                await _ask_to_stop(self._client)
        finally:
            await self._client.close()
        if self._stops and stop_server is not None:
            await self._driver.to_thread(stop_server)


class _EnvOnWorker(_ServedEnv):
    """An env in an environment of its own, which one worker builds and serves."""

    is_built_here = True

    def __init__(self, env: IsolatedEnv, options: SessionOptions, worker: SoleWorker) -> None:
        self._named, self._worker = env.by_name(env_here, options.autoreset), worker
        self._autoreset, self._connected = options.autoreset, False

    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        from rlmesh._targets.worker_port import WorkerPort, client_of

        await self.close()
        supervisor = await self._worker.serve(self._named)
        self._client = client = client_of(supervisor)
        self._connected = True
        await client.connect(wait=False)
        lanes = await _served_lanes(client, resources, self._autoreset)
        return [WorkerPort(client, supervisor)] if client.contract.num_envs == 1 else lanes

    async def disconnect(self) -> bool:
        await self.close()
        return True

    async def close(self) -> None:
        if self._connected:
            self._connected = False
            await self._client.close()


class _EnvBehindHandle(_ServedEnv):
    """A RemoteEnv or a RemoteVectorEnv, whose connection the run borrows."""

    def __init__(self, handle: EnvHandle, options: SessionOptions) -> None:
        self._handle, self._client, self._options = handle, handle._client, options
        self._own_settings = self._client.connection.options

    def framework(self) -> Framework | None:
        return self._handle._framework

    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        self._client.connection.options = self._own_settings.with_timeout(
            self._options.request_timeout_seconds
        )
        return await _served_lanes(self._client, resources, self._options.autoreset)

    async def close(self) -> None:
        self._client.connection.options = self._own_settings
        if self._options.close_env:
            await _ask_to_stop(self._client)


class _ServerList(EnvTarget):
    """Running servers of one env, whose lanes all take from one queue."""

    def __init__(self, targets: Sequence[EnvTarget], driver: Driver) -> None:
        self._targets, self._driver = targets, driver

    def framework(self) -> Framework | None:
        return self._targets[0].framework()

    async def open(self, resources: TaskResources) -> Sequence[EnvPort]:
        served = await gather(target.open(resources) for target in self._targets)
        if len(served) > 1 and any(isinstance(lanes[0], LockstepPort) for lanes in served):
            raise ValueError("a server in a list must have one env or lanes, not a vector env")
        self._found = await gather(target.provenance() for target in self._targets)
        for place, (lanes, found) in enumerate(zip(served, self._found, strict=True)):
            changed = served[0][0].contract.differences(lanes[0].contract)
            if changed := [name for name in changed if name != "num_envs"]:
                raise ValueError(
                    f"the servers must be alike, but number {place} has another {changed[0]}"
                )
            for name, first, other in differences(self._found[0].identity, found.identity):
                resources.advisories.warn(
                    f"the servers' results are pooled, but {name} is {brief(first)} on the first "
                    f"and {brief(other)} on another",
                    once="servers",
                )
        return [lane for lanes in served for lane in lanes]

    @property
    def lanes_alike(self) -> bool:
        same = all(found.identity == self._found[0].identity for found in self._found)
        return same and all(target.lanes_alike for target in self._targets)

    async def content(self) -> Content | None:
        """Their number may change when a run is resumed, so the first stands for all."""
        return await self._targets[0].content()

    async def provenance(self) -> Provenance:
        """If they differ, a resumed run needs the same mixture."""
        kinds = {json.dumps(found.identity, sort_keys=True) for found in self._found}
        mixture = Provenance(
            {"servers": [*map(json.loads, sorted(kinds))]}, self._found[0].fingerprint
        )
        return self._found[0] if len(kinds) == 1 else mixture

    async def close(self) -> None:
        if error := await self._driver.clean_up(target.close for target in self._targets):
            raise error


async def _ask_to_stop(client: EnvClient) -> None:
    with contextlib.suppress(ConnectionError):  # it has stopped already
        await client.shutdown("the session ended with close_env=True")
