"""A run: its episodes in turn, its hooks, and what is kept when it fails."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Protocol

from rlmesh._rlmesh import add_note
from rlmesh._run.driver import Cleanup, Driver
from rlmesh._run.hooks import Listeners, RunContext, StepEvent
from rlmesh._run.lane import Lane, Rules
from rlmesh._run.options import PlayOptions
from rlmesh._run.ports import Surroundings
from rlmesh._run.roaming import roam
from rlmesh._run.scheduler import together
from rlmesh._run.scorecard import Scorecard
from rlmesh._values import snapshot
from rlmesh.results import RunResult


class Connected(Protocol):
    """An env and a model, ready to play."""

    lanes: list[Lane]
    chunked: bool
    around: Surroundings

    def read(self, observation: Any, item: Any) -> Any: ...

    def shown(self, value: Any) -> Any:
        """In the env's own framework."""


class Evaluation:
    def __init__(
        self, options: PlayOptions, hooks: Sequence[Any], context: RunContext, driver: Driver
    ) -> None:
        self._options, self._context, self._driver = options, context, driver
        self._listeners = Listeners(hooks, driver)
        self._card = Scorecard(options)
        self._pair: Connected | None = None

    async def run(
        self, connect: Callable[[], Awaitable[Connected]], release: Cleanup | None
    ) -> RunResult:
        """Play every episode. With `release`, the pair exists for this run alone."""
        error: BaseException | None = None
        try:
            self._pair = pair = await connect()
            contract = pair.lanes[0].env.contract
            rules = self._options.rules(chunked=pair.chunked)
            rules = dataclasses.replace(rules, unwatched=not self._listeners.methods["on_step"])
            if not contract.resets_lanes:
                self._options.refuse_if_resets_are_needed()
            self._card.meet(contract)
            await self._listeners.fire("on_run_start", self._context)
            indices, lanes = iter(range(self._options.count)), pair.lanes[: self._options.count]
            pair.around.crowd.change(active=len(lanes) - pair.around.crowd.active)
            await together(self._work(pair, lane, indices, rules) for lane in lanes)
            if self._driver.stopped:
                self._driver.raise_stop()
            self._card.conclude()
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = raised
        result = self._result(with_telemetry=release is not None)
        steps: list[Cleanup] = [lane.end for lane in self._pair.lanes] if self._pair else []
        for method in self._listeners.methods["on_run_end"]:
            steps.append(functools.partial(self._listeners.call, method, result))
        if error := await self._driver.tidy([*steps, *filter(None, [release])], error):
            vars(error)["partial_result"] = result
            try:
                raise error
            finally:
                error = None  # else it would hold this frame, and this frame it
        return result

    def _result(self, *, with_telemetry: bool) -> RunResult:
        if self._pair is None:
            return self._card.result()
        for advisory in self._pair.around.advisories:
            self._card.advisories.add(advisory, severity=advisory.severity)
        return self._card.result(self._pair.around.telemetry.rows() if with_telemetry else ())

    async def _work(
        self, pair: Connected, lane: Lane, indices: Iterator[int], rules: Rules
    ) -> None:
        """A free lane takes the next episode, so the budget bounds starts and not endings."""
        for index in indices:
            await self._play(pair, lane, index, rules)
        pair.around.crowd.change(active=-1)

    async def _play(self, pair: Connected, lane: Lane, index: int, rules: Rules) -> None:
        seed, fire = self._options.seed(index), self._listeners.fire
        tally = None
        try:
            observation, _ = await lane.reset(seed, self._options.trial_index_base + index, rules)
            tally = lane.tally
            self._card.started(seed, observation)
            await fire("on_episode_start", episode=index, seed=seed)
            if not rules.unwatched:
                while not lane.done:
                    last = await self._watched_step(pair, lane, index, observation)
                    observation = last[0]
            else:
                rest = lane.finish(observation)
                del observation  # or it would be held for the whole episode
                last = await (rest if self._driver.blocking or not lane.may_roam else roam(rest))
            await fire("on_episode_end", self._card.finished(index, tally, last))
            await lane.end()
        except BaseException as error:
            moment = "at its reset" if tally is None else f"at step {tally.steps}"
            add_note(error, f"in episode {index} (seed {seed}), {moment}")
            raise

    async def _watched_step(self, pair: Connected, lane: Lane, index: int, observation: Any) -> Any:
        # Copied first: a policy may change its observation, and an env its action.
        seen = snapshot(observation)
        action = await lane.predict(observation)
        sent = snapshot(action)
        _, reward, terminated, truncated, info = last = await lane.step(action)
        seed, step = self._options.seed(index), lane.tally.steps - 1
        outcome = reward, terminated, truncated, snapshot(info)
        read = functools.partial(pair.read, seen)
        event = StepEvent(
            index,
            seed,
            step,
            pair.shown(seen),
            pair.shown(sent),
            *outcome,
            *lane.tally.last_ms,
            read,
        )
        await self._listeners.fire("on_step", event)
        return last
