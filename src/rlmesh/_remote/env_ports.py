"""A served env as ports: one lane of it, or all of them as a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlmesh._env import Transition
from rlmesh._remote.env_client import EnvClient
from rlmesh._run.options import as_seed
from rlmesh._run.ports import Episode, uuid7
from rlmesh._vector import batch_of, info_of, infos_of, row_of


class ServedLane:
    def __init__(self, client: EnvClient, lane: int = 0) -> None:
        self.contract = client.contract
        self._client, self._lane, self._key = client, lane, object()
        self._lanes, self._ids = [lane] * (client.contract.num_envs > 1), [""]

    async def reset(self, episode: Episode, options: Any) -> tuple[Any, dict[str, Any]]:
        self._ids = [episode.id]
        return await self._client.reset(self._lanes, self._ids, [episode.seed], options, self._key)

    async def step(self, action: Any) -> Transition:
        observation, rewards, terminated, truncated, info = await self._client.step(
            self._lanes, self._ids, action, self._key
        )
        return observation, rewards[0], terminated != b"\0", truncated != b"\0", info

    async def render(self) -> Any:
        return await self._client.render(self._lane)


class ServedBatch:
    """Gymnasium's vector calls."""

    def __init__(self, client: EnvClient) -> None:
        self.contract, self.render = client.contract, client.render
        self._client, self._count = client, client.contract.num_envs
        self._ids = [uuid7() for _ in range(self._count)]
        self._latest: Any = None
        self._key = object()

    async def reset_batch(self, seed: Any, options: Any) -> tuple[Any, dict[str, Any]]:
        if seed is None or np.ndim(seed) == 0:
            seed = [None if seed is None else seed + lane for lane in range(self._count)]
        if len(seeds := [as_seed(one) for one in seed]) != self._count:
            raise ValueError(f"{len(seeds)} seeds were given for {self._count} envs")
        lanes = list(range(self._count))
        if options is not None and "reset_mask" in options:
            if not self.contract.resets_lanes:
                raise ValueError("this server cannot reset some lanes and leave others running")
            lanes = np.flatnonzero(np.reshape(options["reset_mask"], self._count)).tolist()
        for lane in lanes:
            self._ids[lane] = uuid7()
        if self._client.steps_lanes_alone and options is not None and "reset_mask" in options:
            options = {key: value for key, value in options.items() if key != "reset_mask"} or None
            if len(lanes) < self._count:
                return await self._reset_some(lanes, [seeds[lane] for lane in lanes], options)
        self._latest, infos = await self._client.reset([], self._ids, seeds, options, self._key)
        return self._latest, infos

    async def _reset_some(self, lanes: list[int], seeds: Any, options: Any) -> tuple[Any, Any]:
        if self._latest is None or not lanes:
            raise ValueError("a reset_mask must name a lane, and follow a reset of them all")
        space, ids = self.contract.observation_space, [self._ids[lane] for lane in lanes]
        fresh, fresh_infos = await self._client.reset(lanes, ids, seeds, options, self._key)
        rows = [row_of(space, self._latest, lane) for lane in range(self._count)]
        infos: list[dict[Any, Any]] = [{} for _ in rows]
        for row, lane in enumerate(lanes):
            alone = len(lanes) == 1
            rows[lane] = fresh if alone else row_of(space, fresh, row)
            infos[lane] = fresh_infos if alone else info_of(fresh_infos, row, len(lanes))
        self._latest = batch_of(space, rows)
        return self._latest, infos_of(infos)

    async def step(self, action: Any) -> Transition:
        self._latest, rewards, *masks, infos = await self._client.step(
            [], self._ids, action, self._key
        )
        terminated, truncated = (np.frombuffer(mask, np.uint8) != 0 for mask in masks)
        for lane in np.flatnonzero(terminated | truncated):
            self._ids[lane] = uuid7()
        return self._latest, np.array(rewards), terminated, truncated, infos
