"""`evaluate`, which plays a protocol with any policy, and gives the summary and the record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from rlmesh._api.keywords import RunKeywords
from rlmesh._api.model import Model
from rlmesh._api.run import run, run_async
from rlmesh._api.suite import Task, run_suite, run_suite_async
from rlmesh._bench.protocol import Protocol
from rlmesh._bench.record import Summary
from rlmesh._bench.referee import Referee, RefereeFactory, RefereeSettings
from rlmesh._bench.registry import get_protocol, impersonation
from rlmesh._bench.summary import summarize, verdict
from rlmesh._bench.timestep import unpack_timestep
from rlmesh._data.arguments import whole_number
from rlmesh._data.values import Action, Observation
from rlmesh._envs.env import SupportsStep, is_env
from rlmesh._models.core import NO_ADAPTER, RANDOM_SAMPLE, is_local_model
from rlmesh._options import DEFAULT_MAX_STEPS, RunOptions
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._targets.isolated import environment_for
from rlmesh._targets.lookup import named_env
from rlmesh._targets.models import ModelLike
from rlmesh._watch.hooks import RunContext, RunHooks, as_hooks
from rlmesh.results import EpisodeResult, RunResult, SuiteResult, intervals
from rlmesh.results.text import VERDICTS, percent_range, printable

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
U = TypeVar("U")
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
    """Hooks that print a task's violations, and a line for each of its episodes."""

    needed_roles = ()

    def __init__(self, episodes: int, prefix: str) -> None:
        self._episodes, self._prefix, self._successes, self._scored = episodes, prefix, 0, 0

    def on_run_start(self, context: RunContext) -> None:
        for violation in context.contract.violations:
            _write(f"{self._prefix}off protocol: {violation}")

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> None:
        for episode in saved:
            self._successes += bool(episode.success)
            self._scored += episode.success is not None

    def on_episode_end(self, result: EpisodeResult) -> None:
        self._on_resume([result])
        _write(
            f"{self._prefix}episode {result.index + 1}/{self._episodes}, seed {result.seed}: "
            f"{result.error or VERDICTS[result.success]}, {result.steps} steps, reward "
            f"{result.reward:.6g}; so far "
            + (_rate(self._successes, self._scored) if self._scored else "no rate")
        )


def _write(line: str) -> None:
    print(printable(line), flush=True)


def _rate(successes: int, count: int) -> str:
    interval = percent_range(intervals.wilson(successes, count))
    return f"{successes / count:.1%} ({successes}/{count}, 95% interval {interval})"


class _Evaluation:
    """One call of `evaluate`: the model, the tasks and the options to run them with."""

    def __init__(
        self,
        policy: Policy,
        protocol: Protocol | str,
        task_name: str | None,
        method: str,
        keywords: EvaluateKeywords,
    ) -> None:
        options: dict[str, Any] = dict(keywords)
        config, overrides, env, prepare_env = (
            options.pop(name, None) for name in ("config", "overrides", "env", "prepare_env")
        )
        self._verbose, protocol = options.pop("verbose", True), get_protocol(protocol)
        if fixed := [name for name in _FIXED_BY_PROTOCOL if name in options]:
            raise TypeError(f"{fixed[0]}= cannot be given, as the protocol settles that")
        if (episodes := options.get("episodes")) is not None:
            whole_number("episodes", episodes, 1)
        self._count = episodes or protocol.episodes
        if options.get("success") is protocol.success:
            del options["success"]
        if (checkpoint := options.pop("checkpoint", "n/a")) != "n/a":
            options["checkpoint"] = checkpoint
        self._options: dict[str, Any] = {"progress": False if self._verbose else None, **options}
        checked = RunOptions(**self._options)
        self._model = _as_model(policy)
        isolated = env is None and environment_for(protocol.requirements, checked.python)
        settings = RefereeSettings(
            protocol=protocol,
            violations=impersonation(protocol),
            method=method,
            prepare_env=prepare_env,
            raw_policy=self._model is not policy,
            in_worker=checked.uses_workers or bool(isolated),
            judge_from=_earliest_end(protocol, checked),
        )
        self._is_suite = task_name is None
        if env is None:
            factory = RefereeFactory(settings, config, task_name)
            self._envs = {
                one.id: named_env(factory, {**(overrides or {}), **one.params}, checked.python)
                for one in factory.enumerate_variants()
            }
            return
        if config is not None or overrides or settings.in_worker or task_name is None:
            raise ValueError(
                "config, overrides, workers and a whole suite are for building an env, so leave "
                "env= out"
            )
        if not is_env(env):
            raise TypeError(f"env must have reset() and step(), got {env!r}")
        task = protocol.find_task(task_name)
        self._envs = {task: Referee(env, task, settings, given=True)}

    def _log(self, task: str) -> list[RunHooks]:
        return [_ProgressLog(self._count, f"{task}: " * self._is_suite)] * self._verbose

    def play(self, run_one: Callable[..., T], run_all: Callable[..., U]) -> T | U:
        """Call `run` or `run_suite`, or one of their async twins."""
        if self._is_suite:
            tasks = {name: Task(env, hooks=self._log(name)) for name, env in self._envs.items()}
            return run_all(self._model, tasks, **self._options)
        ((task, env),) = self._envs.items()
        hooks = [*self._log(task), *as_hooks(self._options.get("hooks"))]
        return run_one(self._model, env, **self._options | {"hooks": hooks})

    def summary(self, result: RunResult | SuiteResult) -> Summary:
        """Print and return the summary, with a leaderboard record if the run has earned one."""
        summary = summarize(result)
        for line in [*str(result).splitlines(), verdict(summary)] * self._verbose:
            _write(line)
        return summary


def _as_model(policy: Policy) -> ModelLike:
    if is_local_model(policy) or isinstance(policy, RemoteModelCore) or policy is RANDOM_SAMPLE:
        return policy
    if callable(policy):
        return Model(_Callable(policy), spec=NO_ADAPTER)
    raise TypeError(f"policy must be a Model or a callable, got {policy!r}")


def _earliest_end(protocol: Protocol, options: RunOptions) -> int:
    """The first step at which the run may end an episode that the env has not ended."""
    stops = protocol.stop_on_success or options.stop_on_success or options.max_episode_seconds
    if stops or protocol.max_episode_steps:
        return 1
    return options.max_episode_steps or DEFAULT_MAX_STEPS


def evaluate(
    policy: Policy,
    *,
    protocol: Protocol | str,
    task_name: str | None = None,
    method: str,
    **keywords: Unpack[EvaluateKeywords],
) -> Summary:
    """Play `protocol` on one task, or without a `task_name` on all, and return a summary.

    `policy` is a Model, or a callable whose `reset()` is called before each episode. The summary
    has a `record` only if the run was full, clean and official, and else a `no_record_reason`.

    The record is labelled with `method` and `checkpoint`. Any number of `episodes` but the official
    one makes a smoke run. The protocol builds the env from `config` and `overrides`, unless `env`
    is given, and `prepare_env` is called with each env before its first episode. `verbose=False`
    prints nothing. Other keywords, such as `workers` and `out`, go to `run`.
    """
    evaluation = _Evaluation(policy, protocol, task_name, method, keywords)
    return evaluation.summary(evaluation.play(run, run_suite))


async def evaluate_async(
    policy: Policy,
    *,
    protocol: Protocol | str,
    task_name: str | None = None,
    method: str,
    **keywords: Unpack[EvaluateKeywords],
) -> Summary:
    """`evaluate`, leaving the event loop free while the env or the policy works."""
    evaluation = _Evaluation(policy, protocol, task_name, method, keywords)
    return evaluation.summary(await evaluation.play(run_async, run_suite_async))
