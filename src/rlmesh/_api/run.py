"""`run`, `run_async` and `session`."""

from __future__ import annotations

from collections.abc import Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from rlmesh._api.keywords import RunKeywords, SessionKeywords, shows_keywords
from rlmesh._api.session import Session
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._runner.runner import TaskPlan, evaluate, run_result
from rlmesh._runtime.driver import Driver
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.lookup import looked_up
from rlmesh._targets.models import ModelLike
from rlmesh.results import RunResult

if TYPE_CHECKING:
    from typing_extensions import Unpack


@shows_keywords(SessionOptions)
def session(model: ModelLike, env: EnvLike, **options: Unpack[SessionKeywords]) -> Session:
    """Pair a model with an env, to step by hand or run more than once. It connects on first use.

    `model` is a Model, a Model subclass, a RemoteModel or RANDOM_SAMPLE. `env` is an env, an
    EnvFactory, a benchmark's task, a Gymnasium id, a Python file, an EnvServer or an address. What
    the session builds, it closes; what it is given, it leaves open.
    """
    return Session(model, env, SessionOptions(**options))


@shows_keywords(RunOptions)
def run(model: ModelLike, env: EnvLike, **options: Unpack[RunKeywords]) -> RunResult:
    """Evaluate `model` on `env`, which are as for `session`.

    By default nothing is retried. An exception carries the finished episodes as `partial_result`.
    """
    driver, playing = _prepare(model, env, RunOptions(**options))
    return driver.run(playing)


@shows_keywords(RunOptions)
async def run_async(model: ModelLike, env: EnvLike, **options: Unpack[RunKeywords]) -> RunResult:
    """`run`, leaving the event loop free while the env or the model works."""
    driver, playing = _prepare(model, env, RunOptions(**options))
    return await driver.run_async(playing)


def _prepare(
    model: ModelLike, env: EnvLike, options: RunOptions
) -> tuple[Driver, Coroutine[Any, Any, RunResult]]:
    driver = Driver(options.cancel)
    plan = TaskPlan(None, partial(looked_up, env, options.python), options)
    return driver, evaluate(model, [plan], options, driver, run_result)
