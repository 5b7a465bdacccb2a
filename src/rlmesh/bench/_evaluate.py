"""Plays a protocol's block through `run`, and decides whether that earns a record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rlmesh._api.keywords import RunKeywords
from rlmesh._api.model import Model
from rlmesh._api.run import run, run_async
from rlmesh._bench.config import as_data, refuse_unknown_fields
from rlmesh._bench.protocol import Protocol, get_protocol, protocol_names
from rlmesh._bench.record import row_of, statistics_of
from rlmesh._bench.referee import FINDINGS_KEY, Referee, RefereeFactory, RefereeSettings
from rlmesh._bench.timestep import unpack_timestep
from rlmesh._data.arguments import whole_number
from rlmesh._data.values import Action, Observation
from rlmesh._envs.env import SupportsStep, is_env
from rlmesh._models.core import NO_ADAPTER, RANDOM_SAMPLE, is_local_model
from rlmesh._options import DEFAULT_MAX_STEPS, RunOptions
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._secrets import redact
from rlmesh._targets.models import ModelLike
from rlmesh._watch.hooks import RunContext, RunHooks, as_hooks
from rlmesh.results import EpisodeResult, RunResult, intervals
from rlmesh.results.episode import distinct
from rlmesh.results.text import VERDICTS, percent_range, printable

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FIXED_BY_PROTOCOL = ("seeds", "base_seed", "trial_index_base", "until_width", "close_env")

Policy = ModelLike | Callable[[Any], object]
"""A model, or a callable that takes what the env gives."""


class EvaluateKeywords(RunKeywords, total=False):
    """The optional keywords of `evaluate`: these, and those of `run`."""

    config: object
    overrides: Mapping[str, object] | None
    env: SupportsStep | None
    prepare_env: Callable[[Any], object] | None
    verbose: bool


class _Callable:
    """Wraps a callable policy as an object with `predict`, and unpacks timesteps for it."""

    def __init__(self, policy: Callable[..., object]) -> None:
        self._rlmesh_wraps = policy
        owner = getattr(policy, "__self__", policy)  # of a bound method, as `Model` takes it
        for name in ("reset", "stateless"):
            if hasattr(owner, name):
                setattr(self, name, getattr(owner, name))

    def predict(self, observation: Observation) -> Action:
        return self._rlmesh_wraps(unpack_timestep(observation))


class _ProgressLog(RunHooks):
    """Hooks that print a line for each episode, and keep what the Referee found in the env."""

    def __init__(self, episodes: int, verbose: bool) -> None:
        self.findings: dict[str, Any] = {}
        self._episodes, self._verbose, self._successes, self._scored = episodes, verbose, 0, 0

    def on_run_start(self, context: RunContext) -> None:
        self.findings = context.contract.metadata[FINDINGS_KEY]
        for violation in self.findings["violations"]:
            self.write(f"off protocol: {violation}")

    def write(self, line: str) -> None:
        if self._verbose:
            print(printable(line), flush=True)

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> None:
        for episode in saved:
            self._successes += bool(episode.success)
            self._scored += episode.success is not None

    def on_episode_end(self, result: EpisodeResult) -> None:
        self._on_resume([result])
        verdict = VERDICTS[result.success]
        self.write(
            f"episode {result.index + 1}/{self._episodes}, seed {result.seed}: "
            f"{result.error or verdict}, {result.steps} steps, reward {result.reward:.6g}; so far "
            + (_rate(self._successes, self._scored) if self._scored else "no rate")
        )


def _rate(successes: int, count: int) -> str:
    interval = percent_range(intervals.wilson(successes, count))
    return f"{successes / count:.1%} ({successes}/{count}, 95% interval {interval})"


def _run_violations(protocol: Protocol, options: Mapping[str, object]) -> list[str]:
    """List the keywords of `run` that depart from the protocol."""
    official = {"max_episode_steps": None, "max_episode_seconds": None}
    rules = {"success": protocol.success, "stop_on_success": protocol.stop_on_success}
    return [
        f"{name}: official {as_data(wanted)!r}, actual {as_data(options[name])!r}"
        for name, wanted in (official | rules).items()
        if options.get(name) is not None and options[name] != wanted
    ]


class _Evaluation:
    """One call of `evaluate`: the model, env and options to run, and the summary of the result."""

    def __init__(
        self,
        policy: Policy,
        protocol: Protocol | str,
        task_name: str,
        method: str,
        keywords: EvaluateKeywords,
    ) -> None:
        run_options: dict[str, Any] = dict(keywords)
        config, overrides, env, prepare_env, episodes = (
            run_options.pop(name, None)
            for name in ("config", "overrides", "env", "prepare_env", "episodes")
        )
        checkpoint, verbose = run_options.pop("checkpoint", "n/a"), run_options.pop("verbose", True)
        self._protocol = protocol = get_protocol(protocol)
        self._labels = {"task": task_name, "method": method, "checkpoint": redact(str(checkpoint))}
        count = protocol.episodes if episodes is None else whole_number("episodes", episodes, 1)
        protocol.check_task(task_name)
        if fixed := [name for name in _FIXED_BY_PROTOCOL if name in run_options]:
            raise TypeError(f"{fixed[0]}= cannot be given, as the protocol settles that")
        self._violations = _run_violations(protocol, run_options)
        if protocol.name in protocol_names() and get_protocol(protocol.name) != protocol:
            self._violations.append(f"protocol: it is not the installed one named {protocol.name}")
        if run_options.get("success") is protocol.success:
            del run_options["success"]
        self._log = _ProgressLog(count, verbose)
        if run_options.get("stop_on_success") is None:
            run_options["stop_on_success"] = protocol.stop_on_success
        self.options: dict[str, Any] = {
            "progress": False if verbose else None,
            **run_options,
            "seeds": range(protocol.seed_base, protocol.seed_base + count),
            "hooks": [self._log, *as_hooks(run_options.get("hooks"))],
            "checkpoint": None if checkpoint == "n/a" else checkpoint,
            "fingerprint": True,
        }
        checked = RunOptions(**self.options)
        self.model: ModelLike
        if is_local_model(policy) or isinstance(policy, RemoteModelCore) or policy is RANDOM_SAMPLE:
            self.model = policy
        elif callable(policy):
            self.model = Model(_Callable(policy), spec=NO_ADAPTER)
        else:
            raise TypeError(f"policy must be a Model or a callable, got {policy!r}")
        may_end_early = checked.stop_on_success or checked.max_episode_seconds
        settings = RefereeSettings(
            protocol=protocol,
            task=task_name,
            method=method,
            prepare_env=prepare_env,
            raw_policy=self.model is not policy,
            in_worker=checked.uses_workers,
            judge_from=1 if may_end_early else checked.max_episode_steps or DEFAULT_MAX_STEPS,
        )
        self.env = _env_for(settings, env, config, dict(overrides or {}))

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
        """Print and return the summary, with a leaderboard record if the run has earned one."""
        protocol, log, labels = self._protocol, self._log, self._labels
        rows = [row_of(episode, protocol) for episode in result.episodes]
        violations = redact([*log.findings["violations"], *self._violations])
        substrate, interval = log.findings["substrate"], result.success_interval()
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
            "env_config": redact(log.findings["config"]),
            "protocol_violations": violations,
            "advisories": list(map(str, result.advisories)),
        }
        for label, text in result.summary():
            log.write(f"{label:13}{text}")
        if reason := self._why_no_record(result, violations):
            log.write(f"No leaderboard record: {reason}.")
            return summary | {"no_record_reason": reason}
        log.write(f"A leaderboard record of {protocol.name}, version {protocol.version}.")
        record = {
            "eval_protocol_version": protocol.version,
            "backend": (substrate or {}).get(protocol.backend_field) or "none",
            "checkpoint": labels["checkpoint"],
            "seed_base": protocol.seed_base,
            "software": result.fingerprint,
        }
        flags = [bool(episode.success) for episode in distinct(result.scored)]
        counts = (sum(flags), len(flags)) if len(flags) < len(rows) else None
        return summary | {"record": shared | record | statistics_of(rows, counts)}


def _env_for(
    settings: RefereeSettings, env: object, config: object, overrides: dict[str, object]
) -> Referee | RefereeFactory:
    """Put the caller's env under a Referee, or return a factory that builds one so."""
    protocol = settings.protocol
    if env is None:
        if protocol.make_env is None:
            raise ValueError(f"the protocol {protocol.name} has no make_env, so pass env=")
        refuse_unknown_fields(overrides, as_data(protocol.official_config.get(settings.task)))
        return RefereeFactory(settings, config, overrides)
    if config is not None or overrides or settings.in_worker:
        raise ValueError("config, overrides and workers are for building an env, so leave env= out")
    if not is_env(env):
        raise TypeError(f"env must have reset() and step(), got {env!r}")
    return Referee(env, settings, given=True)


def evaluate(
    policy: Policy,
    *,
    protocol: Protocol | str,
    task_name: str,
    method: str,
    **keywords: Unpack[EvaluateKeywords],
) -> dict[str, Any]:
    """Play `protocol` on one task, and return a summary.

    `policy` is a Model, or a callable whose `reset()` is called before each episode. The summary
    has a `record` only if the run was full, clean and official, and else a `no_record_reason`.

    The record is labelled with `method` and `checkpoint`. Any number of `episodes` but the official
    one makes a smoke run. The protocol builds the env from `config` and `overrides`, unless `env`
    is given, and `prepare_env` is called with each env before its first episode. `verbose=False`
    prints nothing. Other keywords, such as `workers` and `out`, go to `run`.
    """
    evaluation = _Evaluation(policy, protocol, task_name, method, keywords)
    return evaluation.summary(run(evaluation.model, evaluation.env, **evaluation.options))


async def evaluate_async(
    policy: Policy,
    *,
    protocol: Protocol | str,
    task_name: str,
    method: str,
    **keywords: Unpack[EvaluateKeywords],
) -> dict[str, Any]:
    """`evaluate`, leaving the event loop free while the env or the policy works."""
    evaluation = _Evaluation(policy, protocol, task_name, method, keywords)
    result = await run_async(evaluation.model, evaluation.env, **evaluation.options)
    return evaluation.summary(result)
