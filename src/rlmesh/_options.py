"""The keywords of `session` and `run`: each is declared, explained and checked here, once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlmesh import launchers
from rlmesh._data.arguments import (
    DEFAULT_REQUEST_TIMEOUT,
    as_seed,
    check_horizon,
    check_seconds,
    whole_number,
)
from rlmesh._data.contract import choose_edition
from rlmesh._data.values import digest
from rlmesh._envs.success import SuccessRule, check_success_rule
from rlmesh._episode.lane import EpisodeRules
from rlmesh._identity.provenance import plain
from rlmesh._random_streams import predict_seed
from rlmesh._runtime.driver import CancelToken
from rlmesh._watch.hooks import RunHooks, as_hooks
from rlmesh._watch.view import View, as_view
from rlmesh.launchers._protocol import Launcher
from rlmesh.results import intervals

DEFAULT_MAX_STEPS = 100_000
MOST_WORKERS = 4096


@dataclass(kw_only=True)
class SessionOptions:
    """How an env and a model are connected. These are the keywords of `session`."""

    instruction: str | None = None
    """Replaces every Text input of the model's spec."""
    close_env: bool = False
    """Also stop a borrowed env at the end."""
    trust_entrypoints: bool | None = None
    """Import the code that the spec names. None leaves it to the Model."""
    execution_horizon: int | None = None
    """How many actions of a chunk are played before the model is asked again. By default, the
    model's own, or 1."""
    view: View | str | bool | None = None
    """Watch live: True or "terminal", "http", "http:PORT", "both", or a View."""
    autoreset: Literal["next_step", "same_step", "disabled"] | None = None
    """How a vector env restarts a lane whose episode has ended, if it does not say so itself."""
    workflow_edition: str | None = None
    request_timeout_seconds: float | None = DEFAULT_REQUEST_TIMEOUT
    """For each call to a server. None waits for ever."""
    cancel: CancelToken | None = None
    python: str | os.PathLike[str] | None = None
    """An existing interpreter, or its environment's folder, in which to build a named env."""

    def __post_init__(self) -> None:
        if self.execution_horizon is not None:
            self.execution_horizon = check_horizon(self.execution_horizon)
        check_seconds("request_timeout_seconds", self.request_timeout_seconds)
        choose_edition(self.workflow_edition)
        if self.autoreset not in (None, "next_step", "same_step", "disabled"):
            raise ValueError(
                f'autoreset must be "next_step", "same_step" or "disabled", got {self.autoreset!r}'
            )
        for name, kind in (("instruction", str), ("cancel", CancelToken)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__} or None, got {value!r}")
        if not isinstance(self.python, str | os.PathLike | None):
            raise TypeError(f"python must be an interpreter's path or None, got {self.python!r}")
        self.live_view = as_view(self.view)


@dataclass(kw_only=True)
class PlayOptions:
    """Which episodes to play, and how. These are the keywords of a session's `run`."""

    seeds: Iterable[int | None] | None = None
    """One for each episode."""
    episodes: int | None = None
    """By default as many as there are seeds, or a benchmark's official number, or 1."""
    base_seed: int | None = None
    """Without `seeds`, each episode's seed is derived from this and its index. It is 0 by default
    for a run that builds its env or is saved."""
    max_episode_steps: int | None = None
    """By default a benchmark's official cap, or 100,000."""
    max_episode_seconds: float | None = None
    hooks: RunHooks | Sequence[RunHooks] | None = None
    prefetch_lead: int = 0
    """Compute the next chunk in the background once this few actions are left to play."""
    trial_index_base: int = 0
    success: SuccessRule | None = None
    """"final", "any", or a function of the last info and the result. None asks the env."""
    stop_on_success: bool | None = None
    """By default only if a benchmark does so."""
    progress: bool | None = None
    """None shows a progress bar in a terminal or a notebook."""
    out: str | os.PathLike[str] | None = None
    """A folder to save each episode in as it ends. The same call on it resumes."""
    video: Literal["all", "failures"] | None = None
    """Which episodes to keep videos of, in `out`."""
    checkpoint: str | None = None
    """A label for the model's weights, which a resumed run must share."""
    force_resume: bool = False
    """Resume although the saved run seems to be another. The result then says so."""
    fingerprint: bool = False
    """Fill the result's `identity` and `fingerprint`, as a saved run does."""
    retries: int = 0
    """How often to play an episode again after a lost connection, a dead worker or a timeout."""
    on_error: Literal["raise", "record"] = "raise"
    """"record" notes an error on its episode, and goes on."""
    until_width: float | None = None
    """Stop once a 95% confidence sequence for the success rate is this narrow."""

    def __post_init__(self) -> None:
        self._seeds = None
        if self.seeds is not None:
            if isinstance(self.seeds, str) or not isinstance(self.seeds, Iterable):
                raise TypeError(f"seeds must be a list or range of integers, got {self.seeds!r}")
            self.seeds = self._seeds = [as_seed(seed) for seed in self.seeds]
        count = None if self._seeds is None else len(self._seeds)
        if self.episodes is not None:
            episodes = whole_number("episodes", self.episodes, 0)
            if count not in (None, episodes):
                raise ValueError(f"episodes={episodes} does not match the {count} seeds given")
            count = episodes
        self._check_handling()
        self.count = 1 if count is None else count
        if count is None and self.until_width is not None:
            self.count = intervals.episodes_for_width(self.until_width)
        base = as_seed(self.base_seed)
        self._first_seed = None if base is None else predict_seed(base, 0)
        self.seeds_are_default = False
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps, 1)
        check_seconds("max_episode_seconds", self.max_episode_seconds)
        self.prefetch_lead = whole_number("prefetch_lead", self.prefetch_lead, 0)
        self.trial_index_base = whole_number("trial_index_base", self.trial_index_base, 0)
        check_success_rule(self.success)
        self.all_hooks = as_hooks(self.hooks)

    def _check_handling(self) -> None:
        self.retries = whole_number("retries", self.retries, 0)
        if self.on_error not in ("raise", "record"):
            raise ValueError(f'on_error must be "raise" or "record", got {self.on_error!r}')
        self.survives_errors = self.retries > 0 or self.on_error == "record"
        if self.until_width is not None and not 0.001 <= self.until_width < 1:
            raise ValueError(
                f"until_width must be a share from 0.001 to below 1, such as 0.1, got "
                f"{self.until_width!r}"
            )
        if self.out is not None and not (isinstance(self.out, str | os.PathLike) and self.out):
            raise ValueError(f"out must be the path of a folder, or None, got {self.out!r}")

        if self.video not in (None, "all", "failures"):
            raise ValueError(f'video must be "all", "failures" or None, got {self.video!r}')

    @property
    def count_is_open(self) -> bool:
        """Whether nobody has said how many episodes to play."""
        return self.episodes is None and self.seeds is None

    def use_official_settings(self, benchmark: Mapping[str, Any] | None) -> None:
        """Take a benchmark's episodes, seeds, cap and stop for whichever the user has not chosen.

        `benchmark` is what an env has under BENCHMARK_KEY, so it may have come from a server.
        """
        if not benchmark:
            return
        official = benchmark["official"]
        if self.count_is_open:
            self.episodes = self.count = whole_number("episodes", official["episodes"], 1)
        if self.seeds is None and self.base_seed is None:
            first = as_seed(official["seed_base"] + self.trial_index_base) or 0
            self.seeds = self._seeds = list(range(first, first + self.count))
            self.seeds_are_default = False
        if self.max_episode_steps is None and (cap := official["max_episode_steps"]) is not None:
            self.max_episode_steps = whole_number("max_episode_steps", cap, 1)
        if self.stop_on_success is None:
            self.stop_on_success = bool(official["stop_on_success"])

    def use_default_seeds(self, wanted: bool) -> None:
        """Derive seeds from base 0, or give none. Seeds that the user has chosen stay."""
        if self.seeds is None and self.base_seed is None:
            self.seeds_are_default = wanted
            self._first_seed = predict_seed(0, 0) if wanted else None

    def identity(self) -> dict[str, Any]:
        """The settings on which results depend, but for the success rule, which an env may set."""
        return {
            "episodes": self.count if self.episodes or self.seeds or not self.until_width else None,
            "seeds": self._seeds_in_short(),
            "trial_index_base": self.trial_index_base,
            "max_episode_steps": int(self.max_episode_steps or DEFAULT_MAX_STEPS),
            "max_episode_seconds": plain(self.max_episode_seconds),
            "stop_on_success": bool(self.stop_on_success),
            "prefetch_lead": self.prefetch_lead,
            "checkpoint": plain(self.checkpoint),
        }

    def _seeds_in_short(self) -> str | None:
        """The seeds as a run's identity has them."""
        if self._seeds is None:
            return None if self._first_seed is None else f"from base {as_seed(self.base_seed or 0)}"
        seeds, first = self._seeds, next(iter(self._seeds), None)
        if first is not None and len(seeds) > 1 and seeds == list(range(first, first + len(seeds))):
            return f"{first}..{seeds[-1]}"
        more = f", ... (digest {digest(str(seeds))})" if len(seeds) > 10 else ""
        return ", ".join(map(str, seeds[:10])) + more

    def refuse_if_resets_are_needed(self) -> None:
        """For a vector env that restarts its own lanes, which some keywords cannot work with."""
        needs = ("seeds", "base_seed", "max_episode_steps", "max_episode_seconds")
        given = [name for name in needs if getattr(self, name) is not None]
        flags = ("trial_index_base", "stop_on_success", "retries")
        given += [name for name in flags if getattr(self, name)]
        given += ["on_error"] * (self.on_error == "record")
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

    def rules(self, *, chunked: bool) -> EpisodeRules:
        """What a lane needs of these. Only a model that plays chunks can prefetch."""
        return EpisodeRules(
            max_steps=min(self.max_episode_steps or DEFAULT_MAX_STEPS, EpisodeRules().max_steps),
            max_seconds=self.max_episode_seconds or math.inf,
            stop_on_success=bool(self.stop_on_success),
            prefetch_lead=self.prefetch_lead if chunked else 0,
        )


def seed_in_identity(seeds: str | None, index: int) -> int | None:
    """The seed of one episode, from the short form in which a run's identity has them all."""
    if seeds is None:
        return None
    if seeds.startswith("from base "):
        return PlayOptions(base_seed=int(seeds.split()[-1])).seed(index)
    if re.fullmatch(r"-?\d+\.\.-?\d+", seeds):
        return int(seeds.partition("..")[0]) + index
    listed = seeds.split(", ")[:10]
    return int(listed[index]) if index < len(listed) and listed[index] != "None" else None


def overridden_keywords(general: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A task's `own` keywords over the suite's, where those that choose episodes interact."""
    merged, seeds = {**general, **own}, general.get("seeds")
    if "seeds" in own:
        merged["episodes"] = own.get("episodes")
    elif "base_seed" in own and seeds is not None:
        merged |= {"seeds": None, "episodes": own.get("episodes", len(seeds))}
    elif "episodes" in own and seeds is not None:
        merged["seeds"] = seeds[: whole_number("episodes", own["episodes"], 0)]
    return merged


@dataclass(kw_only=True)
class RunOptions(PlayOptions, SessionOptions):
    """The keywords of `run` and `run_suite`: those of both its bases, and where to play."""

    replicas: int = 1
    """How many instances of the model to build, for a vector env's lanes to share."""
    workers: int | Literal["auto"] = 1
    """How many envs to play at once, each in a process of its own. One plays in this process."""
    launcher: Literal["local", "ray"] | Launcher = "local"
    """What starts the workers."""

    def __post_init__(self) -> None:
        SessionOptions.__post_init__(self)
        PlayOptions.__post_init__(self)
        whole_number("replicas", self.replicas, 1)
        if self.workers != "auto" and whole_number("workers", self.workers, 1) > MOST_WORKERS:
            raise ValueError(f"workers must be at most {MOST_WORKERS}, got {self.workers}")
        custom = isinstance(self.launcher, Launcher) and not isinstance(self.launcher, type)
        if not (custom or self.launcher in ("local", "ray")):
            raise ValueError(
                'launcher must be "local", "ray" or a Launcher (an instance of a subclass of '
                f"rlmesh.launchers.Launcher), got {self.launcher!r}"
            )
        self.uses_workers = self.workers != 1 or self.launcher != "local"

    def resolve_launcher(self) -> Launcher:
        if isinstance(self.launcher, str):
            return launchers.Ray() if self.launcher == "ray" else launchers.Local()
        return self.launcher
