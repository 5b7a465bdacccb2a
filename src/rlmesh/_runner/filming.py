"""Films a failed episode after it has ended, by playing its actions again.

That spares the episodes that succeed from being drawn. It is only for an env that says that it
repeats exactly, since on any other, and above all on a robot, a second play could do harm.
"""

from __future__ import annotations

from collections.abc import Sequence

from rlmesh._core.tally import Tally
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Observation, digest
from rlmesh._episode.lane import EpisodeRules, Lane
from rlmesh._episode.ports import Episode, ModelPort
from rlmesh._episode.resources import Capacity
from rlmesh._options import PlayOptions
from rlmesh._rlmesh import Cancelled, without_trace
from rlmesh._runner.bound_task import BoundTask
from rlmesh._runner.hooked_steps import HookedSteps
from rlmesh._runner.result_builder import Attempt
from rlmesh._runtime.driver import Driver
from rlmesh._watch.hooks import HookCaller, RunHooks


def can_film_afterwards(contract: EnvContract, options: PlayOptions) -> bool:
    """Whether only failures are wanted, and each of the run's episodes can be played again."""
    seeds = map(options.seed, range(options.count))
    return options.video == "failures" and contract.is_repeatable and None not in seeds


class _KeptActions(ModelPort):
    """Stands in for the model, and gives the actions of an earlier episode, one for each step."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self.capacity, self._actions = Capacity(), actions

    async def begin_episode(self, episode: Episode) -> None:
        self._left = iter(self._actions)

    async def infer(self, observation: Observation) -> list[Action]:
        return [next(self._left)]


def _course(start_digest: str | None, tally: Tally) -> tuple[object, ...]:
    """How an episode began and went. The reward is text, so that NaN equals NaN."""
    flags = tally.success_final, tally.first_success_step
    return start_digest, tally.steps, repr(tally.reward), flags


class FailureFilmer:
    """Gives the video hooks of one task the steps of a second play of an episode."""

    def __init__(
        self, videos: RunHooks, bound: BoundTask, options: PlayOptions, driver: Driver
    ) -> None:
        self._hooks, self._options, self._driver = HookCaller([videos], driver), options, driver
        self._steps, self._advisories = HookedSteps(self._hooks, bound), bound.resources.advisories

    async def film(self, lane: Lane, attempt: Attempt) -> bool:
        """Film that attempt on the lane's env. Returns False if that has gone wrong.

        Its result stands in any case. A video that may not be of that episode is dropped.
        """
        if attempt.tally is None or not attempt.tally.steps:
            return True
        again, fault = lane.unobserved_copy(_KeptActions(attempt.actions)), None
        try:
            if await self._play(again, attempt) != _course(attempt.start_digest, attempt.tally):
                fault = "it came out otherwise, although the env says that it is repeatable"
        except Exception as error:
            if isinstance(error, Cancelled) or self._driver.stopped or error is self._hooks.failure:
                raise
            await lane.env.explain(error)
            fault = f"that failed: {without_trace(error)}"
        if fault is not None:
            await self._hooks.fire("on_episode_start", episode=attempt.index, seed=None)
            self._advisories.warn(
                f"episode {attempt.index} has no video: its actions were played again to be "
                f"filmed, and {fault}"
            )
        return fault is None

    async def _play(self, lane: Lane, attempt: Attempt) -> tuple[object, ...]:
        assert attempt.tally is not None
        options, index = self._options, attempt.index
        rules = EpisodeRules(max_steps=attempt.tally.steps)
        start, _ = await lane.reset(options.seed(index), options.trial_index_base + index, rules)
        start_digest = digest(start)
        await self._steps.finish(lane, start, index)
        return _course(start_digest, lane.tally)
