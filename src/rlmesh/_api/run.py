"""`run`, `run_async` and `session`."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from rlmesh._api.keywords import after_two
from rlmesh._api.session import Session
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._runner.runner import Runner
from rlmesh._runtime.driver import Driver
from rlmesh.results import RunResult


@after_two(SessionOptions)
def session(model: Any, env: Any, **options: Any) -> Session:
    """Pair a model with an env, to step by hand or run more than once. It connects on first use.

    `model` is a Model, a Model subclass or RANDOM_SAMPLE. `env` is an env, an EnvFactory, an
    EnvServer or an address. What the session builds, it closes; what it is given, it leaves open.
    """
    return Session(model, env, SessionOptions(**options))


@after_two(RunOptions)
def run(model: Any, env: Any, **options: Any) -> RunResult:
    """Evaluate `model` on `env`, which are as for `session`.

    By default nothing is retried. An exception carries the finished episodes as `partial_result`.
    """
    driver, playing = _prepare(model, env, RunOptions(**options))
    return driver.run(playing)


@after_two(RunOptions)
async def run_async(model: Any, env: Any, **options: Any) -> RunResult:
    """`run`, leaving the event loop free while the env or the model works."""
    driver, playing = _prepare(model, env, RunOptions(**options))
    return await driver.run_async(playing)


def _prepare(
    model: Any, env: Any, options: RunOptions
) -> tuple[Driver, Coroutine[Any, Any, RunResult]]:
    campaign = Runner(model, {None: (lambda: env, options)}, options)
    return campaign.driver, campaign.run(lambda: campaign.evaluations[0].result)
