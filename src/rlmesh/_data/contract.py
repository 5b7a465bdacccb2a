"""What an env promises: its spaces, and the metadata that says how to evaluate on it."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from rlmesh import spaces
from rlmesh._data.values import (
    Path,
    children,
    digest,
    is_image,
    space_leaves,
)

ENV_RESET_OPTIONS_KEY = "rlmesh.env.v1.reset_options"
SUCCESS_RULE_KEY = "x.success_rule.v1"
EXTRAS_KEY = "x.episode_extras.v1"
BENCHMARK_KEY = "x.bench.v1"
"""In an env's or a variant's metadata: its benchmark, and that one's `official` settings."""
REPEATABLE_KEY = "x.repeatable.v1"
TRIAL_INDEX = "trial_index"
_METADATA_THAT_COUNTS = (ENV_RESET_OPTIONS_KEY, SUCCESS_RULE_KEY, "rlmesh.adapters.v1.env_tags")
EDITIONS = ("2026.06",)


@dataclass(frozen=True, slots=True, kw_only=True)
class EnvContract:
    """An env as its clients see it. The spaces are those of one lane."""

    id: str = "UnknownEnv-v1"
    num_envs: int = 1
    render_mode: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    # None only for a local env that declares no spaces.
    observation_space: Any = None
    action_space: Any = None
    autoreset_mode: str = "Disabled"
    """Who restarts a lane, as Gymnasium's AutoresetMode spells it."""
    resets_lanes: bool = True
    """Whether one lane can be reset while the others go on."""
    seedable: bool = True
    """Whether the env can be given a seed."""
    skips_frames: bool = False
    """Whether the env can leave out the frames of a step that nobody will read."""

    def to_dict(self) -> dict[str, Any]:
        """The contract as plain data."""
        return {
            "id": self.id,
            "num_envs": self.num_envs,
            "render_mode": self.render_mode,
            "metadata": dict(self.metadata),
            "observation_space": space_to_dict(self.observation_space),
            "action_space": space_to_dict(self.action_space),
        }

    def differences(self, other: EnvContract) -> list[str]:
        """The parts on which a result depends, and which differ. Other metadata may vary."""
        mine, theirs = (
            contract.to_dict()
            | {"seeding": contract.seedable, "standing as a benchmark": contract.violations}
            | {key: contract.metadata.get(key) for key in _METADATA_THAT_COUNTS}
            for contract in (self, other)
        )
        return [name for name in mine if name != "metadata" and mine[name] != theirs[name]]

    def spaces_digest(self) -> str:
        """A digest of both spaces.

        It is the same in any process, so a space that has only a `repr` counts by its place alone.
        """
        described = {}
        for side, space in enumerate((self.observation_space, self.action_space)):
            for path, leaf in space_leaves(space, (side,)):
                plain = space_to_dict(leaf)
                described[str(path)] = str(path), plain and "repr" not in plain["details"] and plain
        return digest(described)

    @property
    def renders_rgb(self) -> bool:
        return "rgb" in (self.render_mode or "")

    @property
    def frames(self) -> frozenset[Path]:
        """The paths of the images in its observations."""
        leaves = space_leaves(self.observation_space)
        return frozenset(path for path, leaf in leaves if is_image(leaf))

    @property
    def is_repeatable(self) -> bool:
        """Whether it says that an episode's seed, trial and actions decide it exactly."""
        return self.metadata.get(REPEATABLE_KEY) is True and self.seedable and self.resets_lanes

    @property
    def violations(self) -> list[str]:
        """How the env departs from the official one of its benchmark, if it belongs to any."""
        return list(self.metadata.get(BENCHMARK_KEY, {}).get("violations", ()))

    @property
    def wants_trial_index(self) -> bool:
        """Whether the env asks for each episode's trial number in the options of its reset."""
        return TRIAL_INDEX in (self.metadata.get(ENV_RESET_OPTIONS_KEY) or ())


def uniform_bounds(box: spaces.Box) -> bool:
    """Whether a Box has elements, and the same bounds for all of them."""
    ends = (box.low, box.high)
    return bool(box.low.size) and all(not any(e.strides) or e.min() == e.max() for e in ends)


def space_to_dict(space: spaces.Space[Any] | None) -> dict[str, Any] | None:
    """A space as plain data. An infinite bound is None, so that the result is valid JSON."""
    if space is None:
        return None

    def bound(ends: NDArray[Any]) -> object:
        listed = [end if np.isfinite(end) else None for end in ends.ravel().tolist()]
        return listed[0] if len(ends.shape) == 0 else listed

    kind, details = type(space).__name__.lower(), dict[str, Any]()
    if isinstance(space, spaces.Box):
        if uniform_bounds(space):
            ends = {"low": bound(space.low.flat[0]), "high": bound(space.high.flat[0])}
            details = {"bounds_kind": "uniform", **ends}
        else:
            ends = {"low": bound(space.low), "high": bound(space.high)}
            details = {"bounds_kind": "elementwise", **ends}
    elif isinstance(space, spaces.Discrete):
        details = {"n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        kind = "multi_discrete"
        details = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    elif isinstance(space, spaces.MultiBinary):
        kind = "multi_binary"
    elif isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        details = {**lengths, "charset": space.characters}
    elif (inner := children(space)) is not None:
        described = {str(key): space_to_dict(child) for key, child in inner.items()}
        details = {"spaces": described if kind == "dict" else list(described.values())}
    else:
        details = {"repr": repr(space)}
    dtype = None if space.dtype is None else np.dtype(space.dtype).name
    return {"kind": kind, "shape": list(space.shape or ()), "dtype": dtype, "details": details}


def trial_index(options: Mapping[str, Any] | None) -> int | None:
    """The episode's trial number from the `options` of an env's `reset`, if it was sent."""
    index = (options or {}).get(TRIAL_INDEX)
    return None if index is None else operator.index(index)


def current_workflow_edition() -> str:
    """The newest edition of the evaluation rules that this version follows."""
    return EDITIONS[-1]


def choose_edition(keyword: str | None, *fallbacks: str | None) -> str:
    """The edition from a call's keyword, else the environment, else the first fallback set."""
    declared = (keyword, os.environ.get("RLMESH_WORKFLOW_EDITION"), *fallbacks)
    edition = next(filter(None, declared), current_workflow_edition())
    if edition not in EDITIONS:
        raise ValueError(f"unknown workflow_edition {edition!r}; this version has {EDITIONS}")
    return edition


def metadata_of(env: object) -> dict[str, Any]:
    """A copy of the env's metadata, without a mode that another env may have left there.

    Some vector envs write their mode into the dict that all envs inherit from Gymnasium's classes.
    """
    metadata = getattr(env, "metadata", None) or {}
    inherited = (
        metadata is gymnasium.Env.metadata or metadata is gymnasium.vector.VectorEnv.metadata
    )
    return {k: v for k, v in metadata.items() if not (inherited and k == "autoreset_mode")}
