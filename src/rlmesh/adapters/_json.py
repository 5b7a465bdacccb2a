"""The JSON forms of declarations. A key is the name of the argument that it carries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from rlmesh.adapters._declaration import Keys, check_depth, map_tree, path_name
from rlmesh.adapters._inputs import (
    VECTOR_OPTIONS,
    Concat,
    ConcatPart,
    Constant,
    Custom,
    Image,
    State,
    Text,
    parts_of,
)
from rlmesh.adapters._tags import (
    Action,
    Actuator,
    Field,
    ImageTag,
    Split,
    StateTag,
    TextTag,
    _UnknownTag,
)
from rlmesh.adapters._vocabulary import CustomEncoding, Rotation

_TAGS: dict[str, type] = {"image": ImageTag, "state": StateTag, "split": Split, "text": TextTag}
_INPUTS: dict[str, type] = {"image": Image, "state": Concat, "text": Text, "custom": Custom}
_TYPE_NAMES = {kind: name for name, kind in (*_TAGS.items(), *_INPUTS.items())}

# Written even at their defaults. The rest are left out then, so older readers accept the result.
_ALWAYS: dict[type, tuple[str, ...]] = {
    ImageTag: ("layout", "upside_down"),
    StateTag: ("encoding", "range"),
    Field: ("role", "dim", "encoding", "range"),
    Action: ("clip",),
    Actuator: ("dim", "encoding", "range", "binary"),
    Image: (
        *("height", "width", "layout", "dtype"),
        *("normalize", "lead_dims", "upside_down", "resample"),
    ),
    Constant: ("dim",),
    Text: ("container", "fill"),
    CustomEncoding: ("name",),
}
_PER_AXIS = {"scale": "axis_scale", "offset": "axis_offset"}


def write_tree(tree: object) -> Any:
    """The JSON form of an env's observation tags, or of a model's inputs."""
    return map_tree(tree, _write_leaf, list)


def write(value: object) -> Any:
    """The JSON form of one declaration, or of one of its fields. Code is written as "<local>"."""
    if isinstance(value, tuple):
        return [write(item) for item in value]
    if callable(value):
        return "<local>"
    if not is_dataclass(value):
        return value
    written = {}
    for field in fields(value):
        name, item = field.name, getattr(value, field.name)
        if item != field.default or name in _ALWAYS.get(type(value), ()):
            written[_PER_AXIS.get(name, name) if isinstance(item, tuple) else name] = write(item)
    return written


def _write_leaf(keys: Keys, leaf: object) -> dict[str, Any]:
    if isinstance(leaf, Custom):
        raise ValueError(f"model input {path_name(keys)!r} is Custom code, which has no JSON form")
    if not isinstance(leaf, State | Concat):
        return {"type": _TYPE_NAMES[type(leaf)], **write(leaf)}
    components = []
    for part in parts_of(leaf):
        written = {key: item for key, item in write(part).items() if key not in VECTOR_OPTIONS}
        components.append(written["role"] if written.keys() == {"role"} else written)
    options = {key: item for key, item in write(leaf).items() if key in VECTOR_OPTIONS}
    return {"type": "state", "components": components, "dtype": leaf.dtype, **options}


def read_tags(node: object, *, keep_unknown: bool = False) -> Any:
    """The tree of an env's observation tags that this JSON stands for."""

    def read_leaf(data: Mapping[str, Any], where: str) -> Any:
        if keep_unknown and isinstance(data["type"], str) and data["type"] not in _TAGS:
            return _UnknownTag(
                data["type"], role if isinstance(role := data.get("role"), str) else None
            )
        kind, given = _leaf_type(data, _TAGS, where)
        if kind is not Split:
            return _read(kind, given, where)
        items = _items(known_entries(given, ["fields"], where), "fields", where)
        return Split(*(_read(Field, item, where) for item in items))

    return _read_tree(node, read_leaf, "env leaf", ())


def read_inputs(node: object) -> Any:
    """The tree of a model's inputs that this JSON stands for."""

    def read_leaf(data: Mapping[str, Any], where: str) -> Any:
        kind, given = _leaf_type(data, _INPUTS, where)
        if kind is Custom:
            return Custom(entrypoint=known_entries(given, ["transform"], where).get("transform"))
        if kind is not Concat:
            return _read(kind, given, where)
        options = known_entries(given, ["components", *VECTOR_OPTIONS], where)
        parts = [_read_part(item, where) for item in _items(options, "components", where)]
        del options["components"]
        whole = Concat(*parts, **options)
        if len(parts) == 1 and isinstance(parts[0], State):
            return _read(State, {**given["components"][0], **options}, where)
        return whole

    return _read_tree(node, read_leaf, "model input", ())


def read_action(data: object, where: str) -> Action:
    given = known_entries(data, ["components", "clip"], where)
    components = (_read(Actuator, item, where) for item in _items(given, "components", where))
    return Action(*components, clip=given.get("clip"))


def known_entries(data: object, known: Sequence[str], where: str) -> dict[str, Any]:
    """An object's entries, less extensions, whose keys begin `x-`. Any unknown key is an error."""
    if not isinstance(data, Mapping):
        raise ValueError(f"{where} must be an object, got {type(data).__name__}")
    given = {key: value for key, value in data.items() if not str(key).startswith("x-")}
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{where} has unknown keys {unknown}; it takes {list(known)}")
    return given


def _items(given: Mapping[str, Any], key: str, where: str) -> Sequence[Any]:
    items = given.get(key)
    if not isinstance(items, list | tuple):
        raise ValueError(f"{where} needs a list of {key}, got {items!r}")
    return items


def _read_tree(
    node: object, read_leaf: Callable[[Mapping[str, Any], str], Any], side: str, keys: Keys
) -> Any:
    """Read a tree in which an object with a "type" key is a leaf."""
    check_depth(keys)
    where = f"{side} {path_name(keys)!r}"
    if isinstance(node, list | tuple):
        return tuple(_read_tree(item, read_leaf, side, (*keys, i)) for i, item in enumerate(node))
    if not isinstance(node, Mapping):
        raise ValueError(f"{where} must be an object or an array, got {node!r}")
    if "type" in node:
        return read_leaf(node, where)
    return {key: _read_tree(item, read_leaf, side, (*keys, key)) for key, item in node.items()}


def _leaf_type(
    data: Mapping[str, Any], kinds: dict[str, type], where: str
) -> tuple[type, dict[str, Any]]:
    """The class that a leaf's "type" names, and the leaf's other entries."""
    if not isinstance(data["type"], str) or data["type"] not in kinds:
        raise ValueError(f"{where}: type must be one of {list(kinds)}, got {data['type']!r}")
    return kinds[data["type"]], {key: value for key, value in data.items() if key != "type"}


def _read_part(item: object, where: str) -> ConcatPart:
    if isinstance(item, str):
        return item
    kind = State if isinstance(item, Mapping) and "role" in item else Constant
    part: State | Constant = _read(kind, item, where)
    return part


def _read(kind: type[Any], data: object, where: str) -> Any:
    """Construct a declaration of this class from a JSON object of its arguments."""
    names = [field.name for field in fields(kind)]
    given = known_entries(
        data, names + [_PER_AXIS[name] for name in names if name in _PER_AXIS], where
    )
    for name, per_axis in _PER_AXIS.items():
        if (values := given.pop(per_axis, None)) is not None:
            if given.get(name) is not None:
                raise ValueError(f"{where} takes {name} or {per_axis}, not both")
            given[name] = values
    for name, nested in (("encoding", CustomEncoding), ("post_rotate", Rotation)):
        if isinstance(given.get(name), Mapping) and kind is not Rotation:
            given[name] = _read(nested, given[name], where)
    try:
        return kind(**given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
