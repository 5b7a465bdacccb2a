"""Checks an env by playing a few short episodes with random actions."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from rlmesh._check.env_autoreset import check_autoreset
from rlmesh._check.env_values import VALUE_CHECKS, FrameChecks, ValueChecks, random_actions
from rlmesh._check.findings import Finding, Report, require
from rlmesh._check.probe_client import ServedEnv
from rlmesh._core.tally import Series, Tally
from rlmesh._data.contract import TRIAL_INDEX
from rlmesh._data.values import (
    Info,
    Observation,
    digest,
    is_image,
    path_name,
    snapshot,
    space_leaves,
    value_leaves,
)
from rlmesh._envs.env import Env
from rlmesh._envs.success import bad_flag_error
from rlmesh._envs.vector import info_of, row_of, split_ending
from rlmesh._episode.frames import NO_FRAMES

_EPISODES = 3
_MAX_SEEDS = 8  # an env with few starts may give the same one three times by chance
_MIN_STEPS = 8  # however slow the env, or nothing would have had the time to move
Unit = Literal["seed", "trial"]
"""What an env chooses its episode by."""
RemakeEnv = Callable[[], Env | ServedEnv]
"""Closes the env and returns a newly made one, or the same one if no other can be made."""
Trace = list[dict[str, str]]
"""For the reset and each step, a digest of each leaf, of the reward and of the flags."""


@dataclass(frozen=True, slots=True)
class EpisodeLimits:
    """How long a check may play one episode for."""

    steps: int
    seconds: float

    def count(self) -> Iterator[int]:
        """Yield step numbers from 1, until either limit is reached."""
        deadline = time.monotonic() + self.seconds
        for step in range(1, self.steps + 1):
            if step > _MIN_STEPS and time.monotonic() > deadline:
                return
            yield step


class EpisodeChecks:
    """Plays each of a few seeds twice, and reports on the values, frames, seeding and success.

    With many lanes, an episode is theirs together, and ends when the first of them does.
    """

    def __init__(self, env: Env | ServedEnv, remake: RemakeEnv, limits: EpisodeLimits) -> None:
        self.first_observation: Observation = None
        self._remake = remake
        self._env, self._limits, self._contract = env, limits, env.contract
        self._lanes, self._space = env.contract.num_envs, env.contract.observation_space
        self._unit: Unit = "trial" if env.contract.wants_trial_index else "seed"
        self._first, self._again = dict[int, Trace](), dict[int, Trace]()
        self._played = self._ended = 0
        self._values = ValueChecks(self._space)
        self._cameras = {
            path: FrameChecks(surely_a_camera=leaf.dtype == np.uint8)
            for path, leaf in space_leaves(self._space)
            if is_image(leaf)
        }
        self._renders = (env.contract.render_mode or "").endswith("_array")
        self._rendered, self._render_error = FrameChecks(surely_a_camera=True), list[Exception]()
        # A run's own bookkeeping, so that a flag counts here exactly if it would count there.
        self._tally = Tally(Series(), Series(), Series(), 2**62, math.inf, False)

    def check(self, report: Report) -> None:
        report.run("episodes", self._play_all, "reset and step must take any seed and valid action")
        traces = [*self._first.values(), *self._again.values()]
        if not any(traces):
            report.skip("no episode could be played", *VALUE_CHECKS, "repeats", "varies", "success")
            return
        for name in VALUE_CHECKS:
            report.run(name, partial(self._values.finding, name))
        alike = report.run("repeats", partial(_check_repeats, self._first, self._again, self._unit))
        report.run("varies", partial(_check_varies, self._first, self._unit, repeatable=alike))
        report.run("success", self._success_finding)
        if isinstance(self._env, Env) and self._contract.skips_frames and alike:
            advice = "in skip_rendering, leave out the drawing and nothing else"
            report.run("skipping", partial(self._check_skipping, self._env), advice)
        if self._lanes > 1:
            longer = EpisodeLimits(
                4 * self._limits.steps, 4 * self._limits.seconds
            )  # for several episodes
            advice = "a vector env that restarts its lanes must go on stepping after an ending"
            report.run("autoreset", partial(check_autoreset, self._env, longer.count()), advice)
        moved = any(
            step.get(part) != seen for t in traces for step in t[1:] for part, seen in t[0].items()
        )
        for path, frames in self._cameras.items():
            report.run(path_name("camera", path), partial(frames.finding, scene_moved=moved))
        report.run("render", partial(self._render_finding, moved), "return a frame from render()")

    def _play_all(self) -> str:
        errors = self._play_each(range(_EPISODES), self._first)
        # On a new instance, as another run would have, and in another order, to show leftovers.
        self._env = self._remake()
        errors += self._play_each(reversed(range(_EPISODES)), self._again)
        if errors:
            raise errors[0]
        short = EpisodeLimits(min(self._limits.steps, _MIN_STEPS), self._limits.seconds)
        while self._unit == "seed" and len(self._first) < _MAX_SEEDS and _all_alike(self._first):
            self._play(len(self._first), self._first, short)
        steps = self._tally.steps // self._lanes
        return f"played {self._played} at random, {steps} steps in all; {self._ended} ended"

    def _play_each(self, numbers: Iterable[int], traces: dict[int, Trace]) -> list[Exception]:
        """Play these episodes, and return their errors, so that one does not stop the others."""
        errors = []
        for number in numbers:
            try:
                self._play(number, traces, self._limits)
            except (ConnectionError, TimeoutError):
                raise  # or each episode would wait as long again
            except Exception as error:
                errors.append(error)
        return errors

    def _play(self, number: int, traces: dict[int, Trace], limits: EpisodeLimits) -> None:
        """Play the episode of that seed or trial, and keep its trace in `traces`."""
        self._played += 1
        actions = random_actions(self._contract, self._lanes)
        trace = traces[number] = [self._observe(self._reset(number))]
        for step in limits.count():
            observation, reward, terminated, truncated, info = self._env.step(next(actions))
            self._score(reward, info)
            flags = np.array([terminated, truncated], bool)
            trace.append(self._observe(observation) | _outcome_digests(reward, flags))
            if step.bit_count() == 1 and not self._render():  # a frame can take a tenth of a second
                return
            if flags.any():
                self._ended += 1
                return

    def _reset(self, number: int) -> Observation:
        # The seed stays put between trials, or an env that ignored its trial would not show it.
        by_trial = self._unit == "trial"
        seed, options = (0, {TRIAL_INDEX: number}) if by_trial else (number * self._lanes, None)
        return self._env.reset(seed, options)[0]

    def _check_skipping(self, env: Env) -> str:
        """Play the first episode again, with the frames of two steps in three skipped."""
        self._reset(0)
        actions, whole = random_actions(self._contract, 1), self._first[0]
        for step, expected in enumerate(whole[1:], 1):
            unread = self._contract.frames if step % 3 else NO_FRAMES
            observation, reward, *flags, _ = env.step_without(next(actions), unread)
            found = _leaf_digests(observation) | _outcome_digests(reward, np.array(flags, bool))
            for part in found.keys() - {path_name("observation", path) for path in unread}:
                message = f"with frames skipped, {part} differed at step {step}"
                require(found[part] == expected.get(part), message)
        return "skipping frames changes nothing else"

    def _observe(self, observation: Observation) -> dict[str, str]:
        """Pass an observation to the value and camera checks, and return its leaves' digests."""
        rows = [observation]
        if self._lanes > 1:
            rows = [row_of(self._space, observation, lane) for lane in range(self._lanes)]
        if self.first_observation is None:
            self.first_observation = snapshot(rows[0])
        for row in rows:
            self._values.add(row)
        for path, leaf in value_leaves(rows[0]):
            if path in self._cameras:
                self._cameras[path].add(self._played, leaf)
        return _leaf_digests(observation)

    def _score(self, reward: Any, info: Info) -> None:
        """Check each lane's reward, and look for a success flag in its info."""
        for lane in range(self._lanes):
            self._values.add_reward(reward if self._lanes == 1 else reward[lane])
            own = info
            if self._lanes > 1:
                own = split_ending(None, info_of(info, lane, self._lanes))[1]
            self._tally.stepped(0.0, own)

    def _render(self) -> bool:
        """Check one frame. Returns False after an error, as some servers then end the episode."""
        if not self._renders or self._render_error:
            return True
        try:
            frame = self._env.render()
            require(np.ndim(frame) >= 2, f"render() gave {repr(frame)[:40]}, not a frame")
            self._rendered.add(self._played, frame)
        except Exception as error:
            self._render_error.append(error)
        return not self._render_error

    def _render_finding(self, moved: bool) -> Finding:
        if not self._renders:
            return Finding("skip", f"the render_mode is {self._contract.render_mode!r}")
        if self._render_error:
            raise self._render_error[0]
        return self._rendered.finding(scene_moved=moved)

    def _success_finding(self) -> Finding | str:
        if self._tally.bad_flag is not None:
            raise bad_flag_error(*self._tally.bad_flag)
        if self._tally.success_any is not None:
            return f"a flag is given, and was {'' if self._tally.success_any else 'never '}true"
        if not self._tally.steps:
            return Finding("skip", "no step was played")
        detail = "no info held a success flag" + ("" if self._ended else ", but no episode ended")
        return Finding("warn", detail, 'for a success rate, put a bool in info["is_success"]')


def _leaf_digests(observation: Observation) -> dict[str, str]:
    return {path_name("observation", p): digest(leaf) for p, leaf in value_leaves(observation)}


def _outcome_digests(reward: object, flags: object) -> dict[str, str]:
    return {"the reward": digest(reward), "the ending": digest(flags)}


def _first_difference(one: Trace, other: Trace) -> tuple[int, str] | None:
    """Find the first step and part that differ. A limit on time may have cut either one short."""
    for step, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        for part in mine | theirs:
            if mine.get(part) != theirs.get(part):
                return step, part
    return None


def _all_alike(traces: Mapping[int, Trace]) -> bool:
    longest = max(traces.values(), key=len, default=[])
    return not any(_first_difference(longest, trace) for trace in traces.values())


def _check_repeats(first: Mapping[int, Trace], again: Mapping[int, Trace], unit: Unit) -> Finding:
    """Check that the same seed or trial gave the same episode both times."""
    pairs = {n: _first_difference(first[n], again[n]) for n in first if n in again}
    if not pairs:
        return Finding("skip", "no episode could be played twice")
    if not (parted := [(*where, n) for n, where in pairs.items() if where]):
        return Finding("pass", f"each of {len(pairs)} {unit}s gave the same episode twice")
    step, part, number = min(parted)
    if step:
        detail = f"{unit} {number} began alike twice, but {part} differed at step {step}"
        advice = "seed all that step() draws from, and clear all state in reset()"
    else:
        detail = f"the env ignores its {unit}: {unit} {number} began with another {part} each time"
        advice = (
            "leave nothing to chance but by reset()'s seed, or declare trial_index and go by that"
            if unit == "seed"
            else "pick the start by rlmesh.trial_index(options), and seed the rest"
        )
    return Finding("fail", detail, advice)


def _check_varies(traces: Mapping[int, Trace], unit: Unit, *, repeatable: bool) -> Finding:
    """Check that different seeds or trials gave different episodes."""
    if len(traces) < 2:
        return Finding("skip", "fewer than two episodes could be played")
    if _all_alike(traces):
        detail = f"the env ignores its {unit}, or has no chance in it: {len(traces)} {unit}s gave "
        advice = f"make the start depend on the {unit}, or many episodes tell no more than one"
        return Finding("warn", f"{detail}the same episode", advice)
    if not repeatable:
        return Finding("skip", f"episodes differ even with the same {unit}")
    return Finding("pass", f"different {unit}s give different episodes")
