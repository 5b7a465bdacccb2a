"""The tags that say what an env's observation means, and the layout of an action vector.

Envs and models describe their actions in the same terms.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TypeAlias

from rlmesh.adapters._declaration import assign, freeze, is_int, is_number
from rlmesh.adapters._vocabulary import (
    CustomEncoding,
    Frame,
    ImageLayout,
    Provenance,
    Range,
    Reference,
    RotationEncoding,
)


@dataclass(frozen=True, slots=True)
class ImageTag:
    """Marks a leaf as a camera's frames.

    `upside_down` means a half turn, and `flip_vertical` that rows are stored bottom first.
    """

    role: str
    layout: ImageLayout = "hwc"
    upside_down: bool = False
    _: KW_ONLY
    part: str | None = None
    flip_vertical: bool = False


@dataclass(frozen=True, slots=True)
class StateTag:
    """Marks a leaf as numbers. Without `range`, uniform finite Box bounds serve as its range."""

    role: str
    encoding: RotationEncoding | Sequence[RotationEncoding] | None = None
    range: Range | None = None
    _: KW_ONLY
    frame: Frame | None = None
    provenance: Provenance | None = None
    part: str | None = None
    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        freeze(self)


@dataclass(frozen=True, slots=True)
class Field:
    """The next `dim` elements of a `Split`. One without a role is skipped."""

    role: str | None = None
    dim: int = 0
    encoding: RotationEncoding | Sequence[RotationEncoding] | None = None
    range: Range | None = None
    _: KW_ONLY
    frame: Frame | None = None
    provenance: Provenance | None = None
    part: str | None = None
    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        freeze(self)
        if not is_int(self.dim) or self.dim < 1:
            raise ValueError(f"Field {self.role!r} needs a dim of at least 1, got {self.dim!r}")


@dataclass(frozen=True, slots=True, init=False)
class Split:
    """Cuts one flattened leaf into consecutive fields."""

    fields: tuple[Field, ...]

    def __init__(self, *fields: Field) -> None:
        if not fields:
            raise ValueError("a Split needs at least one Field")
        if not all(isinstance(field, Field) for field in fields):
            raise TypeError(f"a Split takes Fields, got {fields!r}")
        refuse_repeats(fields)
        assign(self, fields=fields)


@dataclass(frozen=True, slots=True)
class TextTag:
    """Marks a leaf as a string."""

    role: str


@dataclass(frozen=True, slots=True)
class _UnknownTag:
    """A tag of a type that this release does not know, met in a served contract."""

    type: str
    role: str | None


@dataclass(frozen=True, slots=True)
class ObservationRoles:
    """An env's roles by kind, in declaration order."""

    images: tuple[str, ...] = ()
    states: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()


ObsLeaf: TypeAlias = ImageTag | StateTag | Split | TextTag


ObsNode: TypeAlias = "ObsLeaf | Mapping[str, ObsNode] | tuple[ObsNode, ...]"


def refuse_repeats(tags: Sequence[ImageTag | StateTag | Field | TextTag]) -> None:
    """Raise ValueError if a model could not tell two of these leaves of one kind apart."""
    seen = set()
    for tag in tags:
        part = None if isinstance(tag, TextTag) else tag.part
        key = tag.role, part, tag.provenance if isinstance(tag, StateTag | Field) else None
        if tag.role is not None and key in seen:
            raise ValueError(
                f"role {tag.role!r} is declared twice; give each leaf its own part or provenance"
            )
        seen.add(key)


@dataclass(frozen=True, slots=True)
class Actuator:
    """The next `dim` elements of an action. Without a role, an env gets `fill` there."""

    role: str | None = None
    dim: int = 0
    encoding: RotationEncoding | CustomEncoding | None = None
    range: Range | None = None
    binary: bool = False
    scale: float | Sequence[float] | None = None
    invert: bool = False
    threshold: float | None = None
    clip: bool = False
    fill: float = 0.0
    optional: bool = False
    _: KW_ONLY
    frame: Frame | None = None
    reference: Reference | None = None
    part: str | None = None
    offset: float | Sequence[float] | None = None
    labels: Sequence[str] | None = None

    def __post_init__(self) -> None:
        freeze(self)
        what = f"Actuator {self.role!r}"
        if not is_int(self.dim) or self.dim < 1:
            raise ValueError(f"{what} needs a dim of at least 1, got {self.dim!r}")
        if not is_number(self.fill):
            raise ValueError(f"{what} needs one number for fill, got {self.fill!r}")
        assign(self, fill=float(self.fill))
        if self.role is None:
            extra = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
            if set(extra) - {"dim", "fill"}:
                raise ValueError(f"an Actuator without a role takes only dim and fill, got {extra}")
        elif self.fill and not self.optional:
            raise ValueError(f"{what} would never use its fill; pass optional=True")
        if self.clip and self.range is None:
            raise ValueError(f"{what} needs a range to clip to")
        if isinstance(self.encoding, CustomEncoding) and self.encoding.width != self.dim:
            raise ValueError(f"{what} has dim={self.dim}, its encoding {self.encoding.width}")


@dataclass(frozen=True, slots=True, init=False)
class Action:
    """Actuators in the order of the vector. An env's `clip` bounds the whole of it."""

    components: tuple[Actuator, ...]
    clip: Range | None = None

    def __init__(self, *components: Actuator, clip: Range | None = None) -> None:
        if not components:
            raise ValueError("an Action needs at least one Actuator")
        if not all(isinstance(component, Actuator) for component in components):
            raise TypeError(f"an Action takes Actuators, got {components!r}")
        assign(self, components=components, clip=clip)
        freeze(self)

    @property
    def dim(self) -> int:
        return sum(component.dim for component in self.components)
