"""The two whole declarations: an env's tags and a model's spec."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, get_args

from rlmesh._data.values import value_leaves
from rlmesh.adapters import _json
from rlmesh.adapters._declaration import assign, checked_copy, hashable_tree
from rlmesh.adapters._format import check_action, check_tree
from rlmesh.adapters._inputs import InputNode, ModelLeaf
from rlmesh.adapters._plan import AdapterResolutionError
from rlmesh.adapters._tags import (
    Action,
    Field,
    ImageTag,
    ObservationRoles,
    ObsLeaf,
    ObsNode,
    Split,
    StateTag,
    TextTag,
    _UnknownTag,
    refuse_repeats,
)
from rlmesh.adapters._vocabulary import ENV_METADATA_KEY, MODEL_METADATA_KEY

D = TypeVar("D", bound="_Document")


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    """Raise ValueError for a document of any wrong shape, since documents come from outside."""
    try:
        yield
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"malformed {what}: {error}") from None


class _Document:
    """A declaration that can be written to, and read from, JSON or an env's metadata."""

    __slots__ = ()
    _METADATA_KEY: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_dict(cls: type[D], data: Mapping[str, Any]) -> D:
        raise NotImplementedError

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), sort_keys=True)

    def to_metadata(self) -> dict[str, Any]:
        """The entry that publishes it, to be merged into a `metadata` dict."""
        return {self._METADATA_KEY: self.to_dict()}

    @classmethod
    def from_json(cls: type[D], text: str | bytes) -> D:
        with _parsing(cls.__name__):
            return cls.from_dict(json.loads(text))

    @classmethod
    def from_metadata(cls: type[D], metadata: Mapping[str, Any] | None) -> D | None:
        """Read what `to_metadata` gave. Returns None if the metadata holds no such entry."""
        entry = metadata_entry(metadata, cls._METADATA_KEY)
        return None if entry is None else cls.from_dict(entry)


def metadata_entry(metadata: Mapping[str, Any] | None, key: str) -> Mapping[str, Any] | None:
    """The document under this key of the metadata, not yet parsed, or None."""
    entry = (metadata or {}).get(key)
    if entry is not None and not isinstance(entry, Mapping):
        raise AdapterResolutionError(
            f"metadata {key!r} must be a mapping, as to_dict() gives, not {type(entry).__name__}"
        )
    return entry


def _require_action(action: object, what: str) -> None:
    if not isinstance(action, Action):
        raise TypeError(f"{what} must be an Action, got {type(action).__name__}")


@dataclass(frozen=True, slots=True)
class EnvTags(_Document):
    """What an env's spaces mean. `observation` mirrors the space and may leave Dict keys out."""

    observation: ObsNode
    action: Action
    _METADATA_KEY: ClassVar[str] = ENV_METADATA_KEY

    def __post_init__(self) -> None:
        kinds = (*get_args(ObsLeaf), _UnknownTag)
        assign(self, observation=checked_copy(self.observation, kinds, "observation tag"))
        _require_action(self.action, "an env's action")
        for tags in self._by_kind():
            refuse_repeats(tags)

    def __hash__(self) -> int:
        return hash((hashable_tree(self.observation), self.action))

    def _by_kind(self) -> tuple[list[ImageTag], list[StateTag | Field], list[TextTag]]:
        """The tags of its images, of its states that have a role, and of its texts."""
        images, texts = [], []
        states: list[StateTag | Field] = []
        for _, tag in value_leaves(self.observation):
            if isinstance(tag, ImageTag):
                images.append(tag)
            elif isinstance(tag, TextTag):
                texts.append(tag)
            elif isinstance(tag, StateTag | Split):
                states += tag.fields if isinstance(tag, Split) else [tag]
        return images, [state for state in states if state.role is not None], texts

    @property
    def observation_roles(self) -> ObservationRoles:
        return ObservationRoles(
            *(tuple(tag.role for tag in tags if tag.role is not None) for tags in self._by_kind())
        )

    def to_dict(self) -> dict[str, Any]:
        check_tags_format(self)
        return {
            "observation": _json.write_tree(self.observation),
            "action": _json.write(self.action),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> EnvTags:
        return read_env_tags(data, keep_unknown=False)


def read_env_tags(data: Mapping[str, Any], *, keep_unknown: bool) -> EnvTags:
    """Parse and check an env's tags.

    With `keep_unknown`, a tag of a type from a later release is kept as a placeholder, and is not
    an error.
    """
    with _parsing("env tags"):
        given = _json.known_entries(data, ["observation", "action"], "env tags")
        observation = _json.read_tags(given.get("observation"), keep_unknown=keep_unknown)
        tags = EnvTags(observation, _json.read_action(given.get("action"), "env action"))
    check_tags_format(tags)
    return tags


def read_observation_tags(data: Mapping[str, Any]) -> ObsNode:
    """Parse and check only the observation's half of an env's tags, whatever the action's holds."""
    with _parsing("env tags"):
        observation: ObsNode = _json.read_tags(data.get("observation"), keep_unknown=True)
    check_tree(observation, "env leaf")
    return observation


def check_tags_format(tags: EnvTags) -> None:
    check_tree(tags.observation, "env leaf")
    check_action(tags.action, "env")


@dataclass(frozen=True, slots=True)
class ModelSpec(_Document):
    """What a model takes and gives. Its payload is a tree of the same shape as `input`."""

    input: InputNode
    output: Action
    _METADATA_KEY: ClassVar[str] = MODEL_METADATA_KEY

    def __post_init__(self) -> None:
        assign(self, input=checked_copy(self.input, get_args(ModelLeaf), "model input"))
        _require_action(self.output, "a model's output")

    def __hash__(self) -> int:
        return hash((hashable_tree(self.input), self.output))

    def to_dict(self) -> dict[str, Any]:
        check_spec_format(self)
        return {"input": _json.write_tree(self.input), "output": _json.write(self.output)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> ModelSpec:
        with _parsing("model spec"):
            given = _json.known_entries(data, ["input", "output"], "a model spec")
            output = _json.read_action(given.get("output"), "model output")
            spec = cls(_json.read_inputs(given.get("input")), output)
        check_spec_format(spec)
        return spec


def check_spec_format(spec: ModelSpec) -> None:
    check_tree(spec.input, "model input")
    check_action(spec.output, "model")
