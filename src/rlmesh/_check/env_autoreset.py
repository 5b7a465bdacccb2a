"""Checks that a vector env restarts its lanes in the way that it declares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from rlmesh._check.env_values import random_actions
from rlmesh._check.findings import Finding
from rlmesh._check.probe_client import ServedEnv
from rlmesh._data.values import Action, Observation, digest
from rlmesh._envs.autoreset import (
    DISABLED,
    KEYWORDS,
    NEXT_STEP,
    SAME_STEP,
    UNDECLARED,
    library_mode,
)
from rlmesh._envs.env import Env
from rlmesh._envs.vector import info_of, row_of, was_restarted
from rlmesh._remote.wire.schema import SUBSET_STEP

_MAX_LANES = 16
_ENDINGS = 4  # for each lane, so that chance does not pass for a pattern
_FIX = 'declare the true mode, in the env\'s metadata["autoreset_mode"] or else with --autoreset'
Evidence = tuple[set[str], str]
"""The autoreset modes that could explain something that was seen, and what that was."""


@dataclass(frozen=True, slots=True)
class LaneStep:
    """One lane's part of a step. The reset counts as step 0."""

    observation: str
    """A digest of it."""
    reward: float = 0.0
    ended: bool = False
    has_final_observation: bool = False


def _digests(env: Env | ServedEnv, batch: Observation) -> list[str]:
    """Digest each lane's row of a batch of observations."""
    space, lanes = env.contract.observation_space, min(env.contract.num_envs, _MAX_LANES)
    return [digest(row_of(space, batch, lane)) for lane in range(lanes)]


def _endings(lane: Sequence[LaneStep]) -> list[int]:
    """List the steps at which a lane's episodes ended."""
    return [number for number, step in enumerate(lane) if step.ended]


def _play(env: Env | ServedEnv, steps: Iterable[int]) -> list[list[LaneStep]]:
    """Reset once, then step on through the endings, and return each lane's steps."""
    count = env.contract.num_envs
    actions = random_actions(env.contract, count)
    lanes = [[LaneStep(start)] for start in _digests(env, env.reset(0, None)[0])]
    endings = np.zeros(len(lanes), int)
    for _, action in zip(steps, actions, strict=False):
        batch, rewards, terminated, truncated, infos = env.step(action)
        ended = np.logical_or(terminated, truncated)
        for row, seen in enumerate(_digests(env, batch)):
            final = was_restarted(info_of(infos, row, count))
            lanes[row].append(LaneStep(seen, float(rewards[row]), bool(ended[row]), final))
        endings += ended[: len(lanes)]
        if endings.min() >= _ENDINGS:
            break
    return lanes


def _evidence_at_endings(lanes: list[list[LaneStep]]) -> Iterator[Evidence]:
    """Infer the mode from what each ending step and the step after it show."""
    ends = [(lane, n) for lane in lanes for n in _endings(lane) if n + 1 < len(lane)]
    after = [lane[n + 1] for lane, n in ends]
    if any(lane[n].has_final_observation for lane, n in ends):
        yield {SAME_STEP}, "the info of an ending step holds a final observation"
    if all(step.ended for step in after) and any(not lane[1].ended for lane in lanes):
        yield {DISABLED}, "a lane that has ended stays ended"
    if any(step.ended or step.reward for step in after):
        yield {SAME_STEP, DISABLED}, "the step after an ending gives a reward or another ending"
    elif all(b.reward for lane in lanes for a, b in pairwise(lane) if not a.ended):
        yield {NEXT_STEP}, "the steps after endings, and no others, give no reward"
    starts = {
        tuple(step.observation == lane[0].observation for step in lane[n : n + 2])
        for lane, n in ends
    }
    if starts == {(True, False)} and len(ends) >= _ENDINGS:
        yield {SAME_STEP}, "each ending step shows the first observation again"
    if starts == {(False, True)} and len(ends) >= _ENDINGS:
        yield {NEXT_STEP}, "each step after an ending shows the first observation again"


def _evidence_in_lengths(lanes: list[list[LaneStep]]) -> Iterator[Evidence]:
    """Infer the mode from how long later episodes are, as a next-step restart takes a step."""
    endings = [_endings(lane) for lane in lanes]
    extra = [b - a - ends[0] for ends in endings for a, b in pairwise(ends)]
    if len(extra) >= _ENDINGS and set(extra) == {1}:
        yield {NEXT_STEP}, "each later episode takes one step more than the first"
    if len(extra) >= _ENDINGS and set(extra) == {0} and any(ends[:1] > [1] for ends in endings):
        yield {SAME_STEP}, "each later episode takes as many steps as the first"
    if not extra and all(ends and len(lanes[0]) > 10 * ends[0] for ends in endings):
        yield {DISABLED}, "no lane ends a second time"


def _obeys_action(env: Env | ServedEnv, lane: list[LaneStep], row: int, number: int) -> bool | None:
    """Whether another action at this step changes the observation. None if replays differ."""
    contract = env.contract
    actions = random_actions(contract, contract.num_envs)
    *earlier, usual = islice(actions, number)

    def row_digest(action: Action) -> str:
        return digest(row_of(contract.action_space, action, row))

    other = next((one for one in islice(actions, 50) if row_digest(one) != row_digest(usual)), None)
    seen = []
    for last in () if other is None else (usual, other):
        env.reset(0, None)
        for action in earlier:
            env.step(action)
        seen.append(_digests(env, env.step(last)[0])[row])
    return seen[0] != seen[1] if seen[:1] == [lane[number].observation] else None


def _evidence_in_actions(env: Env | ServedEnv, lanes: list[list[LaneStep]]) -> Iterator[Evidence]:
    """A step that restarts a lane ignores the action, and an episode's first step does not."""
    ends = sorted((n, row) for row, lane in enumerate(lanes) for n in _endings(lane[:-1]))
    answers = [_obeys_action(env, lanes[row], row, n + 1) for n, row in ends[: 2 * _ENDINGS]]
    if any(answers):
        yield {SAME_STEP, DISABLED}, "the step after an ending obeys its action"
    elif answers.count(False) >= _ENDINGS and all(
        _obeys_action(env, lane, row, 1) for row, lane in enumerate(lanes)
    ):
        yield {NEXT_STEP}, "the steps after endings ignore their actions"


def _check_disabled(env: Env, steps: Iterable[int]) -> Finding:
    """Check that the env restarts no lane by itself, and can reset one lane alone."""
    count = env.contract.num_envs
    env.reset(0, None)
    before = _digests(env, env.step(next(random_actions(env.contract, count)))[0])
    after = _digests(env, env.reset(None, {"reset_mask": np.arange(count) == 0})[0])
    if before[1:] != after[1:]:
        detail = "it is said to be 'disabled', but a reset of lane 0 changed the other lanes"
        return Finding("fail", detail, f'obey options["reset_mask"], or {_FIX}')
    with contextlib.suppress(Exception):  # it may well refuse a step after an ending
        lanes = _play(env, steps)
        if any(b - a > 1 for lane in lanes for a, b in pairwise(_endings(lane))):
            for modes, seen in (*_evidence_at_endings(lanes), *_evidence_in_lengths(lanes)):
                if DISABLED not in modes:
                    return Finding("fail", f"it is said to be 'disabled', but {seen}", _FIX)
    return Finding("pass", "'disabled': a reset of one lane leaves the others alone")


def check_autoreset(env: Env | ServedEnv, steps: Iterable[int]) -> Finding:
    """Play a vector env for at most `steps`, and compare what it does with its declared mode."""
    declared = env.contract.autoreset_mode
    if isinstance(env, Env) and library_mode(env.source):
        return Finding("pass", f"{KEYWORDS[declared]!r}, as its library has it")
    if isinstance(env, ServedEnv) and (declared == DISABLED or SUBSET_STEP in env.capabilities):
        return Finding("skip", "the client resets this server's lanes")
    if isinstance(env, Env) and declared == DISABLED:
        return _check_disabled(env, steps)
    lanes, evidence = _play(env, steps), list[Evidence]()
    if has_ended := any(step.ended for lane in lanes for step in lane[:-1]):
        evidence += [*_evidence_at_endings(lanes), *_evidence_in_lengths(lanes)]
        evidence = evidence or list(_evidence_in_actions(env, lanes))  # which replays many steps
    possible = set(KEYWORDS).intersection(*(modes for modes, _ in evidence))
    names = " or ".join(repr(KEYWORDS[mode]) for mode in KEYWORDS if mode in possible)
    seems = f"; it behaves as {names}" if evidence and possible else ""
    if declared == UNDECLARED:
        return Finding("fail", f"the vector env declares no autoreset mode{seems}", _FIX)
    said = f"it is said to be {KEYWORDS[declared]!r}"
    if against := [seen for modes, seen in evidence if declared not in modes]:
        return Finding("fail", f"{said}, but {against[0]}{seems}", _FIX)
    if evidence:
        return Finding("pass", f"{said}, and {evidence[0][1]}")
    if not has_ended:
        return Finding("skip", f"{said}, but no episode ended; raise --max-episode-steps")
    return Finding("warn", f"{said}, which nothing showed", "compare that with the env's source")
