"""Plays a protocol's block through `run`, and decides whether that earns a record."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

from rlmesh._api.model import Model
from rlmesh._api.run import run, run_async
from rlmesh._data.arguments import whole_number
from rlmesh._envs.env import is_env
from rlmesh._models.core import NO_ADAPTER, RANDOM_SAMPLE, is_local_model
from rlmesh._options import DEFAULT_MAX_STEPS, RunOptions
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._secrets import redact
from rlmesh._watch.hooks import RunContext, RunHooks, as_hooks
from rlmesh.bench._config import as_data, refuse_unknown_fields
from rlmesh.bench._protocol import Protocol
from rlmesh.bench._record import figures_of, row_of
from rlmesh.bench._referee import FINDINGS_KEY, Brief, Referee, RefereeFactory
from rlmesh.bench._registry import get_protocol, protocol_names
from rlmesh.bench._timestep import unpacked
from rlmesh.results import EpisodeResult, RunResult, intervals
from rlmesh.results.episode import distinct
from rlmesh.results.text import VERDICTS, percent_range, printable

_FIXED = ("seeds", "base_seed", "trial_index_base", "until_width", "close_env")

P = ParamSpec("P")
R = TypeVar("R")


def like(original: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """For a function that passes all its arguments on to `original`."""

    def decorate(function: Any) -> Any:
        returns = inspect.signature(function).return_annotation
        function.__signature__ = inspect.signature(original).replace(return_annotation=returns)
        return function

    return decorate


class _Callable:
    """A callable policy as an object with `predict`, which is given timesteps as they were."""

    def __init__(self, policy: Callable[[Any], Any]) -> None:
        self._rlmesh_wraps = policy
        owner = getattr(policy, "__self__", policy)  # of a bound method, as `Model` takes it
        for name in ("reset", "stateless"):
            if hasattr(owner, name):
                setattr(self, name, getattr(owner, name))

    def predict(self, observation: Any) -> Any:
        return self._rlmesh_wraps(unpacked(observation))


class _Scribe(RunHooks):
    def __init__(self, episodes: int, verbose: bool) -> None:
        self.findings: dict[str, Any] = {}
        self._episodes, self._verbose, self._won, self._scored = episodes, verbose, 0, 0

    def on_run_start(self, context: RunContext) -> None:
        self.findings = context.contract.metadata[FINDINGS_KEY]
        for violation in self.findings["violations"]:
            self.say(f"off protocol: {violation}")

    def say(self, line: str) -> None:
        if self._verbose:
            print(printable(line), flush=True)

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> None:
        for episode in saved:
            self._won += bool(episode.success)
            self._scored += episode.success is not None

    def on_episode_end(self, result: EpisodeResult) -> None:
        self._on_resume([result])
        verdict = VERDICTS[result.success]
        self.say(
            f"episode {result.index + 1}/{self._episodes}, seed {result.seed}: "
            f"{result.error or verdict}, {result.steps} steps, reward {result.reward:.6g}; so far "
            + (_rate(self._won, self._scored) if self._scored else "no rate")
        )


def _rate(won: int, count: int) -> str:
    interval = percent_range(intervals.wilson(won, count))
    return f"{won / count:.1%} ({won}/{count}, 95% interval {interval})"


def _run_violations(protocol: Protocol, options: Mapping[str, Any]) -> list[str]:
    official = {"max_episode_steps": None, "max_episode_seconds": None}
    rules = {"success": protocol.success, "stop_on_success": protocol.stop_on_success}
    return [
        f"{name}: official {as_data(wanted)!r}, actual {as_data(options[name])!r}"
        for name, wanted in (official | rules).items()
        if options.get(name) is not None and options[name] != wanted
    ]


class _Trial:
    """One call of `evaluate`."""

    def __init__(
        self,
        policy: Any,
        *,
        protocol: Protocol | str,
        task_name: str,
        method: str,
        checkpoint: str = "n/a",
        episodes: int | None = None,
        config: Any = None,
        overrides: Mapping[str, Any] | None = None,
        env: Any = None,
        prepare_env: Callable[[Any], object] | None = None,
        verbose: bool = True,
        **run_options: Any,
    ) -> None:
        self._protocol = protocol = get_protocol(protocol)
        self._labels = {"task": task_name, "method": method, "checkpoint": redact(str(checkpoint))}
        count = protocol.episodes if episodes is None else whole_number("episodes", episodes, 1)
        protocol.check_task(task_name)
        if fixed := [name for name in _FIXED if name in run_options]:
            raise TypeError(f"{fixed[0]}= cannot be given, as the protocol settles that")
        self._violations = _run_violations(protocol, run_options)
        if protocol.name in protocol_names() and get_protocol(protocol.name) != protocol:
            self._violations.append(f"protocol: it is not the installed one named {protocol.name}")
        if run_options.get("success") is protocol.success:
            del run_options["success"]
        self._scribe = _Scribe(count, verbose)
        if run_options.get("stop_on_success") is None:
            run_options["stop_on_success"] = protocol.stop_on_success
        self.options: dict[str, Any] = {
            "progress": False if verbose else None,
            **run_options,
            "seeds": range(protocol.seed_base, protocol.seed_base + count),
            "hooks": [self._scribe, *as_hooks(run_options.get("hooks"))],
            "checkpoint": None if checkpoint == "n/a" else checkpoint,
            "fingerprint": True,
        }
        checked = RunOptions(**self.options)
        raw = not (
            is_local_model(policy) or isinstance(policy, RemoteModelCore) or policy is RANDOM_SAMPLE
        )
        if raw and not callable(policy):
            raise TypeError(f"policy must be a Model or a callable, got {policy!r}")
        self.model = Model(_Callable(policy), spec=NO_ADAPTER) if raw else policy
        unforeseen = checked.stop_on_success or checked.max_episode_seconds
        brief = Brief(
            protocol=protocol,
            task=task_name,
            method=method,
            prepare_env=prepare_env,
            raw=raw,
            distant=checked.uses_workers,
            judge_from=1 if unforeseen else checked.max_episode_steps or DEFAULT_MAX_STEPS,
        )
        self.env = _env_for(brief, env, config, dict(overrides or {}))

    def _why_no_record(self, result: RunResult, violations: list[str]) -> str | None:
        count, official = result.num_episodes, self._protocol.episodes
        reasons = {
            f"a smoke run of {count} episodes, where the protocol has {official}": count
            != official,
            f"off protocol ({'; '.join(violations)})": violations,
            f"{result.num_errors} episodes ended in an error": result.num_errors,
            "episodes were cut short": any(episode.cut_short for episode in result.episodes),
            "some episodes have no verdict": result.scored and result.success_rate is None,
            "it was resumed by force, so its episodes may be of two policies or envs "
            f"({'; '.join(result.overruled)})": result.overruled,
        }
        return "; ".join(reason for reason, applies in reasons.items() if applies) or None

    def summary(self, result: RunResult) -> dict[str, Any]:
        protocol, scribe, labels = self._protocol, self._scribe, self._labels
        rows = [row_of(episode, protocol) for episode in result.episodes]
        violations = redact([*scribe.findings["violations"], *self._violations])
        substrate, interval = scribe.findings["substrate"], result.success_interval()
        shared = {
            "protocol": protocol.name,
            "task": labels["task"],
            "method": labels["method"],
            "substrate": substrate or result.fingerprint,
        }
        summary = shared | {
            "episodes": result.num_episodes,
            "success_rate": result.success_rate,
            "success_interval": interval and list(interval),
            "num_errors": result.num_errors,
            "episode_rewards": [row["reward"] for row in rows],
            "episode_records": rows,
            "env_config": redact(scribe.findings["config"]),
            "protocol_violations": violations,
            "advisories": list(map(str, result.advisories)),
        }
        for label, text in result.summary():
            scribe.say(f"{label:13}{text}")
        if reason := self._why_no_record(result, violations):
            scribe.say(f"No leaderboard record: {reason}.")
            return summary | {"no_record_reason": reason}
        scribe.say(f"A leaderboard record of {protocol.name}, version {protocol.version}.")
        record = {
            "eval_protocol_version": protocol.version,
            "backend": (substrate or {}).get(protocol.backend_field) or "none",
            "checkpoint": labels["checkpoint"],
            "seed_base": protocol.seed_base,
            "software": result.fingerprint,
        }
        flags = [bool(episode.success) for episode in distinct(result.scored)]
        counts = (sum(flags), len(flags)) if len(flags) < len(rows) else None
        return summary | {"record": shared | record | figures_of(rows, counts)}


def _env_for(brief: Brief, env: Any, config: Any, overrides: dict[str, Any]) -> Any:
    protocol = brief.protocol
    if env is None:
        if protocol.make_env is None:
            raise ValueError(f"the protocol {protocol.name} has no make_env, so pass env=")
        refuse_unknown_fields(overrides, as_data(protocol.official_config.get(brief.task)))
        return RefereeFactory(brief, config, overrides)
    if config is not None or overrides or brief.distant:
        raise ValueError("config, overrides and workers are for building an env, so leave env= out")
    if not is_env(env):
        raise TypeError(f"env must have reset() and step(), got {env!r}")
    return Referee(env, brief, given=True)


@like(_Trial)
def evaluate(policy: Any, **keywords: Any) -> dict[str, Any]:
    """Play `protocol` on one task. Other keywords, such as `workers` and `out`, go to `run`.

    `policy` is a Model, or a callable whose `reset()` is called before each episode. The summary
    has a `record` only if the run was full, clean and official, and else a `no_record_reason`.
    """
    trial = _Trial(policy, **keywords)
    return trial.summary(run(trial.model, trial.env, **trial.options))


@like(_Trial)
async def evaluate_async(policy: Any, **keywords: Any) -> dict[str, Any]:
    trial = _Trial(policy, **keywords)
    return trial.summary(await run_async(trial.model, trial.env, **trial.options))
