"""One moment of an episode, as the viewer's displays show it. They make its pictures themselves."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlmesh._data.contract import EnvContract
from rlmesh._watch.pictures import Picture, as_picture
from rlmesh.adapters import Image, Reader, resolve_reader

_AS_PIXELS: dict[str, Any] = {"layout": "hwc", "dtype": "uint8", "normalize": False, "lead_dims": 0}
_AS_PIXELS |= {"mean": None, "std": None, "stack": 1, "offsets": None, "stack_pad": "first"}


class Studio:
    """The pictures that can be had of one env and one model. Any thread may use it."""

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

    def read(self, observation: Any, item: str | Image) -> Picture:
        with self._lock:
            if item not in self._readers:
                self._readers[item] = resolve_reader(self._contract, item)
            (frame,) = self._readers[item](observation).values()
        return as_picture(frame)

    def as_the_model_sees(self, observation: Any, source: str) -> list[tuple[str, Picture]]:
        """Its inputs from that camera or, if there are none, all of them; before normalising."""
        every = list(self.model_images.items())
        views = []
        for name, leaf in [(name, leaf) for name, leaf in every if leaf.role == source] or every:
            if leaf.role in self.labels or not leaf.optional:
                pixels = dataclasses.replace(leaf, **_AS_PIXELS, size=None, stride=None)
                picture = self.read(observation, pixels)
                form = f"{_size(picture)} {leaf.dtype} {leaf.layout} {leaf.channel_order}"
                views.append((f"the model's {name}, {form}", picture))
        return views


def _size(picture: Picture) -> str:
    return f"{picture.shape[1]}x{picture.shape[0]}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Scene:
    studio: Studio
    observation: Any
    render: Any
    """None unless the render was the source that was being watched."""
    title: str
    step: int
    reward: float
    success: bool | None

    def pictures(self, source: str, *, with_model: bool) -> list[tuple[str, Picture]]:
        studio, shown = self.studio, []
        if source != studio.render_label:
            shown.append(studio.read(self.observation, source))
        elif self.render is not None:
            shown.append(as_picture(self.render))
        seen = studio.as_the_model_sees(self.observation, source) if with_model else []
        return [(f"{source}, {_size(picture)}", picture) for picture in shown] + seen

    @property
    def figures(self) -> dict[str, str]:
        verdict = {None: "no flag", True: "yes", False: "no"}[self.success]
        return {"step": str(self.step), "reward": f"{self.reward:.6g}", "success": verdict}
