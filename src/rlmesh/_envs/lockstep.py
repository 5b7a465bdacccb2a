"""A vector env, whose lanes all step in one call, as one port for each lane.

A lane that steps waits for the others; the last to arrive makes the call. Lanes that have no work
get another's action, and their outcome is dropped.
"""

from __future__ import annotations

import time

import numpy as np

from rlmesh._data.values import Action, Info, Observation
from rlmesh._envs.autoreset import DISABLED, SAME_STEP
from rlmesh._envs.vector import (
    batch_of,
    info_of,
    row_of,
    split_ending,
    was_restarted,
)
from rlmesh._episode.ports import EnvPort, Episode, ResetOptions, Start, Transition, VectorEnvPort
from rlmesh._episode.resources import LaneCounter
from rlmesh._runtime.future import Future
from rlmesh._runtime.scheduler import next_turn

_NO_ACTION = object()  # in place of an action, for a lane that waits for the env to restart it
_MAX_IDLE_STEPS = 100_000


class Lockstep:
    """Gathers the resets and steps of a vector env's lanes into calls of the whole env."""

    def __init__(self, env: VectorEnvPort, lane_counter: LaneCounter) -> None:
        self.env, self.contract = env, env.contract
        self._lane_counter, self._count = lane_counter, env.contract.num_envs
        if self.contract.autoreset_mode == DISABLED and not self.contract.resets_lanes:
            raise ValueError("this vector env can neither reset one lane nor restart it by itself")
        self._actions: dict[int, tuple[Action, Future[Transition | None]]] = {}
        self._resets: dict[int, tuple[int | None, Future[Start]]] = {}
        self._starts: dict[int, Start] = {}  # of episodes that the latest call has begun
        self._ended: set[int] = set()
        self._restart_due: set[int] = set()  # those among them that the next step will restart
        self._filler: Action = _NO_ACTION
        self._begun = False
        self.seconds_each = 0.0
        """One lane's share of the time that the latest step took."""
        self._failed: dict[int, Exception] = {}  # lanes whose episodes went with a failed call
        self._reset_queue: list[Future[None]] = []
        lane_counter.in_lockstep = True
        lane_counter.listeners.append(self._wake_if_all_arrived)

    def lanes(self) -> list[LockstepPort]:
        return [LockstepPort(self, lane) for lane in range(self._count)]

    def _start_of(self, batch: Observation, infos: Info, lane: int) -> Start:
        """One lane's observation and info, out of the whole env's."""
        space = self.contract.observation_space
        return row_of(space, batch, lane), info_of(infos, lane, self._count)

    async def _reset_lanes(self, seeds: dict[int, int | None], options: ResetOptions) -> Start:
        """Reset the lanes that `seeds` has. Calls go one at a time, as a server takes no more."""
        self._reset_queue.append(turn := Future[None]())
        try:
            if len(self._reset_queue) > 1:
                await turn
            listed = [seeds.get(lane) for lane in range(self._count)]
            seed = listed if any(seed is not None for seed in listed) else None
            if not self._begun:  # a mask needs the other lanes to have an observation already
                self._begun = True
                whole = await self.env.reset_batch(seed if options is None else None, None)
                if not self.contract.resets_lanes:
                    unasked = set(range(self._count)) - seeds.keys()
                    self._starts = {lane: self._start_of(*whole, lane) for lane in unasked}
                if options is None:
                    return whole
            self._ended -= seeds.keys()
            mask = np.array([lane in seeds for lane in range(self._count)])
            return await self.env.reset_batch(seed, {**(options or {}), "reset_mask": mask})
        except Exception as error:
            self._fail_all_lanes(error)
            raise
        finally:
            self._reset_queue.remove(turn)
            if self._reset_queue:
                self._reset_queue[0].finish()

    def _fail_all_lanes(self, error: Exception) -> None:
        """End every lane's episode with this error.

        Nobody can say which lane a call failed on, or where it has left the others.
        """
        self._failed, self._begun = dict.fromkeys(range(self._count), error), False
        waiting, self._actions = self._actions, {}
        self._lane_counter.parked -= len(waiting)
        for _, outcome in waiting.values():
            outcome.finish(error=error)

    async def reset(self, lane: int, seed: int | None, options: ResetOptions) -> Start:
        start = await self._reset(lane, seed, options)
        self._failed.pop(lane, None)
        return start

    async def _reset(self, lane: int, seed: int | None, options: ResetOptions) -> Start:
        if not self.contract.resets_lanes and self._begun and not self._resets:
            return await self._next_start(lane)
        if options is not None:
            return self._start_of(*await self._reset_lanes({lane: seed}, options), lane)
        self._resets[lane] = seed, (start := Future[Start]())
        if len(self._resets) == 1:
            await next_turn()  # the lanes that ended on the same step share one call
            asked, self._resets = self._resets, {}
            try:
                batch, infos = await self._reset_lanes({i: s for i, (s, _) in asked.items()}, None)
            except Exception as error:
                for _, waiting in asked.values():
                    waiting.finish(error=error)
                raise
            for i, (_, waiting) in asked.items():
                waiting.finish(self._start_of(batch, infos, i))
        return await start

    def _note_starts(self, batch: Observation, infos: Info) -> None:
        """Note which lanes the latest step has begun an episode on, if the env restarts its own."""
        due, self._restart_due, self._starts = self._restart_due, set(), {}
        for lane in due | self._ended:
            observation, info = self._start_of(batch, infos, lane)
            if lane not in self._ended:
                self._starts[lane] = observation, info
            elif self.contract.autoreset_mode == SAME_STEP or was_restarted(info):
                self._starts[lane] = observation, split_ending(observation, info)[2]
            else:
                self._restart_due.add(lane)

    async def _next_start(self, lane: int) -> Start:
        """Step a lane that cannot be reset until the env begins another episode on it."""
        for _ in range(_MAX_IDLE_STEPS):
            if lane in self._starts:
                return self._starts.pop(lane)
            await self.step(lane, _NO_ACTION)
        raise RuntimeError(
            "an episode has reached the cap on steps, but this vector env cannot reset one lane; "
            "give its episodes an end of their own"
        )

    def _wake_if_all_arrived(self) -> None:
        """Once every active lane has arrived, wake the first of them to make the call."""
        if self._actions and len(self._actions) >= self._lane_counter.active:
            first = next(iter(self._actions.values()))[1]
            if not first.done:
                first.finish(None)

    async def step(self, lane: int, action: Action) -> Transition:
        """Wait for the other active lanes, and give this lane's part of the step that follows."""
        if lane in self._failed:
            raise self._failed[lane]
        outcome: Future[Transition | None] = Future()
        self._actions[lane] = action, outcome
        self._lane_counter.change(parked=1)
        return await outcome or await self._step_all(lane)

    async def _step_all(self, caller: int) -> Transition:
        """Step the env on behalf of every lane that has arrived. Returns the caller's own part."""
        contract, (arrived, self._actions) = self.contract, (self._actions, {})
        given = {lane: action for lane, (action, _) in arrived.items() if action is not _NO_ACTION}
        self._filler = next(iter(given.values()), self._filler)
        rows = [given.get(lane, self._filler) for lane in range(self._count)]
        try:
            if contract.autoreset_mode == DISABLED and (idle := self._ended - arrived.keys()):
                await self._reset_lanes(dict.fromkeys(idle), None)
            began = time.perf_counter()
            stepped = await self.env.step(batch_of(contract.action_space, rows))
        except Exception as error:
            self._actions |= arrived
            self._fail_all_lanes(error)
            raise
        batch, rewards, terminated, truncated, infos = stepped
        self.seconds_each = (time.perf_counter() - began) / self._count
        self._ended = set(np.flatnonzero(np.logical_or(terminated, truncated)).tolist())
        if not contract.resets_lanes:
            self._note_starts(batch, infos)
        self._lane_counter.parked -= len(arrived)
        for lane, (_, outcome) in arrived.items():
            observation, info = self._start_of(batch, infos, lane)
            if lane in self._ended:
                observation, info, _ = split_ending(observation, info)
            transition = observation, rewards[lane], terminated[lane], truncated[lane], info
            if lane == caller:
                own = transition
            else:
                outcome.finish(transition)
        return own


class LockstepPort(EnvPort):
    """One lane of a vector env."""

    def __init__(self, lockstep: Lockstep, lane: int) -> None:
        self.contract = lockstep.contract
        self._lockstep, self._lane = lockstep, lane

    async def reset(self, episode: Episode, options: ResetOptions) -> Start:
        self._episode = episode
        return await self._lockstep.reset(self._lane, episode.seed, options)

    async def step(self, action: Action) -> Transition:
        transition = await self._lockstep.step(self._lane, action)
        self._episode.add_work(self._lockstep.seconds_each)
        return transition

    async def reconnect(self) -> None:
        await self._lockstep.env.reconnect()

    async def render(self) -> object:
        return await self._lockstep.env.render(self._lane)
