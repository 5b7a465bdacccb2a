"""`run_suite`: one model on many tasks, with one pool of workers and one folder."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rlmesh._api.keywords import RunKeywords, TaskKeywords, shows_keywords
from rlmesh._data.contract import BENCHMARK_KEY
from rlmesh._envs.builder import SupportsMake, is_factory
from rlmesh._options import RunOptions, SessionOptions, overridden_keywords
from rlmesh._remote.address import Address
from rlmesh._rlmesh import TargetError, add_note, unknown_name
from rlmesh._runner.runner import TaskPlan, evaluate, suite_result
from rlmesh._runtime.driver import Driver
from rlmesh._targets.envs import EnvLike, HasAddress, connect_options, is_served, variant_of
from rlmesh._targets.isolated import IsolatedEnv, Python
from rlmesh._targets.lookup import find, named_env
from rlmesh._targets.models import ModelLike
from rlmesh.params import Variant, variants_of
from rlmesh.results import SuiteResult

if TYPE_CHECKING:
    from typing_extensions import Unpack

TASK_OPTIONS = tuple(TaskKeywords.__annotations__)


class Task:
    """An env of a suite, with `params` for its factory, and keywords of `run` for it alone."""

    def __init__(
        self,
        env: EnvLike,
        params: Mapping[str, object] | None = None,
        **options: Unpack[TaskKeywords],
    ) -> None:
        for name in options:
            if name not in TASK_OPTIONS:
                raise TypeError(unknown_name("keyword of a Task", name, TASK_OPTIONS))
        self.env, self.params, self.options = env, dict(params or {}), options
        self._benchmark: Mapping[str, Any] | None = None

    @classmethod
    def _of_variant(cls, env: EnvLike, variant: Variant) -> Task:
        task = cls(env, variant.params)
        task._benchmark = variant.metadata.get(BENCHMARK_KEY)
        return task

    def _options_within(self, suite: RunOptions) -> RunOptions:
        general = {"seeds": suite.seeds, "episodes": suite.episodes}
        options = dataclasses.replace(suite, **overridden_keywords(general, self.options))
        options.all_hooks += suite.all_hooks * ("hooks" in self.options)
        options.use_official_settings(self._benchmark)
        return options


Tasks = Mapping[str, Task | EnvLike] | SupportsMake | str | HasAddress | Sequence[str | HasAddress]
"""Names with their envs, or whatever has variants: a factory, a benchmark, a file or a server."""


def _variants_here(source: object, keywords: object = None) -> list[Variant]:
    """The variants of a factory, its class or its name, in the interpreter that can import it."""
    found = find(source, "env", python=sys.executable)[0] if isinstance(source, str) else source
    if not (is_factory(found) and hasattr(found, "enumerate_variants")):
        raise TypeError(
            f"{source!r} has no enumerate_variants(), so it is no suite; pass {{name: env}} "
            "instead, or use run"
        )
    return variants_of(found() if isinstance(found, type) else found)


async def _served_tasks(servers: Sequence[object], options: SessionOptions) -> dict[str, Task]:
    """A task for each variant of these servers, which must be alike."""
    from rlmesh._remote.client.env_client import EnvClient  # a local run never imports grpc

    addresses = [Address.parse(str(getattr(one, "address", one))) for one in servers]
    client = EnvClient(addresses[0], connect_options(options, servers[0]))
    try:
        variants = await client.variants()
    finally:
        await client.close()
    if addresses[0].variant is not None:
        variants = [one for one in variants if one.id == addresses[0].variant]
    if not variants:
        raise TargetError(
            f"{addresses[0]} offers no variants, so it is no suite; use run, or serve a factory "
            "that has enumerate_variants()"
        )
    tasks = {}
    for variant in variants:
        chosen = [variant_of(one, variant.id) for one in servers]
        tasks[variant.id] = Task._of_variant(chosen if len(chosen) > 1 else chosen[0], variant)
    return tasks


async def tasks_of(tasks: Tasks, options: SessionOptions, driver: Driver) -> dict[str, Task]:
    """Check the `tasks` of a suite, and give each as a Task."""
    servers = tasks if isinstance(tasks, list | tuple) else [tasks]
    if servers and all(map(is_served, servers)):
        return await _served_tasks(servers, options)
    found = find(tasks, "env", python=options.python)[0] if isinstance(tasks, str) else tasks
    if isinstance(found, IsolatedEnv):
        variants = await found.call_async(driver, _variants_here)
        found = {one.id: Task._of_variant(found, one) for one in variants}
    elif is_factory(found):
        factory: Any = found() if isinstance(found, type) else found
        found = {one.id: Task._of_variant(factory, one) for one in _variants_here(factory)}
    if not isinstance(found, Mapping):
        raise TypeError(
            f"tasks must map names to envs, or be an EnvFactory, a benchmark or a server, got "
            f"{tasks!r}"
        )
    if not found or not all(isinstance(name, str) and name for name in found):
        raise ValueError("a suite needs at least one task, and each needs a name that is a string")
    return {name: env if isinstance(env, Task) else Task(env) for name, env in found.items()}


def list_tasks(tasks: Tasks, python: Python = None) -> dict[str, Task]:
    """`tasks_of`, for a caller that may block."""
    return (driver := Driver()).run(tasks_of(tasks, SessionOptions(python=python), driver))


async def _evaluate(
    model: ModelLike, tasks: Tasks, options: RunOptions, driver: Driver
) -> SuiteResult:
    plans = []
    for name, task in (await tasks_of(tasks, options, driver)).items():
        try:
            own = task._options_within(options)
            plans.append(TaskPlan(name, partial(named_env, task.env, task.params, own.python), own))
        except (TypeError, ValueError) as error:
            add_note(error, f"in the task {name!r}")
            raise
    return await evaluate(model, plans, options, driver, suite_result)


@shows_keywords(RunOptions)
def run_suite(model: ModelLike, tasks: Tasks, **options: Unpack[RunKeywords]) -> SuiteResult:
    """Evaluate `model` on each task. The keywords are `run`'s, and counts are for each task.

    `tasks` maps names to envs or to `Task`s, or else its variants are the tasks: those of a
    benchmark, an EnvFactory, a file or a server.
    """
    driver = Driver((checked := RunOptions(**options)).cancel)
    return driver.run(_evaluate(model, tasks, checked, driver))


@shows_keywords(RunOptions)
async def run_suite_async(
    model: ModelLike, tasks: Tasks, **options: Unpack[RunKeywords]
) -> SuiteResult:
    """`run_suite`, leaving the event loop free while the envs or the model work."""
    driver = Driver((checked := RunOptions(**options)).cancel)
    return await driver.run_async(_evaluate(model, tasks, checked, driver))
