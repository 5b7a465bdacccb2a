"""The keywords of `session` and `run`: each is declared, explained and checked here, once."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rlmesh._contract import choose_edition
from rlmesh._run.cancel import CancelToken
from rlmesh._run.hooks import RunHooks, as_hooks
from rlmesh._run.lane import Rules
from rlmesh._run.methods import predict_seed
from rlmesh._run.predictor import MAX_HORIZON
from rlmesh.results import EpisodeResult

SuccessRule = str | Callable[[dict[str, Any], EpisodeResult], Any]
DEFAULT_MAX_STEPS = 100_000
DEFAULT_REQUEST_TIMEOUT = 300.0


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be >= {least}, got {value}")
    return operator.index(value)


def check_seconds(name: str, seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:  # `not >` also rejects NaN
        raise ValueError(f"{name} must be positive or None, got {seconds!r}")


def as_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if (number := whole_number("a seed", seed, -(2**63))) >= 2**64:
        raise ValueError(f"a seed must be below 2**64, got {number}")
    return number


def check_success_rule(rule: object) -> None:
    if not (rule is None or callable(rule) or rule in ("final", "any")):
        raise ValueError(f'success must be "final", "any" or a function, got {rule!r}')


@dataclass(kw_only=True)
class SessionOptions:
    instruction: str | None = None
    """Replaces every Text input of the model's spec."""
    close_env: bool = False
    """Also stop a borrowed env at the end."""
    trust_entrypoints: bool | None = None
    """Import the code that the spec names. None leaves it to the Model."""
    execution_horizon: int = 1
    """How many actions of a chunk are played before the model is asked again."""
    view: Any = None
    workflow_edition: str | None = None
    request_timeout_seconds: float | None = DEFAULT_REQUEST_TIMEOUT
    """For each call to a server. None waits for ever."""
    cancel: CancelToken | None = None

    def __post_init__(self) -> None:
        self.execution_horizon = whole_number("execution_horizon", self.execution_horizon, 1)
        if self.execution_horizon > MAX_HORIZON:
            raise ValueError(
                f"execution_horizon must be at most {MAX_HORIZON}, got {self.execution_horizon}"
            )
        check_seconds("request_timeout_seconds", self.request_timeout_seconds)
        choose_edition(self.workflow_edition)
        for name, kind in (("instruction", str), ("cancel", CancelToken)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__} or None, got {value!r}")
        if self.view not in (None, False):
            raise ValueError(f"view={self.view!r}: this version has no viewer")


@dataclass(kw_only=True)
class PlayOptions:
    seeds: Iterable[int | None] | None = None
    """One for each episode."""
    episodes: int | None = None
    """1 by default, or as many as there are seeds."""
    base_seed: int | None = None
    """Without `seeds`, each episode's seed is derived from this and its index."""
    max_episode_steps: int | None = None
    """100,000 by default."""
    max_episode_seconds: float | None = None
    hooks: RunHooks | Sequence[RunHooks] | None = None
    prefetch_lead: int = 0
    """Compute the next chunk in the background once this few actions are left to play."""
    trial_index_base: int = 0
    success: SuccessRule | None = None
    """"final", "any", or a function of the last info and the result. None asks the env."""
    stop_on_success: bool = False
    progress: bool | None = None
    """None shows a progress bar in a terminal or a notebook."""

    def __post_init__(self) -> None:
        self._seeds = None
        if self.seeds is not None:
            if isinstance(self.seeds, str) or not isinstance(self.seeds, Iterable):
                raise TypeError(f"seeds must be a list or range of integers, got {self.seeds!r}")
            self._seeds = [as_seed(seed) for seed in self.seeds]
        self.count = 1 if self._seeds is None else len(self._seeds)
        if self.episodes is not None:
            episodes = whole_number("episodes", self.episodes, 0)
            if self._seeds is not None and episodes != self.count:
                raise ValueError(f"episodes={episodes} does not match the {self.count} seeds given")
            self.count = episodes
        base = as_seed(self.base_seed)
        self._first_seed = None if base is None else predict_seed(base, 0)
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps, 1)
        check_seconds("max_episode_seconds", self.max_episode_seconds)
        self.prefetch_lead = whole_number("prefetch_lead", self.prefetch_lead, 0)
        self.trial_index_base = whole_number("trial_index_base", self.trial_index_base, 0)
        check_success_rule(self.success)
        self.all_hooks = as_hooks(self.hooks)

    def refuse_if_resets_are_needed(self) -> None:
        needs = ("seeds", "base_seed", "max_episode_steps", "max_episode_seconds")
        given = [name for name in needs if getattr(self, name) is not None]
        given += [name for name in ("trial_index_base", "stop_on_success") if getattr(self, name)]
        if given:
            raise ValueError(
                f"{', '.join(given)}: these need the runtime to own resets, but this vector env "
                "restarts its lanes by itself. Use a SyncVectorEnv or an AsyncVectorEnv "
                "with shared memory, and wrap its envs instead of it, or serve a list"
            )

    def seed(self, index: int) -> int | None:
        if self._seeds is not None:
            return self._seeds[index]
        # Consecutive, so none repeats within a run; 31 bits, which every simulator accepts.
        return None if self._first_seed is None else (self._first_seed + index) % 2**31

    def rules(self, *, chunked: bool) -> Rules:
        return Rules(
            max_steps=min(self.max_episode_steps or DEFAULT_MAX_STEPS, Rules().max_steps),
            max_seconds=self.max_episode_seconds or math.inf,
            stop_on_success=self.stop_on_success,
            prefetch_lead=self.prefetch_lead if chunked else 0,
        )


@dataclass(kw_only=True)
class RunOptions(PlayOptions, SessionOptions):
    replicas: int = 1
    """How many instances of the model to build, for a vector env's lanes to share."""

    def __post_init__(self) -> None:
        SessionOptions.__post_init__(self)
        PlayOptions.__post_init__(self)
        whole_number("replicas", self.replicas, 1)
