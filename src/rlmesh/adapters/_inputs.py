"""The inputs of a model other than images: state vectors, text and code of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Final, Literal, TypeAlias

from rlmesh.adapters._encodings import ROTATION_DIMS, CustomEncoding, Rotation, RotationEncoding
from rlmesh.adapters._freeze import assign, freeze, is_number, listed
from rlmesh.adapters._image_input import Image
from rlmesh.adapters._roles import Frame, Provenance, Range

ObsTransform: TypeAlias = Callable[[Mapping[str, Any]], Any]

# Options of a State that shape the finished vector, and so belong to the Concat around a part.
VECTOR_OPTIONS: Final = ("pad_to", "dtype", "reshape", "container", "clip")
_NOT_FOR_ACTIONS: Final = (
    *("encoding", "index", "range", "optional", "post_rotate"),
    *("scale", "offset", "frame", "provenance"),
)


def options_set(declaration: Any, names: Sequence[str]) -> list[str]:
    """Those of `names` that do not have their defaults."""
    chosen = (field for field in fields(declaration) if field.name in names)
    return [field.name for field in chosen if getattr(declaration, field.name) != field.default]


@dataclass(frozen=True, slots=True)
class State:
    """A vector input from one role, or one part of a `Concat`.

    The steps run in this order: `labels`, `encoding` and `post_rotate`, `index` or `dim`, `range`,
    `scale` and `offset`; then `clip`, `pad_to`, `dtype` and `reshape`.
    """

    role: str
    encoding: RotationEncoding | Sequence[RotationEncoding] | CustomEncoding | None = None
    dim: int | None = None
    index: int | None = None
    optional: bool = False
    range: Range | None = None
    pad_to: int | None = None
    dtype: str = "float32"
    reshape: Sequence[int] | None = None
    container: Literal["array", "list"] = "array"
    _: KW_ONLY
    fill: float = 0.0
    post_rotate: Rotation | None = None
    scale: float | Sequence[float] | None = None
    offset: float | Sequence[float] | None = None
    frame: Frame | None = None
    provenance: Provenance | Sequence[Provenance] | None = None
    part: str | None = None
    labels: Sequence[str] | None = None
    source: Literal["observation", "action"] = "observation"
    clip: Range | None = None

    def __post_init__(self) -> None:
        freeze(self)
        what = f"State {self.role!r}"
        if is_number(self.fill):
            assign(self, fill=float(self.fill))
        if self.index is not None and (self.dim is not None or self.labels is not None):
            raise ValueError(f"{what} takes index, or dim and labels, not both")
        if self.source == "action":
            if extra := options_set(self, _NOT_FOR_ACTIONS):
                raise ValueError(f"{what} reads the model's raw action, so cannot take {extra}")
        elif self.source != "observation":
            raise ValueError(f'{what} needs source "observation" or "action", got {self.source!r}')
        elif self.fill and not self.optional:
            raise ValueError(f"{what} would never use its fill; pass optional=True")
        if self.post_rotate is not None and not set(listed(self.encoding)) & set(ROTATION_DIMS):
            raise ValueError(f"{what} needs a built-in encoding to take post_rotate")


def Previous(role: str, *, part: str | None = None, fill: float = 0.0) -> State:
    """The model's own raw output for an actuator on the last step; `fill` on the first."""
    return State(role, part=part, fill=fill, source="action")


@dataclass(frozen=True, slots=True, kw_only=True)
class Constant:
    """`dim` copies of `fill` within a `Concat`."""

    dim: int = 1
    fill: float = 0.0

    def __post_init__(self) -> None:
        freeze(self)
        if is_number(self.fill):
            assign(self, fill=float(self.fill))


ConcatPart: TypeAlias = str | State | Constant


@dataclass(frozen=True, slots=True, init=False)
class Concat:
    """A vector input made of roles, States and Constants, end to end."""

    parts: tuple[ConcatPart, ...]
    pad_to: int | None = None
    dtype: str = "float32"
    reshape: Sequence[int] | None = None
    container: Literal["array", "list"] = "array"
    clip: Range | None = None

    def __init__(
        self,
        *parts: ConcatPart,
        pad_to: int | None = None,
        dtype: str = "float32",
        reshape: Sequence[int] | None = None,
        container: Literal["array", "list"] = "array",
        clip: Range | None = None,
    ) -> None:
        for part in parts:
            if not isinstance(part, ConcatPart):
                raise TypeError(f"a Concat takes roles, States and Constants, got {part!r}")
            if isinstance(part, State) and (extra := options_set(part, VECTOR_OPTIONS)):
                raise ValueError(f"set {extra} on the Concat, not on its part {part.role!r}")
        if all(isinstance(part, Constant) for part in parts):
            raise ValueError("a Concat needs at least one part that is not a Constant")
        assign(self, parts=parts, pad_to=pad_to, dtype=dtype, reshape=reshape)
        assign(self, container=container, clip=clip)
        freeze(self)


def parts_of(leaf: State | Concat) -> list[State | Constant]:
    parts = leaf.parts if isinstance(leaf, Concat) else (leaf,)
    return [State(part) if isinstance(part, str) else part for part in parts]


@dataclass(frozen=True, slots=True)
class Text:
    """A string input. `fill` stands in when the env has none."""

    role: str
    container: Literal["str", "list"] = "str"
    fill: str | None = None


@dataclass(frozen=True, slots=True)
class Custom:
    """An input computed from the whole observation, by a callable or a "module:callable"."""

    transform: ObsTransform | None = None
    entrypoint: str | None = None

    def __post_init__(self) -> None:
        if (self.transform is None) == (self.entrypoint is None):
            raise ValueError("Custom takes exactly one of transform and entrypoint")


ModelLeaf: TypeAlias = Image | State | Concat | Text | Custom
InputNode: TypeAlias = "ModelLeaf | Mapping[str, InputNode] | tuple[InputNode, ...]"
