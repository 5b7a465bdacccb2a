"""The layout of an action vector. Envs and models describe theirs in the same terms."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields

from rlmesh.adapters._encodings import CustomEncoding, RotationEncoding
from rlmesh.adapters._freeze import assign, freeze, is_count, is_number
from rlmesh.adapters._roles import Frame, Range, Reference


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
        if not is_count(self.dim) or self.dim < 1:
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
