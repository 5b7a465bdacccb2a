"""Turns an env's frames and observations into 8-bit RGB images, for videos and the viewer."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._data.contract import EnvContract
from rlmesh._data.frameworks import to_numpy
from rlmesh._data.values import Observation
from rlmesh.adapters import Image, Reader, resolve_reader

RgbImage = NDArray[np.uint8]
"""Of shape (height, width, 3)."""
NO_FRAMES = (
    'the env has no frames: it has no camera tags, and its render_mode is not "rgb_array" '
    """(on the command line, try --env-kwargs '{"render_mode": "rgb_array"}')"""
)
# Turns a model's image input into plain pixels of the same size and crop.
_AS_PIXELS: dict[str, Any] = {"layout": "hwc", "dtype": "uint8", "normalize": False, "lead_dims": 0}


def to_rgb(frame: Any) -> RgbImage:
    """Copy any frame that an env may give as 8-bit RGB.

    Levels are taken to go up to 1, or to 255 in colour. Depths and the like are stretched to fit.
    """
    if isinstance(frame, list) and frame and np.ndim(frame[-1]) == 3:  # as "rgb_array_list" gives
        frame = frame[-1]
    array = np.atleast_3d(to_numpy(frame))
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if frame is None or array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise ValueError(f"it is not a picture, but {np.shape(frame) or type(frame).__name__}")
    array = array[..., :3]
    if array.dtype != np.uint8:
        whole = array.dtype.kind in "iu" and array.shape[2] == 3
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = float(array.min()), float(array.max())
        if low >= 0 and (high <= 1 or (high <= 255 and array.shape[2] == 3)):
            low, high = 0, 1 if high <= 1 and not whole else 255
        array = (array - low) * (255 / (high - low or 1)) + 0.5
    return np.broadcast_to(array, (*array.shape[:2], 3)).astype(np.uint8, order="C")


_AS_PIXELS |= {"mean": None, "std": None, "stack": 1, "offsets": None, "stack_pad": "first"}


class FrameReader:
    """Reads images from one env's observations, as it gives them or as one model gets them.

    Any thread may use it.
    """

    def __init__(
        self,
        contract: EnvContract,
        labels: tuple[str, ...],
        render_label: str | None,
        model_images: Mapping[str, Image],
    ) -> None:
        self.labels, self.render_label, self.model_images = labels, render_label, model_images
        self._contract, self._lock = contract, threading.Lock()
        self._readers: dict[str | Image, Reader] = {}

    def read(self, observation: Observation, item: str | Image) -> RgbImage:
        with self._lock:
            if item not in self._readers:
                self._readers[item] = resolve_reader(self._contract, item)
            (frame,) = self._readers[item](observation).values()
        return to_rgb(frame)

    def model_inputs(self, observation: Observation, source: str) -> list[tuple[str, RgbImage]]:
        """Caption and read the model's inputs from that camera, or all if it has none from there.

        They are as the model gets them, but not normalised.
        """
        every = list(self.model_images.items())
        inputs = []
        for name, leaf in [(name, leaf) for name, leaf in every if leaf.role == source] or every:
            if leaf.role in self.labels or not leaf.optional:
                pixels = dataclasses.replace(leaf, **_AS_PIXELS, size=None, stride=None)
                image = self.read(observation, pixels)
                form = f"{_size(image)} {leaf.dtype} {leaf.layout} {leaf.channel_order}"
                inputs.append((f"the model's {name}, {form}", image))
        return inputs


def _size(image: RgbImage) -> str:
    return f"{image.shape[1]}x{image.shape[0]}"


@dataclass(frozen=True, slots=True, kw_only=True)
class StepSnapshot:
    """A copy of one step for the viewer. Displays make its images, on their own threads."""

    reader: FrameReader
    observation: Observation
    render: object
    """None unless the render was the source that was being watched."""
    title: str
    step: int
    reward: float
    success: bool | None

    def images(self, source: str, *, with_model: bool) -> list[tuple[str, RgbImage]]:
        """Return the captioned image of that source and, if wanted, the model's inputs."""
        reader, shown = self.reader, []
        if source != reader.render_label:
            shown.append(reader.read(self.observation, source))
        elif self.render is not None:
            shown.append(to_rgb(self.render))
        seen = reader.model_inputs(self.observation, source) if with_model else []
        return [(f"{source}, {_size(image)}", image) for image in shown] + seen

    @property
    def figures(self) -> dict[str, str]:
        verdict = {None: "no flag", True: "yes", False: "no"}[self.success]
        return {"step": str(self.step), "reward": f"{self.reward:.6g}", "success": verdict}
