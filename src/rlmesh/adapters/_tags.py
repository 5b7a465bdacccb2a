"""What an env says about the leaves of its observation."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from rlmesh.adapters._encodings import RotationEncoding
from rlmesh.adapters._freeze import assign, freeze, is_count
from rlmesh.adapters._roles import Frame, ImageLayout, Provenance, Range


@dataclass(frozen=True, slots=True)
class ImageTag:
    """A camera. `upside_down` is a half turn; `flip_vertical` means rows stored bottom first."""

    role: str
    layout: ImageLayout = "hwc"
    upside_down: bool = False
    _: KW_ONLY
    part: str | None = None
    flip_vertical: bool = False


@dataclass(frozen=True, slots=True)
class StateTag:
    """A leaf of numbers. Without `range`, uniform finite Box bounds serve as its range."""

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
        if not is_count(self.dim) or self.dim < 1:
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
    """A leaf whose values are strings."""

    role: str


@dataclass(frozen=True, slots=True)
class _LaterTag:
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
    """Two leaves of one kind that a model could not tell apart."""
    seen = set()
    for tag in tags:
        key = (tag.role, getattr(tag, "part", None), getattr(tag, "provenance", None))
        if tag.role is not None and key in seen:
            raise ValueError(
                f"role {tag.role!r} is declared twice; give each leaf its own part or provenance"
            )
        seen.add(key)
