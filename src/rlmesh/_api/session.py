"""Session. Each call is one coroutine, which its sync form blocks on and its twin awaits."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from rlmesh._api.keywords import PlayKeywords, shows_keywords
from rlmesh._data.arguments import as_seed, whole_number
from rlmesh._data.contract import BENCHMARK_KEY, EnvContract
from rlmesh._data.values import Action, Observation
from rlmesh._episode.lane import EpisodeRules, Step
from rlmesh._episode.ports import Start
from rlmesh._options import PlayOptions, SessionOptions
from rlmesh._runner.bound_task import BoundTask, TaskBinder
from rlmesh._runner.lane_pool import LanePool
from rlmesh._runner.resources import RunResources
from rlmesh._runner.runner import Runner, run_result
from rlmesh._runtime.cleanup import CleanupStack
from rlmesh._runtime.driver import CancelToken, Driver
from rlmesh._targets.envs import EnvLike, env_target
from rlmesh._targets.isolated import SoleWorker
from rlmesh._targets.lookup import looked_up
from rlmesh._targets.models import ModelLike, model_target
from rlmesh._watch.hooks import FrameSources, RunContext
from rlmesh.adapters import ObservationRoles, Reader, ReadItem
from rlmesh.results import RunResult

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


def _closed_error() -> RuntimeError:
    return RuntimeError("the session is closed")


class Session:
    """One model paired with one env. Made by `rlmesh.session`; it connects on first use.

    Each `_async` twin has the same arguments, results and errors as its sync form, and leaves the
    event loop free. The two may be mixed. A session makes one call at a time.
    """

    _closed = True  # until __init__ has succeeded, there is nothing to close

    def __init__(self, model: ModelLike, env: EnvLike, options: SessionOptions) -> None:
        self._token = options.cancel or CancelToken()
        self._driver = Driver(self._token)
        target = model_target(model, 1, self._driver)
        worker = SoleWorker(options, self._driver)
        self._env = env_target(looked_up(env, options.python), options, self._driver, worker)
        self._bound: BoundTask | None = None
        self._resources = resources = RunResources.create(self._driver, options.live_view)
        resources.cleanup.push(target.close, self._env.close, worker.close)
        self._binder = TaskBinder(target, options, resources, resources.cleanup)
        self._closed = False

    def reset(self, seed: int | None = None, trial_index: int | None = None) -> Start:
        """End the open episode and start another. Returns its observation and info."""
        return self._driver.run(self._manual_call(_reset, self._resources, seed, trial_index))

    async def reset_async(self, seed: int | None = None, trial_index: int | None = None) -> Start:
        return await self._driver.run_async(
            self._manual_call(_reset, self._resources, seed, trial_index)
        )

    def predict(self, observation: Observation) -> Action:
        """The next action, ready for the env. Call it once for each step."""
        return self._driver.run(self._manual_call(_predict, observation))

    async def predict_async(self, observation: Observation) -> Action:
        return await self._driver.run_async(self._manual_call(_predict, observation))

    def step(self, action: Action) -> Step:
        """As Gymnasium's. After a cancelled call, `reset` must come first."""
        return self._driver.run(self._manual_call(_step, action))

    async def step_async(self, action: Action) -> Step:
        return await self._driver.run_async(self._manual_call(_step, action))

    @property
    def done(self) -> bool:
        """Whether this episode has terminated or been truncated."""
        return self._bound is not None and self._bound.lanes[0].done

    @shows_keywords(PlayOptions)
    def run(self, **options: Unpack[PlayKeywords]) -> RunResult:
        """Play whole episodes, and stay open."""
        return self._driver.run(self._evaluate(PlayOptions(**options)))

    @shows_keywords(PlayOptions)
    async def run_async(self, **options: Unpack[PlayKeywords]) -> RunResult:
        return await self._driver.run_async(self._evaluate(PlayOptions(**options)))

    @property
    def contract(self) -> EnvContract:
        return self._connected().contract

    async def contract_async(self) -> EnvContract:
        return (await self._connected_async()).contract

    @property
    def num_envs(self) -> int:
        return self.contract.num_envs

    async def num_envs_async(self) -> int:
        return (await self.contract_async()).num_envs

    @property
    def selected_workflow_edition(self) -> str:
        """The edition agreed with the env's server."""
        self._connected()
        if self._env.edition is None:
            raise RuntimeError("a local env has no negotiated workflow edition")
        return self._env.edition

    async def selected_workflow_edition_async(self) -> str:
        await self._connected_async()
        return self.selected_workflow_edition

    def reader(self, *items: ReadItem) -> Reader:
        """A function from an observation to `{role: value}`, for roles or input leaves."""
        return self._connected().reader(*items)

    async def reader_async(self, *items: ReadItem) -> Reader:
        return (await self._connected_async()).reader(*items)

    def read(self, observation: Observation, item: ReadItem) -> Any:
        """One role as the env has it, or one input leaf converted as it declares."""
        return self._connected().read(observation, item)

    async def read_async(self, observation: Observation, item: ReadItem) -> Any:
        return (await self._connected_async()).read(observation, item)

    def observation_roles(self) -> ObservationRoles:
        """The roles that the env's tags give its observation."""
        return self._connected().observation_roles()

    async def observation_roles_async(self) -> ObservationRoles:
        return (await self._connected_async()).observation_roles()

    def frame_sources(self) -> FrameSources:
        """Where pictures of the env can come from."""
        return self._connected().frame_sources()

    async def frame_sources_async(self) -> FrameSources:
        return (await self._connected_async()).frame_sources()

    def run_context(self) -> RunContext:
        """What hooks are given."""
        self._connected()
        return self

    async def run_context_async(self) -> RunContext:
        await self._connected_async()
        return self

    def cancel_handle(self) -> CancelToken:
        """The token that stops this session, from any thread."""
        return self._token

    def close(self) -> None:
        """End the open episode and release what the session made. A call in progress is ended."""
        if self._driver.busy:
            Driver().run(self._interrupt(blocking=True))
        self._driver.run(self._close())

    async def close_async(self) -> None:
        while self._driver.busy:
            await Driver().run_async(self._interrupt(blocking=False))
        await self._driver.run_async(self._close())

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._leaving(error):
            self.close()

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._leaving(error):
            await self.close_async()

    def __del__(self) -> None:
        # At exit, the threads that cleanup would wait for no longer run.
        if not self._closed and not sys.is_finalizing():
            with self._leaving(GeneratorExit()):
                self.close()

    def _leaving(self, error: BaseException | None) -> contextlib.AbstractContextManager[None]:
        """An error in closing must not hide the one that is already on its way out."""
        if not isinstance(error, Exception | None):
            self._driver.start_cleanup_deadline()
        return contextlib.nullcontext() if error is None else contextlib.suppress(Exception)

    def _connected(self) -> BoundTask:
        # Not through the driver once connected: hooks ask while it is busy.
        return self._bound or self._driver.run(self._connect())

    async def _connected_async(self) -> BoundTask:
        return self._bound or await self._driver.run_async(self._connect())

    async def _connect(self) -> BoundTask:
        if self._closed:
            raise _closed_error()
        if self._bound is None:
            self._driver.raise_if_stopped()
            self._bound = await self._binder.connect(self._env)
        return self._bound

    async def _manual_call(
        self, call: Callable[..., Coroutine[Any, Any, T]], *arguments: object
    ) -> T:
        """Make one call of a loop that the user drives. If interrupted, it ends the episode."""
        bound = self._bound or await self._connect()
        try:
            result = await call(bound, *arguments)
            if self._driver.stopped:
                self._driver.raise_stop()
        except BaseException as error:
            await bound.lanes[0].fail(error)
            raise
        return result

    async def _evaluate(self, options: PlayOptions) -> RunResult:
        if self._closed:
            raise _closed_error()
        self._resources.forget_quit()
        # The env and the model outlive the run, so it gets a cleanup stack of its own.
        resources = dataclasses.replace(self._resources, cleanup=CleanupStack())
        pool = LanePool(lambda task: self._connect())
        return await Runner({None: options}, resources, self).run(lambda tasks: pool, run_result)

    async def _interrupt(self, *, blocking: bool) -> None:
        """End the call that another task or thread has in progress, and wait for that."""
        idle = self._driver.when_idle(blocking=blocking)
        self._driver.stop(_closed_error)
        await idle

    async def _close(self) -> None:
        if self._closed:
            return
        bound, self._bound, self._closed = self._bound, None, True
        resources, lanes = self._resources, bound.lanes if bound else ()
        resources.cleanup.push(resources.close_viewer, *(lane.end for lane in lanes))
        if error := await self._driver.clean_up(resources.cleanup.pop_all()):
            raise error


async def _reset(
    bound: BoundTask, resources: RunResources, seed: int | None, trial: int | None
) -> Start:
    if trial is not None:
        trial = whole_number("trial_index", trial, 0)
        if not bound.contract.wants_trial_index:
            warnings.warn(
                'trial_index is left out, as the env does not declare "trial_index" among its '
                "reset_options",
                stacklevel=5,
            )
    resources.forget_quit()  # the loop is the caller's, so the key ends only an episode
    rules = EpisodeRules()
    if benchmark := bound.contract.metadata.get(BENCHMARK_KEY):  # whose env has no cap of its own
        (official := PlayOptions()).use_official_settings(benchmark)
        rules = official.rules(chunked=False)
    observation, info = await bound.lanes[0].reset(as_seed(seed), trial, rules)
    return bound.to_env_framework(observation), info


async def _predict(bound: BoundTask, observation: Observation) -> Action:
    return bound.to_env_framework(
        await bound.lanes[0].predict(bound.from_env_framework(observation))
    )


async def _step(bound: BoundTask, action: Action) -> Step:
    observation, reward, terminated, truncated, info = await bound.lanes[0].step(
        bound.from_env_framework(action)
    )
    if terminated or truncated:
        bound.lanes[0].release_model()
    return bound.to_env_framework(observation), reward, terminated, truncated, info
