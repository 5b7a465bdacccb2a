"""One image job, done in each way that OpenCV, Pillow and fast_image_resize offer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import cykooz_resizer as fir
import numpy as np
import PIL.Image

Step = Callable[[np.ndarray], np.ndarray]

OPENCV = {"bilinear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}
CONVOLUTIONS = {
    "bilinear_aa": (PIL.Image.Resampling.BILINEAR, fir.FilterType.bilinear),
    "bicubic_aa": (PIL.Image.Resampling.BICUBIC, fir.FilterType.catmull_rom),
    "lanczos3_aa": (PIL.Image.Resampling.LANCZOS, fir.FilterType.lanczos3),
}
PIXEL_TYPES = {1: fir.PixelType.U8, 3: fir.PixelType.U8x3, 4: fir.PixelType.U8x4}
CROP = 0.875

cv2.setNumThreads(1)


@dataclass(frozen=True, slots=True)
class Job:
    """Float dtypes are normalised to (0, 1)."""

    source: tuple[int, int]
    target: tuple[int, int]
    resample: str = "bilinear"
    crop_mode: str | None = None
    dtype: str = "uint8"
    source_layout: str = "hwc"
    layout: str = "hwc"
    channels: int = 3
    turn: bool = False

    def __str__(self) -> str:
        sizes = "{}x{}x{} > {}x{}".format(*self.source, self.channels, *self.target)
        extras = [self.crop_mode or "", "turn" * self.turn]
        words = [sizes, self.resample, self.dtype, f"{self.source_layout}>{self.layout}", *extras]
        return " ".join(filter(None, words))

    @property
    def cut(self) -> tuple[int, int]:
        share = CROP if self.crop_mode else 1
        return math.floor(self.source[0] * share + 0.5), math.floor(self.source[1] * share + 0.5)


def rivals(job: Job) -> dict[str, Step]:
    """Each resizer with each way to finish. OpenCV has no zoom, so it may slice instead."""
    return {
        f"{first}{last}": chain(*interleave(job), resize, *turn(job), finish)
        for first, resize in resizers(job).items()
        for last, finish in finishers(job).items()
    }


def chain(*steps: Step) -> Step:
    def run(frame: np.ndarray) -> np.ndarray:
        result = frame
        for step in steps:
            result = step(result)
        # The env may overwrite its frame, so a view of it is no answer.
        return result.copy() if np.may_share_memory(result, frame) else result

    return run


def interleave(job: Job) -> list[Step]:
    return [lambda frame: cv2.merge(tuple(frame))] if job.source_layout == "chw" else []


def turn(job: Job) -> list[Step]:
    return [lambda frame: cv2.flip(frame, -1)] if job.turn else []


def resizers(job: Job) -> dict[str, Step]:
    (height, width), (h, w), (rows, columns) = job.source, job.target, job.cut
    top, left = (height - rows) // 2, (width - columns) // 2
    kept = np.s_[top : top + rows, left : left + columns]
    if job.cut == job.target and job.crop_mode != "zoom":
        return {"no resize": lambda frame: frame[kept]}
    if job.resample in OPENCV:
        mode = OPENCV[job.resample]
        return {"OpenCV": lambda frame: cv2.resize(frame[kept], (w, h), interpolation=mode)}

    method, kind = CONVOLUTIONS[job.resample]
    box = None
    if job.crop_mode == "zoom":
        margin = (1 - CROP) / 2
        box = (width * margin, height * margin, width * (1 - margin), height * (1 - margin))
        kept, rows, columns = np.s_[:, :], height, width
    options = fir.ResizeOptions(
        resize_alg=fir.ResizeAlg.convolution(kind),
        use_alpha=False,
        crop_box=box and fir.CropBox(box[0], box[1], box[2] - box[0], box[3] - box[1]),
    )
    resizer, pixel = fir.Resizer(), PIXEL_TYPES[job.channels]
    target = fir.ImageData(w, h, pixel)

    def rust(frame: np.ndarray) -> np.ndarray:
        resizer.resize(fir.ImageData(columns, rows, pixel, frame[kept].tobytes()), target, options)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(h, w, job.channels)

    def pillow(frame: np.ndarray) -> np.ndarray:
        frame = frame[kept].squeeze()
        # As CMYK, four channels are filtered alike, with no weighting by alpha.
        picture = (
            PIL.Image.frombuffer("CMYK", (columns, rows), np.ascontiguousarray(frame))
            if job.channels == 4
            else PIL.Image.fromarray(frame)
        )
        return np.asarray(picture.resize((w, h), method, box))

    ways = {"fast_image_resize": rust, "Pillow": pillow}
    if job.resample == "bilinear_aa" and not box and h >= rows and w >= columns:
        ways["OpenCV"] = lambda frame: cv2.resize(frame[kept], (w, h))  # the same when enlarging
    return ways


def finishers(job: Job) -> dict[str, Step]:
    dtype = np.dtype(job.dtype)

    def convert(frame: np.ndarray) -> np.ndarray:
        if dtype.kind != "f":
            return frame.astype(dtype, order="C", copy=False)
        wide = np.promote_types(dtype, np.float32)
        return np.multiply(frame, 1 / 255, dtype=wide, order="C").astype(dtype, copy=False)

    converters = {"": convert}
    if dtype.itemsize > 1:
        table = convert(np.arange(256, dtype=np.uint8))
        converters[" + LUT"] = lambda frame: cv2.LUT(frame, table)
    if job.layout == "hwc":
        return converters

    def split(frame: np.ndarray) -> np.ndarray:
        planes = np.empty((job.channels, *job.target), np.uint8)
        cv2.split(frame, list(planes))
        return planes.reshape(-1, job.target[1])

    ways = {f" + split{name}": chain(split, then) for name, then in converters.items()}
    if dtype == np.float32:
        ways[" + blob"] = lambda frame: cv2.dnn.blobFromImage(frame, 1 / 255)[0]
    return ways
