"""Finds the counterpart of a declaration by role, part and provenance, and checks the pair."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar, get_args

import numpy as np

from rlmesh.adapters._declaration import listed
from rlmesh.adapters._inputs import State
from rlmesh.adapters._offers import Offer, Offers, Ranges
from rlmesh.adapters._plan import AdapterResolutionError, Load, Notes, Op, Pick, Remap, Scale, Shift
from rlmesh.adapters._tags import Actuator
from rlmesh.adapters._vocabulary import (
    ROTATION_DIMS,
    CustomEncoding,
    Frame,
    Provenance,
    Range,
    Reference,
    known_encodings,
    role_name,
)

Found = TypeVar("Found", bound=Offer[Any, Any])
_CONVENTIONS = {
    "frame": get_args(Frame),
    "reference": get_args(Reference),
    "provenance": get_args(Provenance),
}
DTYPES: Final = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_PROBES: Final = {
    "quat_xyzw": (0, 0, 0, 1),
    "quat_wxyz": (1, 0, 0, 0),
    "gravity_xyz": (0, 0, -1),
    "rot6d": (1, 0, 0, 0, 1, 0),
    "rot6d_rows": (1, 0, 0, 0, 1, 0),
    "rot6d_rowmajor": (1, 0, 0, 1, 0, 0),
}
T = TypeVar("T")
_AS_IT_IS = (0.0, 1.0), (0.0, 1.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """What every model input is resolved against."""

    offers: Offers
    notes: Notes
    outputs: Sequence[Offer[Actuator, Load]] = ()
    instruction: str | None = None
    trust_entrypoints: bool = False
    check_inverse: bool = True
    substitute_camera: bool = True

    def find(self, what: str, seeker: Any, offers: Sequence[Found]) -> Found | None:
        found = find(what, seeker, offers, self.notes)
        if found is not None:
            return found
        for tag in self.offers.later:
            if tag.role == seeker.role:
                raise AdapterResolutionError(
                    f"{what} wants {seeker.role!r}, which the env tags with the unknown type "
                    f"{tag.type!r}; upgrade rlmesh on this side"
                )
        return None


def find(what: str, seeker: Any, offers: Sequence[Found], notes: Notes) -> Found | None:
    part = getattr(seeker, "part", None)
    same_role = [offer for offer in offers if offer.tag.role == seeker.role]
    parts = list(dict.fromkeys(getattr(offer.tag, "part", None) for offer in same_role))
    if part is None and parts and None not in parts:
        if len(parts) > 1:
            raise AdapterResolutionError(
                f"{what} wants {seeker.role!r}, which is offered for the parts {parts}; "
                "choose one with part="
            )
        part = parts[0]
        notes.info(f"{what} names no part, and takes the only one of {seeker.role!r}: {part!r}")
    found = [offer for offer in same_role if getattr(offer.tag, "part", None) == part]
    for provenance in listed(getattr(seeker, "provenance", None)):
        for offer in found:
            if offer.tag.provenance == provenance:
                return offer
    if len(found) > 1:
        raise AdapterResolutionError(
            f"{what} wants {seeker.role!r}, which is offered with the provenances "
            f"{[offer.tag.provenance for offer in found]}; choose one with provenance="
        )
    return found[0] if found else None


def no_counterpart(
    what: str, seeker: Any, offers: Sequence[Offer[Any, Any]], kind: str, fix: str
) -> AdapterResolutionError:
    tags = [offer.tag for offer in offers if offer.tag.role is not None]
    names = dict.fromkeys(role_name(tag.role, getattr(tag, "part", None)) for tag in tags)
    wanted = role_name(seeker.role, getattr(seeker, "part", None))
    return AdapterResolutionError(
        f"{what} has no usable counterpart for {wanted}; "
        f"{kind} on offer: {', '.join(names) or 'none'}. {fix}"
    )


def check_conventions(what: str, model: Any, env: Offer[Any, Any], notes: Notes) -> None:
    """Frames, references and provenances are never converted, so they have to agree."""
    for name, known in _CONVENTIONS.items():
        wanted, offered = listed(getattr(model, name, None)), getattr(env.tag, name, None)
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


def check_labels(what: str, labels: Sequence[str], other: Offer[Any, Any]) -> None:
    offered = other.tag.labels
    if offered is None or set(offered) != set(labels):
        raise AdapterResolutionError(
            f"{what} has the labels {list(labels)}, but {other.what} has "
            f"{list(offered) if offered else 'none'}; both must name the same set"
        )


def reorder(source: Sequence[str], target: Sequence[str]) -> list[Pick]:
    places = {label: index for index, label in enumerate(source)}
    if tuple(source) == tuple(target):
        return []
    return [Pick(tuple(places[label] for label in target), tuple(target))]


def encodings_of(what: str, encoding: Any) -> list[str]:
    known = known_encodings(encoding)
    if encoding is not None and not known:
        raise AdapterResolutionError(
            f"{what} has the unknown encoding {encoding!r}; use one of {list(ROTATION_DIMS)}"
        )
    return known


def paired_encodings(what: str, encoding: Any, env: Offer[Any, Any]) -> tuple[str, str] | None:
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


def check_custom(what: str, encoding: CustomEncoding, arm: str, check_inverse: bool) -> None:
    what = f"custom encoding {encoding.name!r} of {what}"
    if not callable(getattr(encoding, arm)):
        raise AdapterResolutionError(
            f"{what} needs a callable {arm}, got {getattr(encoding, arm)!r}; code does not travel "
            "in JSON, so resolve where the model's spec is defined"
        )
    if not (check_inverse and callable(encoding.from_base) and callable(encoding.to_base)):
        return
    probe = np.array(_PROBES.get(encoding.base, (0.1, -0.2, 0.3)), float)
    back = np.asarray(encoding.to_base(np.asarray(encoding.from_base(probe.copy()))))
    if back.shape != probe.shape or not np.allclose(back, probe, atol=1e-5):
        raise AdapterResolutionError(
            f"{what} is not its own inverse: to_base(from_base({probe})) gives {back}; "
            "correct it, or pass check_inverse=False"
        )


def collapsed(values: Iterable[T]) -> tuple[T, ...]:
    """A value for each element, or just one if they are all the same."""
    each = tuple(values)
    return each[:1] if len(set(each)) == 1 else each


def picked(ranges: Ranges, ops: Iterable[Op]) -> Ranges:
    """The ranges of the elements that `ops` keep, in their new order."""
    for op in ops:
        if isinstance(op, Pick) and len(ranges) > 1:
            ranges = collapsed(ranges[index] for index in op.indices)
    return ranges


def remap(what: str, pairs: Iterable[tuple[Range | None, Range | None]]) -> list[Op]:
    """Maps each element from its first range to its second. One that lacks either is kept."""
    each = [(old, new) if old and new else _AS_IT_IS for old, new in pairs]
    sources, targets = collapsed(old for old, _ in each), collapsed(new for _, new in each)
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


def lacking(ranges: Ranges) -> list[int]:
    """Which elements have no range, if only some have none."""
    return [index for index, one in enumerate(ranges) if one is None] if any(ranges) else []
