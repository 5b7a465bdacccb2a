"""Plays one saved episode again, to see whether the model and the env still do the same."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rlmesh._data.frameworks import to_numpy
from rlmesh._data.values import digest, is_image, space_leaves, value_leaves
from rlmesh._episode.lane import EpisodeRules, Lane
from rlmesh._rlmesh import Cancelled, RetryableError
from rlmesh.results import EpisodeResult

if TYPE_CHECKING:
    from rlmesh.results.store import FirstAction

# Each is a share of the action's largest element.
_FLOAT_SLACK, _BATCH_SLACK = 1e-4, 1 / 64
# A random policy often plays a short episode the same way twice, so those are played more often.
_MOST_PLAYS, _ENOUGH_STEPS, _ENOUGH_SECONDS = 64, 2000, 3.0
_MOST_NUMBERS = 4096


def numbers_of(action: Any) -> list[Any]:
    """An action as a flat list. What is not a finite number is text."""
    items: list[Any] = []
    for _, leaf in sorted(value_leaves(to_numpy(action)), key=lambda item: repr(item[0])):
        numeric = np.asarray(leaf).dtype.kind in "biuf"
        items += np.ravel(leaf)[:_MOST_NUMBERS].tolist() if numeric else [digest(leaf)]
    return [x if not isinstance(x, float) or np.isfinite(x) else str(x) for x in items]


def _agree(one: list[Any], other: list[Any], slack: float) -> bool:
    scale = max((abs(x) for x in one if isinstance(x, float)), default=0.0)
    return len(one) == len(other) and all(
        x == y or (isinstance(x, float) and not isinstance(y, str) and abs(x - y) <= slack * scale)
        for x, y in zip(one, other, strict=True)
    )


@dataclass(slots=True)
class Trace:
    """How one episode began, and what the model did in it."""

    start_digest: str | None
    first_action: list[Any] | None = None
    actions_digest: str = ""

    def add(self, action: Any) -> None:
        if self.first_action is None:
            self.first_action = numbers_of(action)
        self.actions_digest = digest((self.actions_digest, to_numpy(action)))


@dataclass(frozen=True, slots=True)
class _Outcome:
    trace: Trace
    steps: int
    reward: str  # as text, so that NaN equals NaN
    succeeded: bool | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """If it has neither field, the episode came out as it was saved."""

    difference: str | None = None
    """How the episode now differs, every time that it is played."""
    doubt: str | None = None
    """Why playing it again cannot tell."""


class Replay:
    def __init__(
        self, lane: Lane, rules: EpisodeRules, trial: int, saved: EpisodeResult, kept: FirstAction
    ) -> None:
        """`lane` is one that no hook or viewer watches."""
        self._lane, self._rules, self._trial = lane, rules, trial
        self._saved, self._kept = saved, kept

    async def check(self, seed: int | None, *, once_is_enough: bool) -> Finding:
        """`once_is_enough`: if it comes out as saved, that need not be shown to be no accident."""
        if not self._lane.env.contract.resets_lanes:
            return Finding(doubt="this vector env cannot start an episode again")
        try:
            began, first = time.monotonic(), await self._play(seed)
            difference = self._difference(first)
            for plays in range(1, 1 if once_is_enough and not difference else _MOST_PLAYS):
                enough = plays * first.steps > _ENOUGH_STEPS
                if plays > 1 and (enough or time.monotonic() - began > _ENOUGH_SECONDS):
                    break
                if await self._play(seed) != first:
                    return Finding(doubt="the policy or the env is random beyond its seed")
        except (RetryableError, Cancelled):
            raise
        except Exception as error:
            return Finding(doubt=f"episode {self._saved.index} now fails with {error!r}")
        doubt = difference and self._innocent_cause(first.trace)
        return Finding(doubt=doubt) if doubt else Finding(difference=difference)

    async def _play(self, seed: int | None) -> _Outcome:
        lane = self._lane
        try:
            observation, _ = await lane.reset(seed, self._trial, self._rules)
            trace = Trace(digest(observation))
            while not lane.done:
                trace.add(action := await lane.predict(observation))
                observation, *_ = await lane.step(action)
        except Exception:
            await lane.end()
            raise
        await lane.end()
        return _Outcome(trace, lane.tally.steps, repr(lane.tally.reward), lane.tally.success_any)

    def _difference(self, now: _Outcome) -> str | None:
        saved, kept, trace = self._saved, self._kept, now.trace
        name, action = f"episode {saved.index}", trace.first_action or []
        if trace.start_digest != kept.start_digest:
            return f"the env now begins {name} with another observation"
        if not _agree(kept.action, action, _FLOAT_SLACK):
            return (
                f"the model's first action in {name} was {kept.action[:8]} and is now {action[:8]}"
            )
        same_reward = now.reward == repr(saved.reward) or math.isclose(
            float(now.reward), saved.reward, rel_tol=_FLOAT_SLACK
        )
        if not same_reward or (now.steps, now.succeeded) != (saved.steps, saved.success_any):
            return (
                f"{name} had {saved.steps} steps, reward {saved.reward:.6g} and success flag "
                f"{saved.success_any}, and now has {now.steps}, {float(now.reward):.6g} and "
                f"{now.succeeded}"
            )
        exact = kept.actions_digest is not None and not self._may_round(action)
        if exact and trace.actions_digest != kept.actions_digest:
            return f"the model now takes other actions in {name}"
        return None

    def _may_round(self, action: list[Any]) -> bool:
        """Whether the model's sums may be rounded otherwise than they were."""
        kept = self._kept
        slack = _BATCH_SLACK if kept.batched else _FLOAT_SLACK
        return (kept.batched or action != kept.action) and _agree(kept.action, action, slack)

    def _innocent_cause(self, trace: Trace) -> str | None:
        contract = self._lane.env.contract
        if trace.start_digest != self._kept.start_digest:
            cameras = any(is_image(leaf) for _, leaf in space_leaves(contract.observation_space))
            return "the env's frames differ, as they do on another renderer" if cameras else None
        if self._may_round(trace.first_action or []):
            return "the episode differs, as rounding in a batch or on another device can make it"
        return None
