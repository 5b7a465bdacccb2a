"""RemoteEnv: a served env as a Gymnasium env."""

from __future__ import annotations

import os
from typing import Any

import gymnasium

from rlmesh._contract import EnvContract
from rlmesh._env import Transition
from rlmesh._remote.address import Address
from rlmesh._remote.options import DialOptions
from rlmesh._run.driver import Driver
from rlmesh._run.options import as_seed
from rlmesh._run.ports import Episode


class RemoteEnv(gymnasium.Env[Any, Any]):
    """Connects at once; in async code, `await RemoteEnv.connect_async(...)` instead.

    Other keywords: `connect_timeout_seconds`, `request_timeout_seconds`, `workflow_edition`,
    `token`, `tls_ca` and `max_message_bytes`. After a failed, timed-out or cancelled call,
    `reset` starts afresh, dialling again if need be. A handle makes one call at a time.
    """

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
        self._prepare(address, host, port, path, transport, **options)
        self._driver.run(self._connect())

    @classmethod
    async def connect_async(cls, address: str | int | None = None, **keywords: Any) -> RemoteEnv:
        env = cls.__new__(cls)
        env._prepare(address, **keywords)
        await env._driver.run_async(env._connect())
        return env

    def _prepare(
        self,
        address: str | int | None,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: str | None = None,
        **options: Any,
    ) -> None:
        from rlmesh._remote.env_client import EnvClient  # a local run never imports grpc

        where = Address.of(address, host, port, path, transport)
        self._client, self._driver = EnvClient(where, DialOptions(**options)), Driver()

    async def _connect(self) -> None:
        await self._client.connect()
        contract = self.env_contract
        if contract.num_envs != 1:
            await self._client.close()
            raise ValueError(
                f"Endpoint {self.address} serves {contract.num_envs} environments; "
                "RemoteEnv takes one"
            )
        self.observation_space, self.action_space = (
            contract.observation_space,
            contract.action_space,
        )
        self.metadata, self.render_mode = contract.metadata, contract.render_mode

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

    async def _reset(self, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        seed = as_seed(seed)
        super().reset(seed=None if seed is None else seed % 2**64)  # wrappers use np_random
        return await self._client.reset(Episode(seed), options)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._driver.run(self._reset(seed, options))

    async def reset_async(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return await self._driver.run_async(self._reset(seed, options))

    def step(self, action: Any) -> Transition:
        return self._driver.run(self._client.step(action))

    async def step_async(self, action: Any) -> Transition:
        return await self._driver.run_async(self._client.step(action))

    def render(self, *, env_index: int = 0) -> Any:
        """The env's frame, or None if it has none."""
        return self._driver.run(self._client.render(env_index))

    async def render_async(self, *, env_index: int = 0) -> Any:
        return await self._driver.run_async(self._client.render(env_index))

    def shutdown(self, reason: str = "owner shutdown") -> bool:
        """Ask the server to stop. Returns False if it does not allow that."""
        return self._driver.run(self._client.shutdown(reason))

    async def shutdown_async(self, reason: str = "owner shutdown") -> bool:
        return await self._driver.run_async(self._client.shutdown(reason))

    def close(self) -> None:
        """Free the env for the next client. The server stays up."""
        self._driver.run(self._client.close())

    async def close_async(self) -> None:
        await self._driver.run_async(self._client.close())

    async def __aenter__(self) -> RemoteEnv:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close_async()

    def __repr__(self) -> str:
        return f"RemoteEnv({self.address!r})"

    __str__ = __repr__
