"""The classes on which users' handles, RemoteEnv, RemoteVectorEnv and RemoteModel, are built."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, TypedDict, TypeVar

from rlmesh._data.contract import EnvContract
from rlmesh._data.frameworks import Framework, to_numpy
from rlmesh._data.values import Action
from rlmesh._episode.ports import ResetOptions, Start, Transition
from rlmesh._models.core import Spec
from rlmesh._remote.address import Address, Transport, WebAddress
from rlmesh._remote.options import ConnectOptions
from rlmesh._runtime.driver import Driver

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T", bound=tuple[Any, ...])
H = TypeVar("H", bound="EnvHandle")
Seeds = SupportsIndex | Sequence[SupportsIndex | None] | None
"""A seed or, for a vector env, a list or an array of them."""


class ConnectKeywords(TypedDict, total=False):
    """The fields of `ConnectOptions`, for type checkers."""

    connect_timeout_seconds: float | None
    request_timeout_seconds: float | None
    workflow_edition: str | None
    token: str | None
    tls_ca: str | os.PathLike[str] | None
    max_message_bytes: int
    skip_proxy: bool


class EnvHandle:
    """A user's own connection to a served env. Each call has an `_async` twin.

    A subclass gives it Gymnasium's form, by `_adopt`, `_reset` and `_step`.
    """

    is_remote = True
    _rlmesh_framework: ClassVar[str] = "numpy"

    def __init__(
        self,
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        device: object = None,
        **options: Unpack[ConnectKeywords],
    ) -> None:
        """Connects at once; in async code, use `await connect_async(...)` instead.

        Other keywords: `connect_timeout_seconds`, `request_timeout_seconds`, `workflow_edition`,
        `token`, `tls_ca`, `max_message_bytes` and, for torch and jax, `device`.
        """
        self._prepare(Address.of(address, host, port, path, transport), device, options)
        self._driver.run(self._connect())

    @classmethod
    async def connect_async(
        cls: type[H],
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        device: object = None,
        **options: Unpack[ConnectKeywords],
    ) -> H:
        """As calling the class, but it leaves the event loop free while it connects."""
        handle = cls.__new__(cls)
        handle._prepare(Address.of(address, host, port, path, transport), device, options)
        await handle._driver.run_async(handle._connect())
        return handle

    def _prepare(self, address: Address, device: object, options: ConnectKeywords) -> None:
        from rlmesh._remote.client.env_client import EnvClient  # a local run never imports grpc

        self._framework = Framework.of(self._rlmesh_framework, device)
        self._client, self._driver = EnvClient(address, ConnectOptions(**options)), Driver()

    async def _connect(self) -> None:
        await self._client.connect()
        try:
            self._adopt(self.env_contract)
        except ValueError:
            await self._client.close()
            raise

    def _adopt(self, contract: EnvContract) -> None:
        """Take on the env's spaces, or raise ValueError if it is the wrong kind for this class."""
        raise NotImplementedError

    def _from_framework(self, value: Action) -> Action:
        return value if self._framework is None else to_numpy(value)

    def _to_framework(self, result: T) -> T:
        """Convert a result to the handle's framework, but for its last item, which is the info."""
        if self._framework is None:
            return result
        return (*self._framework.from_numpy(result[:-1]), result[-1])  # type: ignore[return-value]

    @property
    def address(self) -> str:
        return str(self._client.connection.address)

    @property
    def env_id(self) -> str:
        """This handle's own name in its requests. The env's is `env_contract.id`."""
        return self._client.connection.env_id

    @property
    def env_contract(self) -> EnvContract:
        return self._client.contract

    @property
    def selected_workflow_edition(self) -> str:
        return self._client.connection.edition

    async def _reset(self, seed: Seeds, options: ResetOptions) -> Start:
        raise NotImplementedError

    async def _step(self, action: Action) -> Transition:
        raise NotImplementedError

    def reset(self, *, seed: Seeds = None, options: ResetOptions = None) -> Start:
        """Start an episode. After a failed, timed-out or cancelled call, it also reconnects."""
        return self._to_framework(self._driver.run(self._reset(seed, options)))

    async def reset_async(self, *, seed: Seeds = None, options: ResetOptions = None) -> Start:
        return self._to_framework(await self._driver.run_async(self._reset(seed, options)))

    def step(self, action: Action) -> Transition:
        return self._to_framework(self._driver.run(self._step(self._from_framework(action))))

    async def step_async(self, action: Action) -> Transition:
        return self._to_framework(
            await self._driver.run_async(self._step(self._from_framework(action)))
        )

    async def _render(self, env_index: int) -> Any:
        return self._to_framework((await self._client.render(env_index), None))[0]

    def render(self, *, env_index: int = 0) -> Any:
        """One lane's frame, or None if it has none."""
        return self._driver.run(self._render(env_index))

    async def render_async(self, *, env_index: int = 0) -> Any:
        return await self._driver.run_async(self._render(env_index))

    def shutdown(self, reason: str = "owner shutdown") -> bool:
        """Ask the server to stop. Returns False if it does not allow that."""
        return self._driver.run(self._client.shutdown(reason))

    async def shutdown_async(self, reason: str = "owner shutdown") -> bool:
        return await self._driver.run_async(self._client.shutdown(reason))

    async def _close(self, error: BaseException | None = None) -> None:
        failure = await self._driver.clean_up([self._client.close], error)
        if failure is not None and failure is not error:
            raise failure

    def close(self, **_: object) -> None:
        """Free the env for the next client. The server stays up."""
        self._driver.run(self._close())

    async def close_async(self) -> None:
        await self._driver.run_async(self._close())

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._driver.run(self._close(error))

    async def __aenter__(self: H) -> H:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._driver.run_async(self._close(error))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    __str__ = __repr__


class RemoteModelCore:
    """The address of a served model, and how to connect. Each session makes its own connection."""

    def __init__(
        self,
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        spec: Spec = None,
        **options: Unpack[ConnectKeywords],
    ) -> None:
        """A `ws://` address is of an openpi server, whose `spec` is given here.

        Other keywords: `connect_timeout_seconds`, `request_timeout_seconds`, `token`, `tls_ca`
        and `max_message_bytes`.
        """
        web = None if any((host, port, path, transport)) else WebAddress.parse(address)
        self._address, self.spec = web or Address.of(address, host, port, path, transport), spec
        if isinstance(self._address, Address):
            self._address.refuse_variant("a model")
        if spec is not None and web is None:
            raise ValueError("spec= is for a ws:// address; an rlmesh server has its model's own")
        self._connect_options = ConnectOptions(**options)

    @property
    def address(self) -> str:
        return str(self._address)

    async def _shutdown(self, reason: str) -> bool:
        from rlmesh._remote.client.model_client import ModelClient  # a local run never imports grpc

        if isinstance(self._address, WebAddress):
            return False
        connection = ModelClient(self._address, self._connect_options).connection
        try:
            return await connection.shutdown(reason)
        finally:
            connection.disconnect()

    def shutdown(self, reason: str = "owner shutdown") -> bool:
        """Ask the server to stop. Returns False if it does not allow that."""
        return Driver().run(self._shutdown(reason))

    async def shutdown_async(self, reason: str = "owner shutdown") -> bool:
        return await Driver().run_async(self._shutdown(reason))

    def __repr__(self) -> str:
        return f"RemoteModel({self.address!r})"
