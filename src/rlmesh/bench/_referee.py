"""Stands beside a benchmark's env, in whichever process that is, and applies the protocol there."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rlmesh import spaces
from rlmesh._contract import EXTRAS_KEY, SUCCESS_RULE_KEY
from rlmesh._env import Env, Transition
from rlmesh._foreign_envs import (
    can_be_seeded,
    ending_of,
    fields_of,
    five_tuple,
    seeded_reset,
    start_of,
)
from rlmesh.adapters import ENV_METADATA_KEY
from rlmesh.bench._config import as_data, layers_over, refuse_unknown_fields, shown_by, violations
from rlmesh.bench._protocol import Protocol

FINDINGS_KEY = "x.bench.v1"
_HARMLESS_WRAPPERS = (
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
)
_PACKED = "x.timestep.v1"


@dataclass(frozen=True, slots=True, kw_only=True)
class Brief:
    protocol: Protocol
    task: str
    raw: bool
    """The policy is a callable, which takes what the env gives: a timestep, it may be."""
    distant: bool
    """The env is in a worker, so a timestep must cross as plain data."""
    judge_from: int
    """The run may end an episode at this step or any later, without the env's knowing."""


class Timestep(SimpleNamespace):
    """One that has come from a worker, with the same fields."""

    def first(self) -> bool:
        return self.__dict__[_PACKED] == "first"  # type: ignore[no-any-return]

    def mid(self) -> bool:
        return not (self.first() or self.last())

    def last(self) -> bool:
        return self.__dict__[_PACKED] == "last"  # type: ignore[no-any-return]


def _packed(timestep: Any, place: str) -> tuple[Any, ...]:
    """Its names and its place are keys, which a digest ignores, so it has the timestep's own."""
    fields = fields_of(timestep)
    values = (int(x) if isinstance(x, enum.IntEnum) else x for x in fields.values())
    return {_PACKED: {place: None}, **dict.fromkeys(fields)}, *values


def unpacked(observation: Any) -> Any:
    names = observation[0] if type(observation) is tuple and observation else None
    if not (type(names) is dict and _PACKED in names):
        return observation
    return Timestep(**dict(zip(names, (*names[_PACKED], *observation[1:]), strict=True)))


class Referee:
    def __init__(self, env: Any, brief: Brief, *, given: bool = False) -> None:
        """`given`: the env is the caller's, and may not be as the protocol would have built it."""
        self._source, self._brief, self._steps = env, brief, 0
        self._env = inner = Env(env)
        protocol, contract = brief.protocol, inner.contract
        if contract.num_envs > 1:
            raise ValueError("a protocol is played on single envs; for many at once, pass workers=")
        self.config = shown_by(env, "config")
        official = protocol.official_config.get(brief.task) or shown_by(env, "official_config")
        found = violations(protocol, as_data(official), self.config)
        if (
            isinstance(task := getattr(layers_over(env, "task_name")[-1], "task_name", None), str)
            and task != brief.task
        ):
            found.append(f"task: official {brief.task!r}, actual {task!r}")
        for layer in layers_over(env, "config")[:-1] if given and self.config else ():
            if type(layer).__name__ not in _HARMLESS_WRAPPERS:
                found.append(f"wrappers: official none, actual {type(layer).__name__}")
        if not can_be_seeded(env):
            found.append("the env cannot be seeded, so its episodes are not the official block")
        substrate = shown_by(env, "substrate_fingerprint")
        findings = {"config": self.config, "violations": found, "substrate": substrate}
        self.metadata = contract.metadata | {
            FINDINGS_KEY: findings,
            SUCCESS_RULE_KEY: "final" if callable(protocol.success) else protocol.success,
        }
        self.render_mode, self.render, self.close = contract.render_mode, inner.render, inner.close
        self.may_render = inner.renders
        self.spec = SimpleNamespace(
            id=f"{protocol.name}/{brief.task}",
            kwargs={"protocol_version": protocol.version, **findings},
        )
        self.observation_space, self.action_space = (
            contract.observation_space,
            contract.action_space,
        )
        if brief.raw:
            self.observation_space = self.action_space = spaces.Opaque("as the env has it")
            self.metadata.pop(ENV_METADATA_KEY, None)  # they are tags of the spaces it had
            self._reset = seeded_reset(env)

    def _handed_on(self, timestep: Any, place: str) -> Any:
        return _packed(timestep, place) if self._brief.distant else timestep

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        if self.config is not None:
            now = shown_by(self._source, "config")
            if changes := violations(self._brief.protocol, self.config, now):
                raise RuntimeError(f"the env's config has changed during the run: {changes[0]}")
        if not self._brief.raw:
            return self._env.reset(seed, options)
        if hasattr(result := self._reset(seed, options), "last"):
            return self._handed_on(result, "first"), {}
        return start_of(result, self._env.contract.observation_space)

    def _step(self, action: Any) -> Transition:
        if not self._brief.raw:
            return self._env.step(action)
        if hasattr(result := self._source.step(action), "last"):
            return (
                self._handed_on(result, "last" if result.last() else "mid"),
                *ending_of(result),
                {},
            )
        return five_tuple(result)

    def step(self, action: Any) -> Transition:
        observation, reward, terminated, truncated, info = self._step(action)
        self._steps += 1
        if (ended := terminated or truncated) or self._steps >= self._brief.judge_from:
            protocol, env = self._brief.protocol, self._source
            extras = {name: as_data(column(env)) for name, column in protocol.columns.items()}
            if ended and callable(why := getattr(env, "episode_termination", None)):
                extras["termination"] = as_data(why())
            info = {**info, EXTRAS_KEY: extras} if extras else info
            if callable(protocol.success):
                info = {**info, "is_success": bool(protocol.success(env))}
        return observation, reward, terminated, truncated, info


class RefereeFactory:
    def __init__(self, brief: Brief, config: Any, overrides: Mapping[str, Any]) -> None:
        self._brief, self._config, self._overrides = brief, config, overrides

    def make(self) -> Referee:
        brief = self._brief
        assert brief.protocol.make_env is not None
        env = brief.protocol.make_env(brief.task, self._config, **self._overrides)
        try:
            referee = Referee(env, brief)
            refuse_unknown_fields(self._overrides, referee.config)
        except BaseException:
            getattr(env, "close", bool)()
            raise
        return referee
