"""What RemoteEnv and RemoteVectorEnv share: the connection, and the calls that are not steps."""

from __future__ import annotations

import os
from typing import Any, ClassVar, TypeVar

from rlmesh._contract import EnvContract
from rlmesh._frameworks import Framework, to_numpy
from rlmesh._remote.address import Address
from rlmesh._remote.options import DialOptions
from rlmesh._run.driver import Driver

H = TypeVar("H", bound="EnvHandle")


class EnvHandle:
    is_remote = True
    _rlmesh_framework: ClassVar[str] = "numpy"

    def __init__(
        self,
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: str | None = None,
        **options: Any,
    ) -> None:
        """Connects at once; in async code, use `await connect_async(...)` instead.

        Other keywords: `connect_timeout_seconds`, `request_timeout_seconds`, `workflow_edition`,
        `token`, `tls_ca`, `max_message_bytes` and, for torch and jax, `device`.
        """
        self._prepare(Address.of(address, host, port, path, transport), **options)
        self._driver.run(self._connect())

    @classmethod
    async def connect_async(cls: type[H], address: str | int | None = None, **options: Any) -> H:
        place = {name: options.pop(name, None) for name in ("host", "port", "path", "transport")}
        handle = cls.__new__(cls)
        handle._prepare(Address.of(address, **place), **options)
        await handle._driver.run_async(handle._connect())
        return handle

    def _prepare(self, address: Address, device: Any = None, **options: Any) -> None:
        from rlmesh._remote.env_client import EnvClient  # a local run never imports grpc

        self._framework = Framework.of(self._rlmesh_framework, device)
        self._client, self._driver = EnvClient(address, DialOptions(**options)), Driver()

    async def _connect(self) -> None:
        await self._client.connect()
        try:
            self._adopt(self.env_contract)
        except ValueError:
            await self._client.close()
            raise

    def _adopt(self, contract: EnvContract) -> None:
        raise NotImplementedError

    def _inward(self, value: Any) -> Any:
        return value if self._framework is None else to_numpy(value)

    def _outward(self, result: Any) -> Any:
        """Infos stay as they came."""
        if self._framework is None:
            return result
        return (*self._framework.from_numpy(result[:-1]), result[-1])

    @property
    def address(self) -> str:
        return str(self._client.dialer.address)

    @property
    def env_id(self) -> str:
        """This handle's own name in its requests. The env's is `env_contract.id`."""
        return self._client.dialer.env_id

    @property
    def env_contract(self) -> EnvContract:
        return self._client.contract

    @property
    def selected_workflow_edition(self) -> str:
        return self._client.dialer.edition

    async def _reset(self, seed: Any, options: Any) -> Any:
        raise NotImplementedError

    async def _step(self, action: Any) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """After a failed, timed-out or cancelled call, this starts afresh, dialling if need be."""
        return self._outward(self._driver.run(self._reset(seed, options)))

    async def reset_async(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._outward(await self._driver.run_async(self._reset(seed, options)))

    def step(self, action: Any) -> Any:
        return self._outward(self._driver.run(self._step(self._inward(action))))

    async def step_async(self, action: Any) -> Any:
        return self._outward(await self._driver.run_async(self._step(self._inward(action))))

    async def _render(self, env_index: int) -> Any:
        return self._outward((await self._client.render(env_index), None))[0]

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
        if (failure := await self._driver.tidy([self._client.close], error)) not in (None, error):
            raise failure

    def close(self, **_: Any) -> None:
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
