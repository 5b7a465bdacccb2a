"""Turns finished episodes into a RunResult, and says so when its numbers could mislead."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlmesh._core.tally import Tally
from rlmesh._data.contract import EXTRAS_KEY, SUCCESS_RULE_KEY, EnvContract
from rlmesh._data.values import Action, sanitize_metadata
from rlmesh._envs.success import (
    NoVerdictError,
    SuccessRule,
    as_verdict,
    bad_flag_error,
    check_success_rule,
)
from rlmesh._episode.lane import Step
from rlmesh._identity.provenance import Provenance, function_digest
from rlmesh._options import PlayOptions
from rlmesh._rlmesh import without_trace
from rlmesh._secrets import redact
from rlmesh.results import EpisodeResult, RunResult, TelemetryRow, intervals
from rlmesh.results.episode import Repeats
from rlmesh.results.run import Advisories

CUT_SHORT = "episodes were cut short from the viewer, and count as they ended"
UNSEEDABLE = (
    "the env cannot be seeded, so the result lists no seeds, and randomness of the env's own "
    "will not repeat; give its reset() a `seed` keyword"
)
_LONGEST_ERROR = 2000
# An env may add up its rewards in float32, or round the sum.
_REWARD_TOLERANCE = 1e-3


class EarlyStop:
    """Decides when the success rate is known well enough for `until_width`.

    It takes episodes in order of index, whatever order they end in, since short ones end first.
    Copies of earlier episodes never narrow the interval. So it also gives up after as many of them
    in a row as the width could have needed in all, and the result says that it is still too wide.
    """

    def __init__(self, width: float) -> None:
        self.stopped_at: int | None = None
        """How many episodes it took."""
        self._width, self._ahead, self._repeats = width, dict[int, EpisodeResult](), Repeats()
        self._every, self._firsts = Counter[bool](), Counter[bool]()
        self._taken = self._copies_in_a_row = 0

    def add(self, episode: EpisodeResult) -> None:
        if episode.error is None and episode.success is None:
            raise ValueError(
                f"until_width is about the success rate, but episode {episode.index} has no "
                "success flag"
            )
        self._ahead[episode.index] = episode
        while self.stopped_at is None and self._taken in self._ahead:
            episode, self._taken = self._ahead.pop(self._taken), self._taken + 1
            if episode.error is None and self._is_enough_with(episode):
                self.stopped_at = self._taken

    def _is_enough_with(self, episode: EpisodeResult) -> bool:
        first, chance = self._repeats.add(episode), self._repeats.shows_chance
        self._every[bool(episode.success)] += 1
        self._firsts[bool(episode.success)] += first
        self._copies_in_a_row = 0 if first or chance else self._copies_in_a_row + 1
        tallies = [self._every] if chance else [self._every, self._firsts]
        counts = {(tally[True], tally.total()) for tally in tallies}
        low, high = intervals.hull(intervals.sequence(*count) for count in counts)
        patience = intervals.episodes_for_width(self._width)
        return high - low <= self._width or self._copies_in_a_row >= patience


def _reported(account: Mapping[str, object], *keys: str) -> float | None:
    """The number under the first of the keys, which are Gymnasium's and then ManiSkill's."""
    for key in keys:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return float(np.asarray(account[key]).item())
    return None


def _disagreement(account: object, result: EpisodeResult) -> str | None:
    """How the env's own account of an episode, its `info["episode"]`, differs from ours."""
    if not isinstance(account, Mapping):
        return None
    steps, reward = _reported(account, "l", "episode_len"), _reported(account, "r", "return")
    found = []
    if steps is not None and steps != result.steps:
        found.append(f"{steps:g} steps where {result.steps} were counted")
    if reward is not None and abs(reward - result.reward) > _REWARD_TOLERANCE * max(abs(reward), 1):
        found.append(f"a reward of {reward:g} where {result.reward:g} was counted")
    if not found:
        return None
    return (
        f'the env\'s own info["episode"] for episode {result.index} has {" and ".join(found)}; a '
        "wrapper may be clipping or scaling rewards, skipping frames or ending an episode at each "
        "life. To report the env's own score, evaluate without that wrapper"
    )


@dataclass(slots=True)
class Attempt:
    """One try at playing an episode, and how far it has got."""

    index: int
    number: int = 1
    start_digest: str | None = None
    """That of its first observation."""
    tally: Tally | None = None
    """Its steps, reward and success so far. None until the env has been reset."""
    actions: list[Action] = field(default_factory=list)
    """Those that it has played, if they are being kept to film it afterwards."""


class ResultBuilder:
    """Scores each episode of one task by its success rule, and gathers them into a result."""

    def __init__(self, options: PlayOptions) -> None:
        self.advisories, self.provenance = Advisories(), Provenance({}, {})
        self._options, self._gives_seeds, self._gives_trials = options, True, False
        self._stop = None if options.until_width is None else EarlyStop(options.until_width)
        self._rule: SuccessRule | None = options.success
        self._episodes: list[EpisodeResult] = []
        # For each seed that the run repeats, how its first episode began.
        self._starts: dict[int | None, str | None] = {}

    def start(self, contract: EnvContract) -> None:
        """Take what the env declares: its success rule, and whether seeds and trials reach it."""
        self._gives_seeds = contract.resets_lanes and contract.seedable
        self._gives_trials = contract.resets_lanes and contract.wants_trial_index
        seeds = map(self._options.seed, range(self._options.count))
        given = not self._options.seeds_are_default
        if given and not contract.seedable and any(seed is not None for seed in seeds):
            self.advisories.warn(UNSEEDABLE, once="seed")
        self._rule = self._rule or contract.metadata.get(SUCCESS_RULE_KEY)
        check_success_rule(self._rule)
        for violation in contract.violations:
            self.advisories.add(f"this is not the official benchmark: {violation}")
        # An env that takes a trial index is meant to start each trial differently.
        if self._options.seeds is not None and not contract.wants_trial_index:
            uses = Counter(map(self._options.seed, range(self._options.count)))
            self._starts = {seed: None for seed, n in uses.items() if n > 1 and seed is not None}

    @property
    def rule_declared(self) -> bool:
        return self._rule is not None

    @property
    def rule_name(self) -> str:
        rule = self._rule or "final"
        return rule if isinstance(rule, str) else getattr(rule, "__name__", "custom")

    def rule_identity(self) -> dict[str, Any]:
        """The success rule, as a part of the run's identity."""
        code = function_digest(self._rule) if callable(self._rule) else None
        return {"success_rule": self.rule_name, "success_rule_digest": code}

    @property
    def stopped_at(self) -> int | None:
        """After how many episodes the rate was known well enough, if it has been."""
        return None if self._stop is None else self._stop.stopped_at

    def note_start(self, seed: int | None, start: str | None) -> None:
        """Warn if two episodes with the same seed begin with different observations."""
        if seed in self._starts:
            if self._starts[seed] not in (None, start):
                self.advisories.warn(
                    f"the env ignores its seed: two episodes with seed {seed} began differently, "
                    "so this run cannot be reproduced from its seeds",
                    once="seed",
                )
            self._starts[seed] = start

    def _seed(self, index: int) -> int | None:
        return self._options.seed(index) if self._gives_seeds else None

    def _trial(self, index: int) -> int | None:
        return self._options.trial_index_base + index if self._gives_trials else None

    @staticmethod
    def error_text(error: Exception) -> str:
        """An error as it is saved: with its notes, without secrets, and not too long."""
        cause = without_trace(error)
        notes = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
        text = redact(f"{type(error).__name__}: {cause}{notes}")[:_LONGEST_ERROR]
        return text.encode(errors="backslashreplace").decode()

    def failed(self, attempt: Attempt, error: Exception) -> EpisodeResult:
        """The result of an episode that ended in an error."""
        index, tally = attempt.index, attempt.tally
        return EpisodeResult(
            index=index,
            seed=self._seed(index),
            steps=tally.steps if tally else 0,
            reward=tally.reward if tally else 0.0,
            terminated=False,
            truncated=False,
            duration_s=tally.seconds if tally else 0.0,
            trial=self._trial(index),
            start_digest=attempt.start_digest,
            attempts=attempt.number,
            error=self.error_text(error),
        )

    def finished(self, attempt: Attempt, last: Step, *, cut_short: bool) -> EpisodeResult:
        """The result of an episode that was played to its `last` step."""
        index, tally, (_, _, terminated, truncated, info) = attempt.index, attempt.tally, last
        assert tally is not None
        if cut_short:
            self.advisories.add(CUT_SHORT)
        predict_ms, step_ms = tally.mean_ms
        result = EpisodeResult(
            index=index,
            seed=self._seed(index),
            steps=tally.steps,
            reward=tally.reward,
            terminated=terminated,
            truncated=truncated,
            success=tally.success_any if self._rule == "any" else tally.success_final,
            duration_s=tally.seconds,
            predict_ms=predict_ms,
            step_ms=step_ms,
            trial=self._trial(index),
            success_final=tally.success_final,
            success_any=tally.success_any,
            first_success_step=tally.first_success_step,
            start_digest=attempt.start_digest,
            attempts=attempt.number,
            cut_short=cut_short,
            extras=redact(sanitize_metadata(info[EXTRAS_KEY]))
            if info and EXTRAS_KEY in info
            else None,
        )
        try:
            if callable(self._rule):
                result = dataclasses.replace(result, success=as_verdict(self._rule(info, result)))
            elif tally.bad_flag is not None:
                raise bad_flag_error(*tally.bad_flag)
        except NoVerdictError as error:
            if self._options.on_error != "record":
                raise
            return self.failed(attempt, error)
        if info and (disagreement := _disagreement(info.get("episode"), result)):
            self.advisories.warn(disagreement, once="episode")
        if math.isnan(tally.reward):
            self.advisories.warn(f"the reward of episode {index} is NaN", once="reward")
        return result

    def add(self, episode: EpisodeResult) -> None:
        if self._stop is not None:
            self._stop.add(episode)
        self._episodes.append(episode)

    def conclude(self) -> None:
        """Give the warnings that depend on all the episodes."""
        result = self.result()
        if result.success_is_ambiguous:
            ever = sum(bool(episode.success_any) for episode in result.scored)
            last = sum(bool(episode.success_final) for episode in result.scored)
            self.advisories.warn(
                f"{ever} of {len(result.scored)} episodes succeeded at some step, but {last} at "
                'their final step, which is what was counted; pass success="any" or '
                'success="final" to say which this benchmark means'
            )

    def result(self, telemetry: tuple[TelemetryRow, ...] = ()) -> RunResult:
        planned = self.stopped_at or self._options.count
        counted = [episode for episode in self._episodes if episode.index < planned]
        return RunResult(
            tuple(sorted(counted, key=lambda episode: episode.index)),
            telemetry,
            tuple(self.advisories),
            success_rule=self.rule_name,
            success_rule_declared=self.rule_declared,
            num_missing=planned - len(counted),
            until_width=self._options.until_width,
            identity=self.provenance.identity,
            fingerprint=self.provenance.fingerprint,
        )
