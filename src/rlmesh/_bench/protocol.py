"""What a benchmark's protocol is, and how one is found by its name."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib.metadata import entry_points
from types import MappingProxyType
from typing import Any

from rlmesh._data.arguments import as_seed, whole_number
from rlmesh._discovery import member, public_modules
from rlmesh._envs.success import check_success_rule
from rlmesh._rlmesh import TargetError, unknown_name
from rlmesh._venvs.requirements import Requirements
from rlmesh.adapters import EnvTags

COLUMNS = ("episode", "seed", "success", "length", "reward", "termination")
_GROUP = "rlmesh.protocols"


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
        frozen = {
            "tasks": tuple(self.tasks or self.official_config),
            "exempt": tuple(self.exempt),
            "official_config": MappingProxyType(copy.deepcopy(dict(self.official_config))),
            "columns": MappingProxyType(dict(self.columns)),
            "superseded": MappingProxyType({str(k): how for k, how in self.superseded.items()}),
        }
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def check_task(self, task: str) -> None:
        """Raise if the protocol lists its tasks, and this is not one of them."""
        if self.tasks and task not in self.tasks:
            raise TargetError(unknown_name(f"task of {self.name}", task, self.tasks))

    def exempts(self, dotted: str) -> bool:
        """Whether the config's field of that dotted name may differ from the official one."""
        return any(f"{dotted}.".startswith(f"{name}.") for name in self.exempt)


def _shipped() -> dict[str, Protocol]:
    """Find the Protocols in the variables of `rlmesh.bench`'s modules, alone or in tuples."""
    found: dict[str, Protocol] = {}
    for module in public_modules("rlmesh.bench"):
        values = vars(module).values()
        for one in itertools.chain(values, *(x for x in values if isinstance(x, tuple))):
            if isinstance(one, Protocol) and found.setdefault(one.name, one) is not one:
                raise RuntimeError(f"{module.__name__} has a second protocol named {one.name}")
    return found


def protocol_names() -> list[str]:
    """List the shipped protocols, and those that installed packages declare."""
    return sorted({*_shipped(), *entry_points(group=_GROUP).names})


def get_protocol(name: str | Protocol) -> Protocol:
    """Find a protocol by its name, or as `module:attribute`."""
    if isinstance(name, Protocol):
        return name
    for known, protocol in _shipped().items():
        if known.lower() == name.lower():
            return protocol
    if declared := entry_points(group=_GROUP, name=name):
        found = declared[name].load()
    elif ":" in name:
        found = member(name)
    else:
        raise TargetError(unknown_name("protocol", name, protocol_names()))
    if not isinstance(found, Protocol):
        raise TargetError(f"{name} is not a rlmesh.bench.Protocol, but {found!r}")
    return found
