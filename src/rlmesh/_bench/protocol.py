"""What a benchmark's protocol is."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from types import MappingProxyType
from typing import Any

from rlmesh._data.arguments import as_seed, whole_number
from rlmesh._envs.success import check_success_rule
from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh._venvs.requirements import Requirements
from rlmesh.adapters import EnvTags

COLUMNS = ("episode", "seed", "success", "length", "reward", "termination")


@dataclass(frozen=True, slots=True)
class Protocol:
    """A benchmark's official block of episodes, with its env's config and its success rule.

    Episode i of the block has seed `seed_base + i`, and is trial i.
    """

    name: str
    version: int | str
    episodes: int
    seed_base: int
    _: KW_ONLY
    description: str = ""
    """One line for `rlmesh bench list`."""
    convention: str | None = None
    """Whose way of playing the benchmark this is, if there are several."""
    requirements: Requirements | None = None
    """What `make_env` needs. If this interpreter lacks any, the envs get their own environment."""
    tags: EnvTags | None = field(default=None, hash=False)
    """The roles of every task's observations and actions, unless its env has tags of its own."""
    max_episode_steps: int | Mapping[str, int] | None = field(default=None, hash=False)
    """The official cap, for all tasks or for each. With None, the env ends its own episodes."""
    make_env: Callable[..., Any] | None = None
    """`make_env(task, config, **overrides)`, where `config` is None for the official one."""
    tasks: Sequence[str] = ()
    """By default those of `official_config`. With none, `make_env` says which exist."""
    official_config: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The config of each task. Without it, the env's own `official_config` counts."""
    exempt: Sequence[str] = ()
    """Dotted names of the fields, or groups of them, that do not affect the result."""
    success: str | Callable[[Any], object] = "final"
    """"final" or "any" of the env's success flags, or a function of the env as an episode ends."""
    stop_on_success: bool = False
    repeatable: bool = False
    """Whether an episode's seed, trial and actions decide it exactly, whatever came before."""
    columns: Mapping[str, Callable[[Any], object]] = field(default_factory=dict, hash=False)
    """More to note of each episode, each a function of the env as the episode ends."""
    backend_field: str | None = None
    """Which field of the env's `substrate_fingerprint()` is a record's `backend`."""
    superseded: Mapping[int | str, str] = field(default_factory=dict, hash=False)
    """Earlier versions of the same block, whose records still verify, and how each one differed."""

    def __post_init__(self) -> None:
        whole_number("episodes", self.episodes, 1)
        as_seed(whole_number("seed_base", self.seed_base, 0) + self.episodes - 1)
        check_success_rule(self.success or "")
        if isinstance(self.tasks, str) or isinstance(self.exempt, str):
            raise TypeError("tasks and exempt must each be a list of names, not one string")
        if taken := [name for name in self.columns if name in COLUMNS]:
            raise ValueError(f"every protocol has the column {taken[0]!r} already")
        for name, kind in (("requirements", Requirements), ("tags", EnvTags)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a {kind.__name__} or None, got {value!r}")
        caps = self.max_episode_steps
        for cap in caps.values() if isinstance(caps, Mapping) else [caps] * (caps is not None):
            whole_number("max_episode_steps", cap, 1)
        frozen = {
            "tasks": tuple(self.tasks or self.official_config),
            "exempt": tuple(self.exempt),
            "official_config": MappingProxyType(copy.deepcopy(dict(self.official_config))),
            "max_episode_steps": MappingProxyType(dict(caps))
            if isinstance(caps, Mapping)
            else caps,
            "columns": MappingProxyType(dict(self.columns)),
            "superseded": MappingProxyType({str(k): how for k, how in self.superseded.items()}),
        }
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Callable[[], Protocol], tuple[()]]:
        """Pickle cannot take the read-only mappings, so it gets copies of them."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        plain: dict[str, Any] = {
            k: dict(v) if isinstance(v, MappingProxyType) else v for k, v in values.items()
        }
        return functools.partial(Protocol, **plain), ()

    def find_task(self, word: str) -> str:
        """The task of that name, or at that index from 0. Without `tasks`, any name will do."""
        if not self.tasks or word in self.tasks:
            return word
        if not word.isdecimal():
            raise TargetError(unknown_name(f"task of {self.name}", word, self.tasks))
        if int(word) >= len(self.tasks):
            raise TargetError(f"{self.name} has tasks 0 to {len(self.tasks) - 1}, and no {word}")
        return self.tasks[int(word)]

    def official_settings(self, task: str) -> dict[str, Any]:
        """What a run of that task does unless it is told otherwise."""
        caps = self.max_episode_steps
        return {
            "episodes": self.episodes,
            "seed_base": self.seed_base,
            "max_episode_steps": caps.get(task) if isinstance(caps, Mapping) else caps,
            "stop_on_success": self.stop_on_success,
        }

    def exempts(self, dotted: str) -> bool:
        """Whether the config's field of that dotted name may differ from the official one."""
        return any(f"{dotted}.".startswith(f"{name}.") for name in self.exempt)
