"""Plays a few short episodes at random, and reports on what they showed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rlmesh._check.autoreset import judge_autoreset
from rlmesh._check.findings import Finding, Report, require
from rlmesh._check.frames import Film
from rlmesh._check.seeds import Trace, all_alike, repeats, varies
from rlmesh._check.served_env import ServedEnv, random_actions
from rlmesh._check.values import CHECKS, Values
from rlmesh._core.tally import Series, Tally
from rlmesh._data.contract import TRIAL_INDEX
from rlmesh._data.values import digest, is_image, path_name, snapshot, space_leaves, value_leaves
from rlmesh._envs.env import Env
from rlmesh._envs.success import bad_flag_error
from rlmesh._envs.vector import info_of, row_of, split_ending

_EPISODES = 3
_MOST_SEEDS = 8  # an env with few starts may give the same one three times by chance
_FEWEST_STEPS = 8  # however slow the env, or nothing would have had the time to move
Renew = Callable[[], Env | ServedEnv]
"""Gives up the env for a newly made one, where one can be made."""


@dataclass(frozen=True, slots=True)
class Caps:
    steps: int
    seconds: float

    def count(self) -> Iterator[int]:
        deadline = time.monotonic() + self.seconds
        for step in range(1, self.steps + 1):
            if step > _FEWEST_STEPS and time.monotonic() > deadline:
                return
            yield step


class Episodes:
    """With many lanes, an episode is theirs together, and ends when the first of them does."""

    def __init__(self, env: Env | ServedEnv, renew: Renew, caps: Caps) -> None:
        self.first_observation: Any = None
        self._renew = renew
        self._env, self._caps, self._contract = env, caps, env.contract
        self._lanes, self._space = env.contract.num_envs, env.contract.observation_space
        self._unit = "trial" if env.contract.wants_trial_index else "seed"
        self._first, self._again = dict[int, Trace](), dict[int, Trace]()
        self._played = self._ended = 0
        self._values = Values(self._space)
        self._cameras = {
            path: Film(surely_a_camera=leaf.dtype == np.uint8)
            for path, leaf in space_leaves(self._space)
            if is_image(leaf)
        }
        self._renders = (env.contract.render_mode or "").endswith("_array")
        self._rendered, self._render_error = Film(surely_a_camera=True), list[Exception]()
        # A run's own bookkeeping, so that a flag counts here exactly if it would count there.
        self._tally = Tally(Series(), Series(), Series(), 2**62, math.inf, False)

    def check(self, report: Report) -> None:
        report.run("episodes", self._play_all, "reset and step must take any seed and valid action")
        traces = [*self._first.values(), *self._again.values()]
        if not any(traces):
            report.skip("no episode could be played", *CHECKS, "repeats", "varies", "success")
            return
        for name in CHECKS:
            report.run(name, partial(self._values.finding, name))
        alike = report.run("repeats", partial(repeats, self._first, self._again, self._unit))
        report.run("varies", partial(varies, self._first, self._unit, repeatable=alike))
        report.run("success", self._success)
        if self._lanes > 1:
            longer = Caps(4 * self._caps.steps, 4 * self._caps.seconds)  # for several episodes
            advice = "a vector env that restarts its lanes must go on stepping after an ending"
            report.run("autoreset", partial(judge_autoreset, self._env, longer.count()), advice)
        moved = any(
            step.get(part) != mark for t in traces for step in t[1:] for part, mark in t[0].items()
        )
        for path, film in self._cameras.items():
            report.run(path_name("camera", path), partial(film.finding, scene_moved=moved))
        report.run("render", partial(self._render_finding, moved), "return a frame from render()")

    def _play_all(self) -> str:
        errors = self._play_each(range(_EPISODES), self._first)
        # On a new instance, as another run would have, and in another order, to show leftovers.
        self._env = self._renew()
        errors += self._play_each(reversed(range(_EPISODES)), self._again)
        if errors:
            raise errors[0]
        brief = Caps(min(self._caps.steps, _FEWEST_STEPS), self._caps.seconds)
        while self._unit == "seed" and len(self._first) < _MOST_SEEDS and all_alike(self._first):
            self._play(len(self._first), self._first, brief)
        steps = self._tally.steps // self._lanes
        return f"played {self._played} at random, {steps} steps in all; {self._ended} ended"

    def _play_each(self, numbers: Iterable[int], traces: dict[int, Trace]) -> list[Exception]:
        errors = []
        for number in numbers:
            try:
                self._play(number, traces, self._caps)
            except (ConnectionError, TimeoutError):
                raise  # or each episode would wait as long again
            except Exception as error:
                errors.append(error)
        return errors

    def _play(self, number: int, traces: dict[int, Trace], caps: Caps) -> None:
        self._played += 1
        # The seed stays put between trials, or an env that ignored its trial would not show it.
        by_trial = self._unit == "trial"
        seed, options = (0, {TRIAL_INDEX: number}) if by_trial else (number * self._lanes, None)
        actions = random_actions(self._contract, self._lanes)
        trace = traces[number] = [self._look(self._env.reset(seed, options)[0])]
        for step in caps.count():
            observation, reward, terminated, truncated, info = self._env.step(next(actions))
            self._score(reward, info)
            flags = np.array([terminated, truncated], bool)
            outcome = {"the reward": digest(reward), "the ending": digest(flags)}
            trace.append(self._look(observation) | outcome)
            if step.bit_count() == 1 and not self._render():  # a frame can take a tenth of a second
                return
            if flags.any():
                self._ended += 1
                return

    def _look(self, observation: Any) -> dict[str, str]:
        rows = [observation]
        if self._lanes > 1:
            rows = [row_of(self._space, observation, lane) for lane in range(self._lanes)]
        if self.first_observation is None:
            self.first_observation = snapshot(rows[0])
        for row in rows:
            self._values.see(row)
        for path, leaf in value_leaves(rows[0]):
            if path in self._cameras:
                self._cameras[path].see(self._played, leaf)
        return {path_name("observation", p): digest(leaf) for p, leaf in value_leaves(observation)}

    def _score(self, reward: Any, info: Any) -> None:
        for lane in range(self._lanes):
            self._values.see_reward(reward if self._lanes == 1 else reward[lane])
            own = info
            if self._lanes > 1:
                own = split_ending(None, info_of(info, lane, self._lanes))[1]
            self._tally.stepped(0.0, own)

    def _render(self) -> bool:
        """Returns whether the episode can go on, which some servers deny after any error."""
        if not self._renders or self._render_error:
            return True
        try:
            frame = self._env.render()
            require(np.ndim(frame) >= 2, f"render() gave {repr(frame)[:40]}, not a frame")
            self._rendered.see(self._played, frame)
        except Exception as error:
            self._render_error.append(error)
        return not self._render_error

    def _render_finding(self, moved: bool) -> Finding:
        if not self._renders:
            return Finding("skip", f"the render_mode is {self._contract.render_mode!r}")
        if self._render_error:
            raise self._render_error[0]
        return self._rendered.finding(scene_moved=moved)

    def _success(self) -> Finding | str:
        if self._tally.bad_flag is not None:
            raise bad_flag_error(*self._tally.bad_flag)
        if self._tally.success_any is not None:
            return f"a flag is given, and was {'' if self._tally.success_any else 'never '}true"
        if not self._tally.steps:
            return Finding("skip", "no step was played")
        detail = "no info held a success flag" + ("" if self._ended else ", but no episode ended")
        return Finding("warn", detail, 'for a success rate, put a bool in info["is_success"]')
