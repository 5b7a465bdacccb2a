"""Turns finished episodes into a RunResult, and says so when its numbers could mislead."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import Any

from rlmesh._contract import SUCCESS_RULE_KEY, EnvContract
from rlmesh._core.tally import Tally
from rlmesh._env import Transition
from rlmesh._run.options import PlayOptions, SuccessRule, check_success_rule
from rlmesh._values import digest
from rlmesh.results import EpisodeResult, RunResult, TelemetryRow
from rlmesh.results.advisories import Advisories


class Scorecard:
    def __init__(self, options: PlayOptions) -> None:
        self.advisories = Advisories()
        self._options, self._owns_resets = options, True
        self._rule: SuccessRule | None = options.success
        self._episodes: list[EpisodeResult] = []
        # For each seed that the run repeats, how its first episode began.
        self._starts: dict[int | None, str | None] = {}

    def meet(self, contract: EnvContract) -> None:
        self._owns_resets = contract.resets_lanes
        self._rule = self._rule or contract.metadata.get(SUCCESS_RULE_KEY)
        check_success_rule(self._rule)
        # An env that takes a trial index is meant to start each trial differently.
        if self._options.seeds is not None and not contract.wants_trial_index:
            uses = Counter(map(self._options.seed, range(self._options.count)))
            self._starts = {seed: None for seed, n in uses.items() if n > 1 and seed is not None}

    def started(self, seed: int | None, observation: Any) -> None:
        if seed in self._starts:
            start = digest(observation)
            if self._starts[seed] not in (None, start):
                self.advisories.warn(
                    f"the env ignores its seed: two episodes with seed {seed} began differently, "
                    "so this run cannot be reproduced from its seeds",
                    once="seed",
                )
            self._starts[seed] = start

    def finished(self, index: int, tally: Tally, last: Transition) -> EpisodeResult:
        _, _, terminated, truncated, info = last
        predict_ms, step_ms = tally.mean_ms
        result = EpisodeResult(
            index=index,
            seed=self._options.seed(index),
            steps=tally.steps,
            reward=tally.reward,
            terminated=terminated,
            truncated=truncated,
            success=tally.success_any if self._rule == "any" else tally.success_final,
            duration_s=tally.seconds,
            predict_ms=predict_ms,
            step_ms=step_ms,
            trial=self._options.trial_index_base + index if self._owns_resets else None,
            success_final=tally.success_final,
            success_any=tally.success_any,
            first_success_step=tally.first_success_step,
        )
        if callable(self._rule):
            verdict = self._rule(info, result)
            result = dataclasses.replace(result, success=None if verdict is None else bool(verdict))
        self._episodes.append(result)
        if math.isnan(tally.reward):
            self.advisories.warn(f"the reward of episode {index} is NaN", once="reward")
        return result

    def conclude(self) -> None:
        result = self.result()
        if result.success_is_ambiguous:
            ever = sum(bool(episode.success_any) for episode in result.episodes)
            last = sum(bool(episode.success_final) for episode in result.episodes)
            self.advisories.warn(
                f"{ever} of {result.num_episodes} episodes succeeded at some step, but {last} at "
                'their final step, which is what was counted; pass success="any" or '
                'success="final" to say which this benchmark means'
            )

    def result(self, telemetry: tuple[TelemetryRow, ...] = ()) -> RunResult:
        rule = self._rule or "final"
        return RunResult(
            tuple(sorted(self._episodes, key=lambda episode: episode.index)),
            telemetry,
            tuple(self.advisories),
            success_rule=rule if isinstance(rule, str) else getattr(rule, "__name__", "custom"),
            success_rule_declared=self._rule is not None,
        )
