"""A served env as ports: one lane of it, or all of them as a batch."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import Any

import numpy as np

from rlmesh._core.codec import ValueCodec
from rlmesh._data.arguments import as_seed
from rlmesh._data.values import Action, Info, Observation, snapshot
from rlmesh._envs.vector import batch_of, info_of, infos_of, row_of
from rlmesh._episode.frames import Frames
from rlmesh._episode.ports import (
    EnvPort,
    Episode,
    ResetOptions,
    Start,
    Transition,
    VectorEnvPort,
    uuid7,
)
from rlmesh._remote.client.env_client import EnvClient
from rlmesh._remote.wire.frames import write_frames
from rlmesh._remote.wire.messages import Data, Fields, StepResponse
from rlmesh.adapters._projection import ObservationProjection


def _columns(
    client: EnvClient, step: StepResponse, rows: int
) -> tuple[Sequence[float], Data, Data]:
    """A step's rewards and its two masks, checked to have that many rows."""
    rewards, terminated, truncated = step.rewards, step.terminated_mask, step.truncated_mask
    if not len(rewards) == len(terminated) == len(truncated) == rows:
        raise client.bad_reply("it needs a reward and two flags for each lane")
    return rewards, terminated, truncated


class ServedEnvPort(EnvPort):
    """An env in another process, which can play several steps in one request."""

    can_project = can_step_ahead = True

    def __init__(self, client: EnvClient, lane: int = 0) -> None:
        self.contract = client.contract
        self._client, self._lane, self._key = client, lane, object()
        self._lanes, self._ids = [lane] * (client.contract.num_envs > 1), [""]
        self._actions = client.codecs.actions[1]
        self._observations: ValueCodec | None = None
        self._names: Fields = {}
        self._episode = Episode(id="")
        self._plan: Fields | None = None
        self._played: deque[Transition | Exception] = deque()  # by the server, ahead of our caller

    async def reset(self, episode: Episode, options: ResetOptions) -> Start:
        client, self._ids, self._plan = self._client, [episode.id], None
        self._played.clear()
        self._episode = episode
        await client.join()
        # Our own servers keep no account of episodes for us, so have no use for their ids.
        names = {"env_indices": self._lanes, "episode_ids": [] if client.exact else self._ids}
        self._names = {name: value for name, value in names.items() if value}
        self._observations = (
            client.projection_codec if episode.projected else client.codecs.observations[1]
        )
        seeds, projected = [episode.seed], episode if episode.projected else None
        return await client.reset(self._lanes, self._ids, seeds, options, self._key, projected)

    async def reconnect(self) -> None:
        await self._client.join()

    async def use_projection(self, projection: ObservationProjection) -> bool:
        return await self._client.use_projection(projection)

    @property
    def wants_plan(self) -> bool:
        return self._client.steps_ahead and not self._played

    def plan(
        self,
        actions: list[Action],
        unread: list[Frames],
        *,
        every_observation: bool,
        stop_on_success: bool,
    ) -> None:
        packed = []
        with contextlib.suppress(ValueError):  # it will be raised when its step comes
            for action in actions:
                packed.append(self._actions.encode(action, self._client.exact))
        self._plan = {
            "further_actions": packed,
            "every_observation": every_observation,
            "stop_on_success": stop_on_success,
        }
        if unread:
            self._plan["unread"] = [*map(write_frames, (self._episode.unread, *unread))]

    async def step(self, action: Action) -> Transition:
        if not self._played:
            client, steps, began = self._client, 1, time.perf_counter_ns()
            packed = self._actions.encode(action, client.exact)
            request = {"action": packed, **self._names}
            if self._episode.unread:
                request["unread"] = [write_frames(self._episode.unread)]
            if (plan := self._plan) is not None:
                request, steps, self._plan = request | plan, 1 + len(plan["further_actions"]), None
            await (reply := client.send_step(request, self._lane, self._key, steps))
            response = client.response_in("step", reply)
            if self._episode.worked is not None:
                self._episode.add_work((response.user_ns or time.perf_counter_ns() - began) / 1e9)
            if response.kind == "step" and not response.earlier_steps:
                return self._transition(response.step, self._observations)
            for step in response.earlier_steps[: steps - 1]:
                codec = None if step.observation is None else self._observations
                self._played.append(self._transition(step, codec))
            if response.kind == "step":
                self._played.append(self._transition(response.step, self._observations))
            else:
                self._played.append(client.error_in("step", response, self._lanes))
        return self._take_played()

    def step_eagerly(self, action: Action) -> Transition | Awaitable[Transition]:
        return self._take_played() if self._played else self.step(action)

    def _take_played(self) -> Transition:
        """The next of the steps that the server has played already, or its error."""
        if isinstance(outcome := self._played.popleft(), Exception):
            raise outcome
        return outcome

    def _transition(self, step: StepResponse, codec: ValueCodec | None) -> Transition:
        observation, info = self._client.read(step, codec)
        rewards, terminated, truncated = _columns(self._client, step, 1)
        return observation, rewards[0], terminated != b"\0", truncated != b"\0", info

    async def render(self) -> object:
        return await self._client.render(self._lane)


class ServedVectorPort(VectorEnvPort):
    """All the lanes of a server at once, with Gymnasium's vector calls."""

    def __init__(self, client: EnvClient) -> None:
        self.contract = client.contract
        self._client, self._count = client, client.contract.num_envs
        self._ids = [uuid7() for _ in range(self._count)]
        self._latest: Observation = None
        self._key = object()

    async def reset_batch(self, seed: Any, options: ResetOptions) -> Start:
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
        batch, infos = await self._client.reset([], self._ids, seeds, options, self._key)
        return self._remember(batch), self._vector_infos(infos)

    async def reconnect(self) -> None:
        await self._client.join()

    async def render(self, lane: int = 0) -> object:
        return await self._client.render(lane)

    def _remember(self, batch: Observation) -> Observation:
        """Keep a copy of the latest batch, which the caller may edit.

        The lanes that a reset leaves alone are not sent again.
        """
        self._latest = snapshot(batch) if self._client.steps_lanes_alone else None
        return batch

    def _vector_infos(self, infos: Info) -> Info:
        """The infos in Gymnasium's vector form.

        Some servers of lanes send each lane's whole info as its `final_info`, on every reply.
        """
        rows = infos.get("final_info") if self._client.steps_lanes_alone else None
        return infos_of(rows) if isinstance(rows, list) and not self._client.exact else infos

    async def _reset_some(
        self, lanes: list[int], seeds: list[int | None], options: ResetOptions
    ) -> Start:
        """Reset some lanes, and fill in the others' rows from the latest batch."""
        if self._latest is None or not lanes:
            raise ValueError("a reset_mask must name a lane, and follow a reset of them all")
        space, ids = self.contract.observation_space, [self._ids[lane] for lane in lanes]
        fresh, fresh_infos = await self._client.reset(lanes, ids, seeds, options, self._key)
        rows = [row_of(space, self._latest, lane) for lane in range(self._count)]
        infos: list[Info] = [{} for _ in rows]
        for row, lane in enumerate(lanes):
            alone = len(lanes) == 1
            rows[lane] = fresh if alone else row_of(space, fresh, row)
            infos[lane] = (
                fresh_infos if alone else info_of(self._vector_infos(fresh_infos), row, len(lanes))
            )
        return self._remember(batch_of(space, rows)), infos_of(infos)

    async def step(self, action: Action) -> Transition:
        client, count = self._client, self._count
        request = {"action": client.codecs.actions[count].encode(action, client.exact)}
        await (reply := client.send_step(request | {"episode_ids": self._ids}, 0, self._key))
        if (response := client.response_in("step", reply)).kind != "step":
            raise client.error_in("step", response, [])
        batch, infos = client.read(response.step, client.codecs.observations[count])
        rewards, *masks = _columns(client, response.step, count)
        terminated, truncated = (np.frombuffer(mask, np.uint8) != 0 for mask in masks)
        for lane in np.flatnonzero(terminated | truncated):
            self._ids[lane] = uuid7()
        return (
            self._remember(batch),
            np.array(rewards),
            terminated,
            truncated,
            self._vector_infos(infos),
        )
