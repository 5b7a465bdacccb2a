"""What an env offers to a model: its tags, checked against its spaces and located in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlmesh.adapters._declaration import MAX_VECTOR_WIDTH, Keys, path_name
from rlmesh.adapters._plan import (
    AdapterResolutionError,
    AdvisoryLog,
    Camera,
    Load,
    Placed,
    Vector,
)
from rlmesh.adapters._tags import (
    Action,
    Actuator,
    Field,
    ImageTag,
    ObsNode,
    Split,
    StateTag,
    TextTag,
    _UnknownTag,
)
from rlmesh.adapters._vocabulary import (
    ROLE_WIDTHS,
    ROTATION_DIMS,
    CustomEncoding,
    Range,
    is_ad_hoc,
    known_encodings,
    role_name,
)

AnyTag: TypeAlias = ImageTag | StateTag | Field | TextTag | Actuator
Tag = TypeVar("Tag", bound=AnyTag, covariant=True)
Source = TypeVar("Source", covariant=True)

_NUMERIC_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_CONTAINER_SPACES = (spaces.Dict, spaces.Tuple, spaces.Sequence, spaces.Graph, spaces.OneOf)

Ranges: TypeAlias = Sequence[Range | None]
"""A range for each element, or a single one for them all. None stands for no range."""


@dataclass(frozen=True, slots=True)
class Offer(Generic[Tag, Source]):
    """A tag, where its values are found, and their ranges if the env gives any.

    A model's own actuators are offers too, to the env's actuators and to `Previous`.
    """

    what: str
    """Its name in messages, such as "env leaf 'wrist'"."""
    tag: Tag
    source: Source
    ranges: Ranges = (None,)


@dataclass(frozen=True, slots=True)
class Offers:
    """All that an env's observation offers, by kind."""

    images: list[Offer[ImageTag, Camera]] = field(default_factory=list)
    states: list[Offer[StateTag | Field, Load]] = field(default_factory=list)
    texts: list[Offer[TextTag, Placed]] = field(default_factory=list)
    unknown: list[_UnknownTag] = field(default_factory=list)
    """Tags of types from a later release. They are an error only if a model wants one."""

    def all(self) -> list[Offer[ImageTag | StateTag | Field | TextTag, object]]:
        return [*self.images, *self.states, *self.texts]


def observation_offers(tree: ObsNode, space: spaces.Space[Any], notes: AdvisoryLog) -> Offers:
    """Check an env's observation tags against its space, and list what they offer."""
    offers = Offers()
    for keys, tag, leaf_space in _zip_with_space(tree, space, ()):
        what = f"env leaf {path_name(keys)!r}"
        if isinstance(tag, _UnknownTag):
            notes.info(f"{what} has a tag of unknown type {tag.type!r}, and is ignored")
            offers.unknown.append(tag)
        elif isinstance(tag, ImageTag):
            offers.images.append(Offer(what, tag, _camera(what, keys, tag, leaf_space, notes)))
        elif isinstance(tag, TextTag):
            # Envs also bring string spaces of their own, such as MiniGrid's missions.
            if isinstance(leaf_space, _NUMERIC_SPACES + _CONTAINER_SPACES):
                raise _wrong_space(what, "text", "a Text space", leaf_space)
            offers.texts.append(Offer(what, tag, Placed(keys)))
        else:
            offers.states.extend(_states(what, keys, tag, leaf_space))
    for offer in offers.all():
        assert offer.tag.role is not None  # a Field without one is not offered
        if offer.tag.role.startswith("action/"):
            raise AdapterResolutionError(
                f"{offer.what} has the action role {offer.tag.role!r}; give it an observation "
                "role, or let the model read its last action with Previous"
            )
        _note_ad_hoc(offer.what, offer.tag.role, notes)
    return offers


def env_actuator_offers(
    action: Action, space: spaces.Space[Any], notes: AdvisoryLog
) -> list[Offer[Actuator, Load]]:
    """Check an env's action tags against its space, and give each actuator its ranges."""
    if not isinstance(space, spaces.Box) or math.prod(space.shape) != action.dim:
        raise AdapterResolutionError(
            f"the env's action tags need a Box of {action.dim} elements, but its action space is "
            f"{_space_name(space)}; make the actuators' dims add up to the size of a Box"
        )
    offers = []
    for offer in actuator_offers(action, "env"):
        if isinstance(offer.tag.encoding, CustomEncoding):
            raise AdapterResolutionError(
                f"{offer.what} cannot have a CustomEncoding; only models can"
            )
        if offer.tag.role is not None:
            _note_ad_hoc(offer.what, offer.tag.role, notes)
        ranges = _env_ranges(offer.what, offer.tag.range, space, offer.source)
        offers.append(Offer(offer.what, offer.tag, offer.source, ranges))
    return offers


def actuator_offers(action: Action, side: str) -> Iterator[Offer[Actuator, Load]]:
    """Each actuator with its place in the vector. `side` is "env" or "model", for messages."""
    if action.dim > MAX_VECTOR_WIDTH:
        raise AdapterResolutionError(
            f"the {side}'s action has {action.dim} elements; the limit is {MAX_VECTOR_WIDTH}"
        )
    start = 0
    for actuator in action.components:
        what = f"{side} actuator {role_name(actuator.role, actuator.part)}"
        _check_width(what, actuator, actuator.dim)
        yield Offer(what, actuator, Load(None, start, actuator.dim))
        start += actuator.dim


def _zip_with_space(
    node: object, space: spaces.Space[Any], keys: Keys
) -> Iterator[tuple[Keys, Any, spaces.Space[Any]]]:
    """Each tag of the tree, with its path and the part of the space that it describes."""
    what = f"env observation {path_name(keys)!r}"
    if isinstance(node, dict):
        if not isinstance(space, spaces.Dict):
            raise _wrong_space(what, "a dict", "a Dict space", space)
        for key, child in node.items():
            if key not in space.spaces:
                raise AdapterResolutionError(
                    f"{what} has a tag for {key!r}, but its space has the keys {list(space.spaces)}"
                )
            yield from _zip_with_space(child, space[key], (*keys, key))
    elif isinstance(node, tuple):
        if not isinstance(space, spaces.Tuple) or len(space) != len(node):
            raise _wrong_space(what, "a tuple", f"a Tuple space of {len(node)}", space)
        for index, child in enumerate(node):
            yield from _zip_with_space(child, space[index], (*keys, index))
    else:
        yield keys, node, space


def _camera(
    what: str, keys: Keys, tag: ImageTag, space: spaces.Space[Any], notes: AdvisoryLog
) -> Camera:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or 0 in space.shape:
        raise _wrong_space(what, "an image", "a 3-D Box (with one channel for grey)", space)
    first, middle, last = map(int, space.shape)
    shape = (middle, last, first) if tag.layout == "chw" else (first, middle, last)
    if shape[2] > 4 >= (last if tag.layout == "chw" else first):
        other = "hwc" if tag.layout == "chw" else "chw"
        notes.info(
            f"{what} has {shape[2]} channels as {tag.layout} {space.shape}; "
            f"should its tag say layout={other!r}?"
        )
    return Camera(
        keys, tag.role, *shape, tag.layout, np.dtype(space.dtype).name, _shared_bounds(space)
    )


def _states(
    what: str, keys: Keys, tag: StateTag | Split, space: spaces.Space[Any]
) -> Iterator[Offer[StateTag | Field, Load]]:
    """An offer for a state leaf, or for each field of a Split that has a role."""
    if not isinstance(space, _NUMERIC_SPACES):
        raise _wrong_space(what, "state", "a Box, Discrete, MultiBinary or MultiDiscrete", space)
    vector = Vector(keys, int(math.prod(space.shape or ())))
    members: list[tuple[StateTag | Field, int]]
    members = [(f, f.dim) for f in tag.fields] if isinstance(tag, Split) else [(tag, vector.width)]
    if (total := sum(width for _, width in members)) != vector.width:
        raise AdapterResolutionError(
            f"the fields of {what} add up to {total} elements, but its space has {vector.width}; "
            "cover the rest with a Field that has no role"
        )
    start = 0
    for member, width in members:
        if member.role is not None:
            name = f"{what}[{start}:{start + width}]" if isinstance(tag, Split) else what
            _check_width(name, member, width)
            load = Load(vector, start, width)
            yield Offer(name, member, load, _env_ranges(name, member.range, space, load))
        start += width


def _check_width(what: str, tag: StateTag | Field | Actuator, width: int) -> None:
    """Raise unless the role, the encoding and the labels all agree with this width."""
    needs = {f"role {tag.role!r}": ROLE_WIDTHS.get(tag.role or "", width)}
    if encodings := known_encodings(tag.encoding):
        needs[f"encoding {encodings[0]!r}"] = ROTATION_DIMS[encodings[0]]
    if tag.labels is not None:
        needs["list of labels"] = len(tag.labels)
    for reason, needed in needs.items():
        if needed != width:
            raise AdapterResolutionError(
                f"{what} has {width} elements, but its {reason} has {needed}"
            )


def _env_ranges(what: str, declared: Range | None, space: spaces.Space[Any], load: Load) -> Ranges:
    """The declared range, which must agree with uniform bounds, or else the space's bounds."""
    bounds = _element_bounds(space, slice(load.start, load.start + load.count))
    if declared is not None and len(bounds) == 1 and bounds[0] is not None:
        pairs = zip(declared, bounds[0], strict=True)
        if not all(math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-6) for a, b in pairs):
            raise AdapterResolutionError(
                f"{what} declares range {declared}, but its space has bounds {bounds[0]}; "
                "correct one, or leave the range out"
            )
    return (declared,) if declared else bounds


def _note_ad_hoc(what: str, role: str, notes: AdvisoryLog) -> None:
    if is_ad_hoc(role):
        notes.info(f"{what} has the unregistered role {role!r}; a role of your own can begin 'x/'")


def _wrong_space(
    what: str, tagged: str, needed: str, space: spaces.Space[Any]
) -> AdapterResolutionError:
    return AdapterResolutionError(
        f"{what} is tagged as {tagged}, which needs {needed}, but its space is {_space_name(space)}"
    )


def _space_name(space: spaces.Space[Any]) -> str:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return f"a {type(space).__name__} of {len(space)}"
    shape = getattr(space, "shape", None)
    return f"{type(space).__name__}{shape or ''}"


def _element_bounds(space: spaces.Space[Any], elements: slice) -> Ranges:
    """The finite bounds that a Box gives to each of these elements."""
    if not isinstance(space, spaces.Box):
        return (None,)
    low, high = space.low.ravel()[elements], space.high.ravel()[elements]
    return (
        _finite_ranges(low[:1], high[:1]) if _is_uniform(low, high) else _finite_ranges(low, high)
    )


def _shared_bounds(box: spaces.Box) -> Range | None:
    """The finite bounds that all the elements of a Box have in common."""
    low, high = box.low.ravel(), box.high.ravel()
    return _finite_ranges(low[:1], high[:1])[0] if _is_uniform(low, high) else None


def _is_uniform(low: NDArray[Any], high: NDArray[Any]) -> bool:
    return bool((low == low[:1]).all() and (high == high[:1]).all())


def _finite_ranges(low: NDArray[Any], high: NDArray[Any]) -> Ranges:
    finite = _is_bound(low) & _is_bound(high)
    if not finite.any():
        return (None,)
    pairs = zip(low.astype(float).tolist(), high.astype(float).tolist(), strict=True)
    return [pair if is_finite else None for pair, is_finite in zip(pairs, finite, strict=True)]


def _is_bound(ends: NDArray[Any]) -> NDArray[np.bool_]:
    """Which ends are real bounds.

    Envs often write "no bound" as the largest number, and float32's even in a float64 Box.
    """
    largest = float(np.finfo(np.float16 if ends.dtype == np.float16 else np.float32).max)
    if ends.dtype.kind in "iu" and ends.itemsize >= 4:
        largest = float(np.iinfo(ends.dtype).max)
    sizes: NDArray[np.float64] = np.abs(ends.astype(float))
    return sizes < largest
