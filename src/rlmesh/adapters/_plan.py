"""A resolved adapter as plain frozen data: every choice made, and nothing compiled.

The only code that a plan holds is the user's own, in `CustomPlan` and `Rewrite`.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from rlmesh.adapters._declaration import Keys, path_name
from rlmesh.adapters._inputs import ObsTransform
from rlmesh.adapters._vocabulary import CustomEncoding, Range, Rotation


class AdapterResolutionError(ValueError):
    """An env's tags, its spaces and a model's spec do not fit together."""


@dataclass(frozen=True, slots=True)
class Advisory:
    """A "caution" marks data that is made up or unchecked; "info" marks a choice made for you."""

    severity: Literal["info", "caution"]
    message: str

    def __str__(self) -> str:
        return self.message


class Notes(list[Advisory]):
    def info(self, message: str) -> None:
        self.append(Advisory("info", message))

    def caution(self, message: str) -> None:
        self.append(Advisory("caution", message))


@dataclass(frozen=True, slots=True)
class Placed:
    """Something at a place in the observation or in the payload."""

    keys: Keys

    @property
    def name(self) -> str:
        return path_name(self.keys)


@dataclass(frozen=True, slots=True)
class Camera(Placed):
    role: str
    height: int
    width: int
    channels: int
    layout: str = "hwc"
    dtype: str = "uint8"
    bounds: Range | None = None

    @property
    def black_and_white(self) -> Range:
        """The floats that stand for levels 0 and 255. With no bounds, each frame is checked."""
        return self.bounds or (0.0, 1.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Axis:
    """One image axis: slice, zoom, resize, keep a part, pad."""

    start: int = 0
    length: int
    zoom: float = 1.0
    resized: int
    skip: int = 0
    keep: int
    before: int = 0
    after: int = 0

    @classmethod
    def whole(cls, length: int) -> "Axis":
        return cls(length=length, resized=length, keep=length)

    @property
    def size(self) -> int:
        return self.before + self.keep + self.after


@dataclass(frozen=True, slots=True, kw_only=True)
class Tone:
    """How uint8 levels become the model's numbers. `mean` and `std` come together."""

    normalize: Range | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    dtype: str = "uint8"
    layout: str = "hwc"


@dataclass(frozen=True, slots=True, kw_only=True)
class ImagePlan(Placed):
    camera: Camera
    blank: int | None = None  # the level of every pixel, when the env has no such camera
    flip_rows: bool = False
    flip_columns: bool = False
    jpeg_quality: int | None = None
    rows: Axis
    columns: Axis
    resample: str = "bilinear"
    swap_channels: bool = False
    tone: Tone = Tone()
    lead_dims: int = 0
    offsets: tuple[int, ...] = (0,)
    stack_pad: str = "first"

    @property
    def frame_shape(self) -> tuple[int, ...]:
        size, channels = (self.rows.size, self.columns.size), self.camera.channels
        frame = (channels, *size) if self.tone.layout == "chw" else (*size, channels)
        return (1,) * self.lead_dims + frame

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.offsets), *self.frame_shape) if self.span > 1 else self.frame_shape

    @property
    def span(self) -> int:
        return 1 - self.offsets[0]


@dataclass(frozen=True, slots=True)
class Vector(Placed):
    """An env leaf, flattened."""

    width: int


@dataclass(frozen=True, slots=True)
class Load:
    """Elements of an env leaf or, with no source, of the model's output (`absent` before one)."""

    source: Vector | None
    start: int
    count: int
    absent: float = 0.0


@dataclass(frozen=True, slots=True)
class Fill:
    value: float
    count: int


@dataclass(frozen=True, slots=True)
class Pick:
    indices: tuple[int, ...] | range
    labels: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class Rotate:
    source: str
    target: str
    post: Rotation | None = None


@dataclass(frozen=True, slots=True)
class Remap:
    """Each side has a range for each element, or one for all.

    An element whose source has no width goes to the middle of its target.
    """

    sources: tuple[Range, ...]
    targets: tuple[Range, ...]


@dataclass(frozen=True, slots=True)
class Scale:
    by: float | tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Shift:
    by: float | tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Sign:
    """The values emitted below zero, at it and above it: for each element, or once for all."""

    outputs: tuple[tuple[float, float, float], ...]


@dataclass(frozen=True, slots=True)
class Clamp:
    bounds: Range


Op: TypeAlias = Load | Fill | Pick | Rotate | Remap | Scale | Shift | Sign | Clamp


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive elements of a vector: a `Load` or a `Fill`, then what is done to it."""

    title: str
    width: int
    ops: tuple[Op, ...]


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A slice that a custom encoding rewrites in Python."""

    title: str
    start: int
    encoding: CustomEncoding


@dataclass(frozen=True, slots=True, kw_only=True)
class StatePlan(Placed):
    pieces: tuple[Piece, ...]
    clip: Range | None
    padding: int
    dtype: str
    shape: tuple[int, ...]
    as_list: bool
    rewrites: tuple[Rewrite, ...]

    @property
    def sources(self) -> list[Vector | None]:
        loads = (op for piece in self.pieces for op in piece.ops if isinstance(op, Load))
        return list(dict.fromkeys(load.source for load in loads))


@dataclass(frozen=True, slots=True, kw_only=True)
class TextPlan(Placed):
    role: str
    source: Placed | None
    fill: str | None
    as_list: bool


@dataclass(frozen=True, slots=True)
class CustomPlan(Placed):
    transform: ObsTransform


LeafPlan: TypeAlias = ImagePlan | StatePlan | TextPlan | CustomPlan


@dataclass(frozen=True, slots=True, kw_only=True)
class ActionPlan:
    model_width: int
    pieces: tuple[Piece, ...]
    clip: Range | None
    rewrites: tuple[Rewrite, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    inputs: tuple[LeafPlan, ...]
    action: ActionPlan
    advisories: tuple[Advisory, ...]
