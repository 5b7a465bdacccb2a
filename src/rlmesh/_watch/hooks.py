"""Hooks, by which users and rlmesh itself watch a run as it goes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Observation
from rlmesh._episode.ports import EnvPort
from rlmesh._rlmesh import RetryableError
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import AwaitInTask
from rlmesh.adapters import ReadItem
from rlmesh.results import EpisodeResult, RunResult


@dataclass(frozen=True, slots=True)
class FrameSources:
    """Where pictures of an env can come from."""

    roles: tuple[str, ...] = ()
    """The image roles of its observations, to pass to `read`."""
    render_label: str | None = None
    render: Callable[[], Any] | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        return self.roles if self.render_label is None else (self.render_label, *self.roles)


class RunContext(Protocol):
    """What hooks may ask about the env of their run."""

    @property
    def contract(self) -> EnvContract: ...

    @property
    def num_envs(self) -> int: ...

    def read(self, observation: Observation, item: ReadItem) -> Any: ...

    def frame_sources(self) -> FrameSources: ...


class Render:
    """A function that gives one lane's frame. Our own coroutines await its `later` instead."""

    def __init__(self, env: EnvPort) -> None:
        self.later = env.render

    def __call__(self) -> Any:
        return Driver().run(self.later())  # one of its own, as hooks call while the run's is busy


@dataclass(frozen=True, slots=True)
class StepEvent:
    """One step. Its values are copies, so they may be kept."""

    episode: int
    seed: int | None
    step: int
    observation: Observation
    """As the env sent it, before the step."""
    action: Action
    """As the env received it."""
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    predict_ms: float
    step_ms: float
    read: Callable[[ReadItem], Any] = field(repr=False, compare=False)
    """Reads a role, or an input leaf, from `observation`."""
    render: Callable[[], Any] | None = field(default=None, repr=False, compare=False)
    """During `on_step`, gives the frame of this episode's own env after the step, if it renders."""


def native(coroutine: Callable[..., Coroutine[Any, Any, None]]) -> Any:
    """Marks an async method of our own hooks as one that the run's driver awaits directly.

    If a user calls the method, it blocks like any other.
    """

    def hook(*arguments: object, **keywords: object) -> None:
        Driver().run(coroutine(*arguments, **keywords))

    vars(hook)["native"] = coroutine
    return hook


class RunHooks:
    """Override any of these, with `def` or `async def`. An exception in one ends the run."""

    needed_roles: Collection[str] | None = None
    """What `on_step` reads of an observation, as roles and "render". None means everything.

    Frames that no hook needs are None in an event's `observation`, and need not be drawn. If every
    hook needs nothing, `observation` itself is None. With "render", it gets everything.
    """

    def on_run_start(self, context: RunContext) -> Any:
        """The env and the model are connected."""

    def on_episode_start(self, *, episode: int, seed: int | None) -> Any:
        """The env has been reset."""

    def on_step(self, event: StepEvent) -> Any:
        """The env has been stepped. Overriding this costs a copy of each observation."""

    def on_episode_end(self, result: EpisodeResult) -> Any:
        """An episode has finished. The model's own episode-end hook comes after this."""

    def on_run_end(self, result: RunResult) -> Any:
        """Called exactly once, with the finished episodes, however the run ended."""

    def _on_resume(self, saved: Iterable[EpisodeResult]) -> Any:
        """For our own hooks: these episodes were saved before, and will not be played."""


_EVENTS = tuple(name for name in vars(RunHooks) if name.lstrip("_").startswith("on_"))


def as_hooks(hooks: RunHooks | Sequence[RunHooks] | None) -> tuple[RunHooks, ...]:
    """The `hooks=` argument as a tuple, having checked that each could hear something."""
    listed: tuple[Any, ...]
    listed = () if hooks is None else tuple(hooks) if isinstance(hooks, list | tuple) else (hooks,)
    for hook in listed:
        if isinstance(hook, type) or not any(hasattr(hook, event) for event in _EVENTS):
            raise TypeError(f"hooks must be a RunHooks instance or a list of them, got {hook!r}")
    return listed


class _Native(functools.partial[Any]):
    """A method that was marked `native`, bound to its hook."""


def _needed_roles(hook: object) -> Collection[str] | None:
    roles = getattr(hook, "needed_roles", None)  # it need not be a RunHooks
    if isinstance(roles, str):
        raise TypeError(f"needed_roles must be a list of roles, such as [{roles!r}]")
    return roles


class HookCaller:
    """Calls a task's hooks. For each event it keeps only the methods that were overridden."""

    def __init__(
        self, hooks: Iterable[RunHooks], driver: Driver, *, no_steps_for: RunHooks | None = None
    ) -> None:
        self._driver = driver
        self.failure: Exception | None = None
        """What a hook raised. It ends the run, whatever `on_error` says."""
        self.methods: dict[str, list[Callable[..., Any]]] = {event: [] for event in _EVENTS}
        needs: list[Collection[str] | None] = []
        for hook in hooks:
            for event, methods in self.methods.items():
                method = getattr(hook, event, None)
                function = getattr(method, "__func__", None)
                is_muted = event == "on_step" and hook is no_steps_for
                if method and function is not getattr(RunHooks, event) and not is_muted:
                    own = getattr(function, "native", None)
                    methods.append(method if own is None else _Native(own, hook))
                    needs += [_needed_roles(hook)] * (event == "on_step")
        roles = frozenset(role for need in needs for role in (["render"] if need is None else need))
        self.roles = None if "render" in roles else roles
        """All that any `on_step` reads, or None if one may read anything, or render."""
        self.want_steps = bool(self.methods["on_step"])
        self.films = any(type(method) is _Native for method in self.methods["on_step"])
        """Whether a video is being made, whose time must not count against an episode's."""

    async def fire(self, event: str, *arguments: object, **keywords: object) -> None:
        """Call every hook's method for that event, in order."""
        for method in self.methods[event]:
            await self.call(method, *arguments, **keywords)

    async def call(
        self, method: Callable[..., Any], *arguments: object, **keywords: object
    ) -> None:
        try:
            result = method(*arguments, **keywords)
            if type(method) is _Native:
                await result
            elif result is not None and inspect.iscoroutine(result):
                await (
                    self._driver.launch(result) if self._driver.blocking else AwaitInTask(result)
                )
        except Exception as error:
            # Ours may find that the env is lost, which is no fault of theirs.
            self.failure = (
                None if type(method) is _Native and isinstance(error, RetryableError) else error
            )
            raise
