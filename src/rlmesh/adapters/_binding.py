"""Finds the counterpart of a declaration by role, part and provenance, and checks the pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from rlmesh.adapters._actions import Actuator
from rlmesh.adapters._errors import AdapterResolutionError, Notes
from rlmesh.adapters._freeze import listed
from rlmesh.adapters._offers import Offer, Offers
from rlmesh.adapters._plan import Load, Pick
from rlmesh.adapters._roles import Frame, Provenance, Reference, role_name

Found = TypeVar("Found", bound=Offer[Any, Any])

_CONVENTIONS = {
    "frame": get_args(Frame),
    "reference": get_args(Reference),
    "provenance": get_args(Provenance),
}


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
