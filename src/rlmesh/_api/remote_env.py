"""A served env as a Gymnasium env, or as a Gymnasium vector env."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium.vector.utils import batch_space

from rlmesh._data.arguments import as_seed
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action
from rlmesh._episode.ports import Episode
from rlmesh._remote.client.handles import EnvHandle


class RemoteEnv(EnvHandle, gymnasium.Env[Any, Any]):  # type: ignore[misc]
    """One served env. It makes one call at a time, and each call has an `_async` twin."""

    def _adopt(self, contract: EnvContract) -> None:
        from rlmesh._remote.client.env_ports import ServedEnvPort

        if contract.num_envs != 1:
            raise ValueError(
                f"Endpoint {self.address} serves {contract.num_envs} environments; "
                "use RemoteVectorEnv"
            )
        self.observation_space = contract.observation_space
        self.action_space = contract.action_space
        self.metadata, self.render_mode = contract.metadata, contract.render_mode
        self._port = ServedEnvPort(self._client)

    async def _reset(self, seed: Any, options: Any) -> Any:
        seed = as_seed(seed)
        gymnasium.Env.reset(self, seed=seed and seed % 2**64)  # wrappers use np_random
        return await self._port.reset(Episode(seed), options)

    async def _step(self, action: Action) -> Any:
        return await self._port.step(action)


class RemoteVectorEnv(EnvHandle, gymnasium.vector.VectorEnv[Any, Any, Any]):
    """A served vector env, or served lanes. Those restart only by `options={"reset_mask": ...}`."""

    def _adopt(self, contract: EnvContract) -> None:
        from rlmesh._remote.client.env_ports import ServedVectorPort

        if contract.num_envs == 1:
            raise ValueError(f"Endpoint {self.address} serves one environment; use RemoteEnv")
        self.num_envs, self.render_mode = contract.num_envs, contract.render_mode
        self.single_observation_space = contract.observation_space
        self.single_action_space = contract.action_space
        self.observation_space = batch_space(contract.observation_space, self.num_envs)
        self.action_space = batch_space(contract.action_space, self.num_envs)
        mode = getattr(gymnasium.vector, "AutoresetMode", str)(contract.autoreset_mode)
        self.metadata = contract.metadata | {"autoreset_mode": mode}
        self._port = ServedVectorPort(self._client)

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return not hasattr(self, "_client") or self._client.closed

    def __del__(self) -> None:
        """Dropping the connection is enough. Gymnasium's would wait for the server."""

    async def _reset(self, seed: Any, options: Any) -> Any:
        return await self._port.reset_batch(seed, options)

    async def _step(self, action: Action) -> Any:
        return await self._port.step(action)
