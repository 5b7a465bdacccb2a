"""Applies a protocol to a benchmark's env, in whichever process that env is.

Saved runs hold the names Referee and RefereeFactory, so those must not change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rlmesh import spaces
from rlmesh._bench.config import (
    as_data,
    fields_from,
    refuse_unknown_fields,
    violations,
    wrapper_chain,
)
from rlmesh._bench.protocol import Protocol
from rlmesh._bench.timestep import StepType, pack_timestep
from rlmesh._data.contract import BENCHMARK_KEY, EXTRAS_KEY, REPEATABLE_KEY, SUCCESS_RULE_KEY
from rlmesh._data.values import Action, Observation
from rlmesh._envs.env import Env
from rlmesh._envs.foreign import (
    can_be_seeded,
    ending_of,
    five_tuple,
    render_mode_of,
    seeded_reset,
    start_of,
)
from rlmesh._envs.success import as_verdict
from rlmesh._episode.frames import NO_FRAMES, Frames
from rlmesh._episode.ports import ResetOptions, Start, Transition
from rlmesh._rlmesh import TargetError
from rlmesh._secrets import redact
from rlmesh.adapters import ENV_METADATA_KEY
from rlmesh.params import Variant

_HARMLESS_WRAPPERS = (
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RefereeSettings:
    """What a Referee needs to know of the evaluation. It is sent to each worker."""

    protocol: Protocol
    violations: tuple[str, ...] = ()
    """Those that are known before any env is built."""
    method: str | None = None
    prepare_env: Callable[[Any], object] | None = None
    raw_policy: bool = False
    """The policy is a callable, which takes what the env gives, even if that is a timestep."""
    in_worker: bool = False
    """The env is in a worker, so a timestep must cross as plain data."""
    judge_from: int = 1
    """The run may end an episode at this step or any later, without the env's knowing."""


def flag_rule(success: object) -> str:
    """Which success flag counts under a protocol's rule. A function's verdict is the last flag."""
    return "any" if success == "any" else "final"


def _facts(settings: RefereeSettings, task: str) -> dict[str, Any]:
    """What a run must know of the protocol, which its own process may not have installed."""
    protocol = settings.protocol
    return {
        "protocol": protocol.name,
        "version": protocol.version,
        "convention": protocol.convention,
        "num_tasks": len(protocol.tasks),
        "task": task,
        "method": settings.method,
        "official": protocol.official_settings(task) | {"success": as_data(protocol.success)},
        "columns": list(protocol.columns),
        "backend_field": protocol.backend_field,
    }


class Referee:
    """Wraps an env to check its config, and to add the protocol's verdict and columns to infos.

    What it finds reaches the run in its metadata, under BENCHMARK_KEY.
    """

    def __init__(
        self, env: Any, task: str, settings: RefereeSettings, *, given: bool = False
    ) -> None:
        """A `given` env is the caller's, and may not be as the protocol would have built it."""
        self._source, self._settings, self._steps, self._unread = env, settings, 0, NO_FRAMES
        if settings.prepare_env is not None:
            settings.prepare_env(env)
        self._env = inner = Env(env)
        protocol, contract = settings.protocol, inner.contract
        if contract.num_envs > 1:
            raise ValueError("a protocol is played on single envs; for many at once, pass workers=")
        self.config = fields_from(env, "config")
        substrate = fields_from(env, "substrate_fingerprint")
        found = [*settings.violations, *self._violations(task, given=given)]
        findings = redact({"config": self.config, "violations": found, "substrate": substrate})
        tags = protocol.tags.to_metadata() if protocol.tags else {}
        self.metadata = tags | contract.metadata
        if protocol.repeatable and not given:
            self.metadata[REPEATABLE_KEY] = True
        self.metadata[BENCHMARK_KEY] = _facts(settings, task) | findings
        self.metadata[SUCCESS_RULE_KEY] = flag_rule(protocol.success)
        self.render_mode, self.render, self.close = render_mode_of(env), inner.render, inner.close
        self.may_render = inner.renders
        # A saved run's identity takes these in, so that no record is made of another's episodes.
        labels = {"protocol_version": protocol.version, "method": settings.method}
        prepared = {"prepare_env": settings.prepare_env} if settings.prepare_env else {}
        self.spec = SimpleNamespace(
            id=f"{protocol.name}/{task}", kwargs=labels | prepared | findings
        )
        self.observation_space, self.action_space = (
            contract.observation_space,
            contract.action_space,
        )
        if settings.raw_policy:
            self.observation_space = self.action_space = spaces.Opaque("as the env has it")
            self.metadata.pop(ENV_METADATA_KEY, None)  # they are tags of the spaces it had
            self._reset = seeded_reset(env)
        elif contract.skips_frames:
            self.skip_rendering = self._note_unread

    def _note_unread(self, leaves: Frames) -> None:
        self._unread = leaves

    def _violations(self, task: str, *, given: bool) -> list[str]:
        """Describe each way in which the env, or what it runs on, is not the official one."""
        env, protocol = self._source, self._settings.protocol
        official = protocol.official_config.get(task) or fields_from(env, "official_config")
        found = violations(protocol, as_data(official), self.config)
        found += protocol.requirements.unmet() if protocol.requirements else []
        own = getattr(wrapper_chain(env, "task_name")[-1], "task_name", None)
        if isinstance(own, str) and own != task:
            found.append(f"task: official {task!r}, actual {own!r}")
        for layer in wrapper_chain(env, "config")[:-1] if given and self.config else ():
            if type(layer).__name__ not in _HARMLESS_WRAPPERS:
                found.append(f"wrappers: official none, actual {type(layer).__name__}")
        if not can_be_seeded(env):
            found.append("the env cannot be seeded, so its episodes are not the official block")
        return found

    def _for_policy(self, timestep: object, place: StepType) -> Observation:
        return pack_timestep(timestep, place) if self._settings.in_worker else timestep

    def reset(self, *, seed: int | None = None, options: ResetOptions = None) -> Start:
        self._steps = 0
        if self.config is not None:
            now = fields_from(self._source, "config")
            if changes := violations(self._settings.protocol, self.config, now):
                raise RuntimeError(f"the env's config has changed during the run: {changes[0]}")
        if not self._settings.raw_policy:
            return self._env.reset(seed, options)
        if hasattr(result := self._reset(seed, options), "last"):
            return self._for_policy(result, StepType.FIRST), {}
        return start_of(result, self._env.contract.observation_space)

    def _step(self, action: Action) -> Transition:
        if not self._settings.raw_policy:
            return self._env.step_without(action, self._unread)
        if hasattr(result := self._source.step(action), "last"):
            return (
                self._for_policy(result, StepType.LAST if result.last() else StepType.MID),
                *ending_of(result),
                {},
            )
        return five_tuple(result)

    def step(self, action: Action) -> Transition:
        observation, reward, terminated, truncated, info = self._step(action)
        self._steps += 1
        if (ended := terminated or truncated) or self._steps >= self._settings.judge_from:
            protocol, env = self._settings.protocol, self._source
            extras = {name: as_data(column(env)) for name, column in protocol.columns.items()}
            if ended and callable(why := getattr(env, "episode_termination", None)):
                extras["termination"] = as_data(why())
            info = {**info, EXTRAS_KEY: extras} if extras else info
            if callable(protocol.success):
                info = {**info, "is_success": as_verdict(protocol.success(env))}
        return observation, reward, terminated, truncated, info


class RefereeFactory:
    """Builds a protocol's envs, each under a Referee. Its variants are the protocol's tasks."""

    def __init__(
        self, settings: RefereeSettings, config: object = None, task: str | None = None
    ) -> None:
        """With a `task`, it offers no other."""
        self.protocol = protocol = settings.protocol
        self.tasks = tuple(protocol.tasks) if task is None else (protocol.find_task(task),)
        self._settings, self._config = settings, config
        if protocol.make_env is None:
            raise ValueError(f"the protocol {protocol.name} has no make_env, so pass env=")

    def benchmark(self, task: str) -> dict[str, Any]:
        """As much of an env's BENCHMARK_KEY as a run needs before that env is built."""
        return {"official": self.protocol.official_settings(task)}

    def enumerate_variants(self) -> list[Variant]:
        if not self.tasks:
            name = self.protocol.name
            raise TargetError(f"{name} does not list its tasks, so name one, as {name}/TASK")
        return [
            Variant(task, {"task": task}, **{BENCHMARK_KEY: self.benchmark(task)})
            for task in self.tasks
        ]

    def checked_keywords(self, keywords: Mapping[str, object]) -> dict[str, object]:
        """The keywords for `make`, with the task filled in if there is only one."""
        overrides, name = dict(keywords), self.protocol.name
        if "task" not in overrides and len(self.enumerate_variants()) > 1:
            raise TargetError(
                f"{name} has {len(self.tasks)} tasks; play them all with `rlmesh suite` or "
                f"run_suite, or name one, as {name}/0"
            )
        task = self.protocol.find_task(str(overrides.pop("task", None) or self.tasks[0]))
        refuse_unknown_fields(overrides, as_data(self.protocol.official_config.get(task)))
        return {"task": task, **overrides}

    def make(self, task: str, **overrides: object) -> Referee:
        """Build a task's env. `overrides` are fields of its config."""
        assert self.protocol.make_env is not None
        env = self.protocol.make_env(task, self._config, **overrides)
        try:
            referee = Referee(env, task, self._settings)
            refuse_unknown_fields(overrides, referee.config)
        except BaseException:
            getattr(env, "close", bool)()
            raise
        return referee
