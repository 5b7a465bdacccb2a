"""The outcome of resolving an adapter: a plan and its advisories, or an error.

A plan is plain frozen data, with every choice made and nothing compiled. The only code that it
holds is the user's own, in `CustomPlan` and `Rewrite`. The Cython kernel reads the attributes of
`ImagePlan` and its parts by name.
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
    """A note on a conversion that loses or invents data.

    A "caution" marks data that is made up or unchecked; "info" marks a choice made for you.
    """

    severity: Literal["info", "caution"]
    message: str

    def __str__(self) -> str:
        return self.message


class AdvisoryLog(list[Advisory]):
    """Collects the advisories of one resolution, in order."""

    def info(self, message: str) -> None:
        self.append(Advisory("info", message))

    def caution(self, message: str) -> None:
        self.append(Advisory("caution", message))


@dataclass(frozen=True, slots=True)
class Placed:
    """Something at a path in the observation or in the payload."""

    keys: Keys

    @property
    def name(self) -> str:
        return path_name(self.keys)


@dataclass(frozen=True, slots=True)
class Camera(Placed):
    """An image leaf of the env's observation, as its tag and its space describe it."""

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
    """What is done along one axis of an image, in the order of the fields.

    `length` pixels are sliced from `start`, and the central `zoom` share of them is resized to
    `resized`. Of those, `keep` are taken after `skip`, and padded with `before` and `after` more.
    """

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
        """An axis that is left as it is."""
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
    """The steps from one camera's frames to one image input of the model."""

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
        """How many steps its stack of frames reaches over, the present one included."""
        return 1 - self.offsets[0]


@dataclass(frozen=True, slots=True)
class Vector(Placed):
    """An env leaf, flattened."""

    width: int


@dataclass(frozen=True, slots=True)
class Load:
    """Begins a piece with elements of an env leaf or, with no source, of the model's output.

    Until the model has given an output, its elements are `absent`.
    """

    source: Vector | None
    start: int
    count: int
    absent: float = 0.0


@dataclass(frozen=True, slots=True)
class Fill:
    """Begins a piece with `count` copies of a value."""

    value: float
    count: int


@dataclass(frozen=True, slots=True)
class Pick:
    """Keeps the elements at these indices, in this order. `labels` name them, for `describe`."""

    indices: tuple[int, ...] | range
    labels: tuple[str, ...] | None = None


@dataclass(frozen=True, slots=True)
class Rotate:
    """Converts a rotation from one encoding to another, and turns it by `post`."""

    source: str
    target: str
    post: Rotation | None = None


@dataclass(frozen=True, slots=True)
class Remap:
    """Maps each element linearly from its source range to its target range.

    Each side has a range for each element, or one for all. An element whose source has no width
    goes to the middle of its target.
    """

    sources: tuple[Range, ...]
    targets: tuple[Range, ...]


@dataclass(frozen=True, slots=True)
class Scale:
    """Multiplies by one number, or by one for each element."""

    by: float | tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Shift:
    """Adds one number, or one for each element."""

    by: float | tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Sign:
    """Replaces each element by a value that depends on its sign.

    `outputs` has the values for below zero, at it and above it, for each element or once for all.
    """

    outputs: tuple[tuple[float, float, float], ...]


@dataclass(frozen=True, slots=True)
class Clamp:
    """Clips every element to the bounds."""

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
    """The steps that make one vector input: its pieces end to end, then clipping and shaping."""

    pieces: tuple[Piece, ...]
    clip: Range | None
    padding: int
    dtype: str
    shape: tuple[int, ...]
    as_list: bool
    rewrites: tuple[Rewrite, ...]

    @property
    def sources(self) -> list[Vector | None]:
        """The env leaves that it reads, each once. None stands for the model's last output."""
        loads = (op for piece in self.pieces for op in piece.ops if isinstance(op, Load))
        return list(dict.fromkeys(load.source for load in loads))


@dataclass(frozen=True, slots=True, kw_only=True)
class TextPlan(Placed):
    """Where one text input comes from: an env leaf or, failing that, the fixed text `fill`."""

    role: str
    source: Placed | None
    fill: str | None
    as_list: bool


@dataclass(frozen=True, slots=True)
class CustomPlan(Placed):
    """An input that the user's function computes from the whole observation."""

    transform: ObsTransform


LeafPlan: TypeAlias = ImagePlan | StatePlan | TextPlan | CustomPlan


@dataclass(frozen=True, slots=True, kw_only=True)
class ActionPlan:
    """The steps from the model's output to the env's action, with a piece for each actuator."""

    model_width: int
    pieces: tuple[Piece, ...]
    clip: Range | None
    rewrites: tuple[Rewrite, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """All that an adapter does, to observations and to actions."""

    inputs: tuple[LeafPlan, ...]
    action: ActionPlan
    advisories: tuple[Advisory, ...]
