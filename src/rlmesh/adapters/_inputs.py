"""The inputs that a model may declare: images, state vectors, text and code of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from typing import Any, Final, Literal, TypeAlias

from rlmesh.adapters._declaration import (
    MAX_RENDER_SIDE,
    MAX_STACK,
    as_tuple,
    assign,
    freeze,
    is_int,
    is_number,
)
from rlmesh.adapters._vocabulary import (
    ROTATION_DIMS,
    CustomEncoding,
    FitMode,
    Frame,
    ImageLayout,
    Provenance,
    Range,
    Resample,
    Rotation,
    RotationEncoding,
    StackPad,
)

StackSpec: TypeAlias = int
ObsTransform: TypeAlias = Callable[[Mapping[str, Any]], Any]
# Options of a State that shape the finished vector, and so belong to the Concat around a part.
VECTOR_OPTIONS: Final = ("pad_to", "dtype", "reshape", "container", "clip")
_NOT_FOR_ACTIONS: Final = (
    *("encoding", "index", "range", "optional", "post_rotate"),
    *("scale", "offset", "frame", "provenance"),
)


@dataclass(frozen=True, slots=True)
class Image:
    """A camera input.

    The steps run in this order: turn and flip, JPEG round trip, crop, resize and fit, channel
    order, `normalize`, `mean` and `std`, dtype, layout, stack. `size` is short for a square
    `height` and `width`, and `stride` for evenly spaced `offsets`.
    """

    role: str
    height: int | None = None
    width: int | None = None
    layout: ImageLayout = "hwc"
    channels: int | None = None
    dtype: str = "uint8"
    normalize: bool | Range = False
    lead_dims: int = 0
    upside_down: bool = False
    resample: Resample = "bilinear"
    allow_upscale: bool = False
    fit: FitMode | Sequence[FitMode] | None = None
    optional: bool = False
    fill: int | None = None
    stack: StackSpec = 1
    size: InitVar[int | None] = None
    _: KW_ONLY
    crop: float | None = None
    crop_area: float | None = None
    crop_mode: Literal["zoom", "slice"] = "zoom"
    jpeg_quality: int | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    render: int | tuple[int, int] | None = None
    offsets: Sequence[int] | None = None
    stack_pad: StackPad = "first"
    part: str | None = None
    stride: InitVar[int | None] = None
    flip_vertical: bool = False
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None

    def __post_init__(self, size: int | None, stride: int | None) -> None:
        if size is not None:
            self._require(self.height is None and self.width is None, "size or height and width")
            assign(self, height=size, width=size)
        freeze(self)
        if stride is not None:
            self._require(self.offsets is None, "stride or offsets, not both")
            self._require(stride >= 1, f"a stride of at least 1, not {stride}")
            if self.stack <= MAX_STACK:  # a larger one is refused with the rest of the format
                assign(self, offsets=tuple(range((1 - self.stack) * stride, 1, stride)))
        if is_int(self.render):
            assign(self, render=(self.render, self.render))

        self._require(self.crop is None or self.crop_area is None, "crop or crop_area, not both")
        for share in (self.crop, self.crop_area):
            valid = share is None or (is_number(share) and 0 < share <= 1)
            self._require(valid, f"a crop or crop_area in (0, 1], not {share!r}")
        self._require(
            self.jpeg_quality is None or _counts_up_to(100, self.jpeg_quality),
            f"a jpeg_quality from 1 to 100, not {self.jpeg_quality!r}",
        )
        self._require(
            self.render is None
            or (_is_pair(self.render) and _counts_up_to(MAX_RENDER_SIDE, *self.render)),  # type: ignore[misc]
            f"a render size from 1 to {MAX_RENDER_SIDE}, not {self.render!r}",
        )
        self._require(self.fill is None or self.optional, "fill only with optional=True")
        self._require(
            isinstance(self.normalize, bool)
            or (_is_pair(self.normalize) and self.normalize[0] <= self.normalize[1]),
            f"a bool or a finite (low, high) for normalize, not {self.normalize!r}",
        )

    def _require(self, holds: bool, what: str) -> None:
        """Raise ValueError unless the condition holds. `what` says what an Image takes."""
        if not holds:
            raise ValueError(f"Image {self.role!r} takes {what}")


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and all(is_number(item) and math.isfinite(item) for item in value)
    )


def _counts_up_to(most: int, *values: object) -> bool:
    """Whether all the values are integers from 1 to `most`."""
    return all(is_int(value) and 1 <= value <= most for value in values)


def options_set(declaration: "State | Concat", names: Sequence[str]) -> list[str]:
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
        if self.post_rotate is not None and not set(as_tuple(self.encoding)) & set(ROTATION_DIMS):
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
    """The parts of a vector input, with each bare role as a State. A State is its own part."""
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
