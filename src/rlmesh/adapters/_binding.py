"""Binds a declaration to its counterpart on the other side, and reconciles the two.

The counterpart is found by role, part and provenance. States and actuators then share the checks of
conventions and labels, and the steps between orders, encodings and ranges. Throughout, `what` is
the declaration's name in messages.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias, TypeVar, get_args

import numpy as np

from rlmesh.adapters._declaration import as_tuple
from rlmesh.adapters._inputs import Image, State, Text
from rlmesh.adapters._offers import AnyTag, Offer, Offers, Ranges
from rlmesh.adapters._plan import (
    AdapterResolutionError,
    AdvisoryLog,
    Load,
    Op,
    Pick,
    Remap,
    Scale,
    Shift,
)
from rlmesh.adapters._tags import Actuator, Field, StateTag, TextTag
from rlmesh.adapters._vocabulary import (
    ROTATION_DIMS,
    CustomEncoding,
    EncodingChoice,
    Frame,
    Provenance,
    Range,
    Reference,
    known_encodings,
    role_name,
)

Consumer: TypeAlias = Image | State | Text | Actuator
"""A declaration that needs a counterpart: a model's input, or an env's actuator."""
VectorOffer: TypeAlias = Offer[StateTag | Field | Actuator, Load]
OfferT = TypeVar("OfferT", bound=Offer[AnyTag, object])
T = TypeVar("T")

_CONVENTIONS = {
    "frame": get_args(Frame),
    "reference": get_args(Reference),
    "provenance": get_args(Provenance),
}
DTYPES: Final = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_ROUND_TRIP_SAMPLES: Final = {
    "quat_xyzw": (0, 0, 0, 1),
    "quat_wxyz": (1, 0, 0, 0),
    "gravity_xyz": (0, 0, -1),
    "rot6d": (1, 0, 0, 0, 1, 0),
    "rot6d_rows": (1, 0, 0, 0, 1, 0),
    "rot6d_rowmajor": (1, 0, 0, 1, 0, 0),
}
_IDENTITY_MAP = (0.0, 1.0), (0.0, 1.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class ResolveContext:
    """What every model input is resolved against: the env's offers, and the caller's options."""

    offers: Offers
    notes: AdvisoryLog
    outputs: Sequence[Offer[Actuator, Load]] = ()
    """The model's own actuators."""
    instruction: str | None = None
    trust_entrypoints: bool = False
    check_inverse: bool = True
    substitute_camera: bool = True
    """Whether an env's only camera may stand in for one of another role."""

    def find_offer(
        self, what: str, declaration: Consumer, offers: Sequence[OfferT]
    ) -> OfferT | None:
        """As the function `find_offer`, but a role that only an unknown tag has is an error."""
        found = find_offer(what, declaration, offers, self.notes)
        if found is not None:
            return found
        for tag in self.offers.unknown:
            if tag.role == declaration.role:
                raise AdapterResolutionError(
                    f"{what} wants {declaration.role!r}, which the env tags with the unknown type "
                    f"{tag.type!r}; upgrade rlmesh on this side"
                )
        return None


def _part_of(declaration: Consumer | AnyTag) -> str | None:
    return None if isinstance(declaration, Text | TextTag) else declaration.part


def _provenance_of(declaration: Consumer | AnyTag) -> str | Sequence[str] | None:
    return declaration.provenance if isinstance(declaration, State | StateTag | Field) else None


def find_offer(
    what: str, declaration: Consumer, offers: Sequence[OfferT], notes: AdvisoryLog
) -> OfferT | None:
    """The offer with the declaration's role, part and provenance, or None.

    A declaration that names no part takes the role's only one. Any other ambiguity is an error.
    """
    part = _part_of(declaration)
    same_role = [offer for offer in offers if offer.tag.role == declaration.role]
    parts = list(dict.fromkeys(_part_of(offer.tag) for offer in same_role))
    if part is None and parts and None not in parts:
        if len(parts) > 1:
            raise AdapterResolutionError(
                f"{what} wants {declaration.role!r}, which is offered for the parts {parts}; "
                "choose one with part="
            )
        part = parts[0]
        notes.info(
            f"{what} names no part, and takes the only one of {declaration.role!r}: {part!r}"
        )
    found = [offer for offer in same_role if _part_of(offer.tag) == part]
    for provenance in as_tuple(_provenance_of(declaration)):
        for offer in found:
            if _provenance_of(offer.tag) == provenance:
                return offer
    if len(found) > 1:
        raise AdapterResolutionError(
            f"{what} wants {declaration.role!r}, which is offered with the provenances "
            f"{[_provenance_of(offer.tag) for offer in found]}; choose one with provenance="
        )
    return found[0] if found else None


def no_counterpart(
    what: str, declaration: Consumer, offers: Sequence[Offer[AnyTag, object]], kind: str, fix: str
) -> AdapterResolutionError:
    """The error for a declaration that nothing on offer fits. It lists what is on offer."""
    tags = [offer.tag for offer in offers if offer.tag.role is not None]
    names = dict.fromkeys(role_name(tag.role, _part_of(tag)) for tag in tags)
    wanted = role_name(declaration.role, _part_of(declaration))
    return AdapterResolutionError(
        f"{what} has no usable counterpart for {wanted}; "
        f"{kind} on offer: {', '.join(names) or 'none'}. {fix}"
    )


def check_conventions(
    what: str, model: State | Actuator, env: VectorOffer, notes: AdvisoryLog
) -> None:
    """Raise unless frames, references and provenances agree, as they are never converted."""
    for name, known in _CONVENTIONS.items():
        wanted, offered = as_tuple(getattr(model, name, None)), getattr(env.tag, name, None)
        if wanted and not set(wanted) & set(known):
            raise AdapterResolutionError(f"{what} has {name} {wanted[0]!r}; use one of {known}")
        if offered is not None and offered not in known:
            raise AdapterResolutionError(f"{env.what} has {name} {offered!r}; use one of {known}")
        choices = " or ".join(map(repr, wanted))
        if wanted and offered is None:
            notes.caution(f"{what} assumes {name} {choices}, which {env.what} does not confirm")
        elif wanted and offered not in wanted:
            raise AdapterResolutionError(
                f"{what} needs {name} {choices}, but {env.what} has {offered!r}; "
                "adapters do not convert these, so wrap the env or correct the declaration"
            )


def check_labels(what: str, labels: Sequence[str], other: VectorOffer) -> None:
    """Raise unless the other side has the same set of labels, in any order."""
    offered = other.tag.labels
    if offered is None or set(offered) != set(labels):
        raise AdapterResolutionError(
            f"{what} has the labels {list(labels)}, but {other.what} has "
            f"{list(offered) if offered else 'none'}; both must name the same set"
        )


def reorder(source: Sequence[str], target: Sequence[str]) -> list[Pick]:
    """The step from one order of labels to another. There is none if they are the same."""
    places = {label: index for index, label in enumerate(source)}
    if tuple(source) == tuple(target):
        return []
    return [Pick(tuple(places[label] for label in target), tuple(target))]


def encodings_of(what: str, encoding: EncodingChoice) -> list[str]:
    """As `known_encodings`, but it is an error if all that it names are unknown."""
    known = known_encodings(encoding)
    if encoding is not None and not known:
        raise AdapterResolutionError(
            f"{what} has the unknown encoding {encoding!r}; use one of {list(ROTATION_DIMS)}"
        )
    return known


def paired_encodings(
    what: str, encoding: EncodingChoice, env: VectorOffer
) -> tuple[str, str] | None:
    """The env's encoding and the model's, or None if neither side has one."""
    wanted, offered = encodings_of(what, encoding), encodings_of(env.what, env.tag.encoding)
    if bool(wanted) != bool(offered):
        raise AdapterResolutionError(
            f"{what} has encoding {wanted[0] if wanted else None!r}, but {env.what} has "
            f"{offered[0] if offered else None!r}; declare a rotation's encoding on both sides"
        )
    if not wanted:
        return None
    return offered[0], offered[0] if offered[0] in wanted else wanted[0]


def scale_and_offset(what: str, declaration: State | Actuator, width: int) -> list[Op]:
    """The steps for a declaration's `scale` and `offset`, checked against its width."""
    ops: list[Op] = []
    for name, op in (("scale", Scale), ("offset", Shift)):
        values = getattr(declaration, name)
        if isinstance(values, tuple) and len(values) != width:
            raise AdapterResolutionError(
                f"{what} has {len(values)} values for {name} but {width} elements; "
                "give one number, or one for each element"
            )
        if values is not None:
            ops.append(op(values))
    return ops


def check_custom_encoding(
    what: str, encoding: CustomEncoding, direction: str, check_inverse: bool
) -> None:
    """Raise unless the function for `direction`, "from_base" or "to_base", can be called.

    With `check_inverse`, an encoding that has both must also bring a sample rotation back
    unchanged.
    """
    what = f"custom encoding {encoding.name!r} of {what}"
    if not callable(getattr(encoding, direction)):
        raise AdapterResolutionError(
            f"{what} needs a callable {direction}, got {getattr(encoding, direction)!r}; code does "
            "not travel in JSON, so resolve where the model's spec is defined"
        )
    if not (check_inverse and callable(encoding.from_base) and callable(encoding.to_base)):
        return
    probe = np.array(_ROUND_TRIP_SAMPLES.get(encoding.base, (0.1, -0.2, 0.3)), float)
    back = np.asarray(encoding.to_base(np.asarray(encoding.from_base(probe.copy()))))
    if back.shape != probe.shape or not np.allclose(back, probe, atol=1e-5):
        raise AdapterResolutionError(
            f"{what} is not its own inverse: to_base(from_base({probe})) gives {back}; "
            "correct it, or pass check_inverse=False"
        )


def collapse_uniform(values: Iterable[T]) -> tuple[T, ...]:
    """A value for each element, or just one if they are all the same."""
    each = tuple(values)
    return each[:1] if len(set(each)) == 1 else each


def ranges_picked(ranges: Ranges, ops: Iterable[Op]) -> Ranges:
    """The ranges of the elements that `ops` keep, in their new order."""
    for op in ops:
        if isinstance(op, Pick) and len(ranges) > 1:
            ranges = collapse_uniform(ranges[index] for index in op.indices)
    return ranges


def remap(what: str, pairs: Iterable[tuple[Range | None, Range | None]]) -> list[Op]:
    """The step that maps each element from its first range to its second.

    An element that lacks either range is kept as it is.
    """
    each = [(old, new) if old and new else _IDENTITY_MAP for old, new in pairs]
    sources, targets = (
        collapse_uniform(old for old, _ in each),
        collapse_uniform(new for _, new in each),
    )
    with np.errstate(over="ignore", invalid="ignore"):
        widths = np.diff(np.array([*sources, *targets], np.float32)).ravel()
    usable = np.isfinite(widths)
    # An element that its bounds hold still is ordinary among others, but not as the whole source.
    usable[0] &= widths[0] > 0 or len(sources) > 1
    if not usable.all():
        index = int(usable.argmin())
        raise AdapterResolutionError(
            f"{what} cannot be mapped {'from' if index < len(sources) else 'to'} the range "
            f"{(*sources, *targets)[index]}, whose width is {widths[index]} in float32; "
            "correct that range, or declare none on the model's side"
        )
    return [] if sources == targets else [Remap(sources, targets)]


def unbounded_indices(ranges: Ranges) -> list[int]:
    """Which elements have no range, if only some have none."""
    return [index for index, one in enumerate(ranges) if one is None] if any(ranges) else []
