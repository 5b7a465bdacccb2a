"""How a model wants a camera's frames."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Literal, TypeAlias

from rlmesh.adapters import _limits
from rlmesh.adapters._freeze import assign, freeze, is_count, is_number
from rlmesh.adapters._roles import FitMode, ImageLayout, Range, Resample, StackPad

StackSpec: TypeAlias = int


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
            if self.stack <= _limits.STACK:  # a larger one is refused with the rest of the format
                assign(self, offsets=tuple(range((1 - self.stack) * stride, 1, stride)))
        if is_count(self.render):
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
            or (_is_pair(self.render) and _counts_up_to(_limits.RENDER_SIDE, *self.render)),  # type: ignore[misc]
            f"a render size from 1 to {_limits.RENDER_SIDE}, not {self.render!r}",
        )
        self._require(self.fill is None or self.optional, "fill only with optional=True")
        self._require(
            isinstance(self.normalize, bool)
            or (_is_pair(self.normalize) and self.normalize[0] <= self.normalize[1]),
            f"a bool or a finite (low, high) for normalize, not {self.normalize!r}",
        )

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"Image {self.role!r} takes {what}")


def _is_pair(value: object) -> bool:
    return (
        isinstance(value, tuple)
        and len(value) == 2
        and all(is_number(item) and math.isfinite(item) for item in value)
    )


def _counts_up_to(most: int, *values: object) -> bool:
    return all(is_count(value) and 1 <= value <= most for value in values)
