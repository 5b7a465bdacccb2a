"""Splits an adapter in two, so that the side which holds the frames can shrink them first.

A view keeps the leaves that the model reads, and turns, crops and resizes cameras where that makes
them smaller. It is described by plain JSON, never by code. Both halves run on the same kernel and
meet at uint8 levels, where the whole adapter rounds too, so the payload is the very same.
"""

import json
import math
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from rlmesh._core.leaf import Episode
from rlmesh._data.values import value_leaves
from rlmesh.adapters import _json
from rlmesh.adapters._adapter import Adapter
from rlmesh.adapters._binding import Context
from rlmesh.adapters._compile import compile_payload
from rlmesh.adapters._declaration import Keys, path_name
from rlmesh.adapters._documents import ModelSpec, read_observation_tags
from rlmesh.adapters._format import check_tree
from rlmesh.adapters._inputs import Image
from rlmesh.adapters._offers import observation_offers
from rlmesh.adapters._plan import (
    Axis,
    CustomPlan,
    ImagePlan,
    LeafPlan,
    Load,
    Notes,
    StatePlan,
    TextPlan,
    Tone,
)
from rlmesh.adapters._resolve import Contract, tags_entry
from rlmesh.adapters._resolve_image import plan_image

_MOST_IMAGES = 64
_WORTH_SAVING = 1024  # bytes


def _bytes_in(space: Any) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_bytes_in, space.values() if isinstance(space, spaces.Dict) else space))
    return int(math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize)


def _shrinks(plan: ImagePlan) -> bool:
    camera = plan.camera
    before = camera.height * camera.width * np.dtype(camera.dtype).itemsize
    # A JPEG round trip stays with the model, as two machines' codecs may differ.
    usable = plan.blank is None and plan.jpeg_quality is None
    return usable and plan.rows.size * plan.columns.size < before


def _kept(keys: Keys) -> str:
    return f"leaf {path_name(keys)}"


class ObservationProjection:
    """Called with an observation, gives the smaller one in `space`."""

    def __init__(self, contract: Contract, text: str) -> None:
        """Raises ValueError unless `text` describes a view of this env."""
        self.text = text
        try:
            described = json.loads(text)
            self._paths = {_kept(tuple(keys)): tuple(keys) for keys in described["leaves"]}
            kept = {
                name: reduce(self._child, keys, contract.observation_space)
                for name, keys in self._paths.items()
            }
            images = [_json.read_inputs(image) for image in described["images"][: _MOST_IMAGES + 1]]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"the view is malformed, or not of this env: {error!r}") from None
        if len(images) > _MOST_IMAGES or not all(isinstance(image, Image) for image in images):
            raise ValueError(f"a view takes up to {_MOST_IMAGES} images, and no other input")
        tags, notes = read_observation_tags(tags_entry(contract)), Notes()
        context = Context(
            offers=observation_offers(tags, contract.observation_space, notes), notes=notes
        )
        plans = []
        for number, image in enumerate(images):
            check_tree(image, "view")
            plan = plan_image("the view", (f"image {number}",), image, context)
            if not _shrinks(plan):
                raise ValueError(f"the view's image {number} is no smaller than its camera")
            plain = {"swap_channels": False, "tone": Tone(), "lead_dims": 0, "offsets": (0,)}
            plans.append(replace(plan, **plain, stack_pad="first"))  # type: ignore[arg-type]
        self._kernel, self._episode = compile_payload(plans) if plans else None, Episode()
        frames = {str(p.keys[0]): spaces.Box(0, 255, p.frame_shape, np.uint8) for p in plans}
        self.space = spaces.Dict([*sorted(frames.items()), *kept.items()])

    @staticmethod
    def _child(space: Any, key: Any) -> Any:
        """Stricter than indexing, by which one large leaf could be asked for under many names."""
        is_position = isinstance(space, spaces.Tuple) and type(key) is int and key >= 0
        if not (is_position or isinstance(space, spaces.Dict)):
            raise KeyError(key)
        return space[key]

    def __call__(self, observation: Any) -> dict[str, Any]:
        smaller = self._kernel.transform(self._episode, observation) if self._kernel else {}
        for name, keys in self._paths.items():
            smaller[name] = reduce(getitem, keys, observation)
        return smaller


def split(
    adapter: Adapter, spec: ModelSpec, contract: Contract
) -> tuple[ObservationProjection, Adapter] | None:
    """A view, and the adapter for what it gives. None if that would save nothing."""
    if _bytes_in(contract.observation_space) < _WORTH_SAVING:
        return None
    declared, paths, images = dict(value_leaves(spec.input)), list[Keys](), list[Any]()

    def moved(source: Any) -> Any:
        if source is None:
            return None
        paths.append(source.keys)
        return replace(source, keys=(_kept(source.keys),))

    def rest_of(plan: LeafPlan) -> LeafPlan:
        if isinstance(plan, TextPlan):
            return replace(plan, source=moved(plan.source))
        if isinstance(plan, StatePlan):

            def load(op: Any) -> Any:
                return replace(op, source=moved(op.source)) if isinstance(op, Load) else op

            return replace(
                plan, pieces=tuple(replace(p, ops=tuple(map(load, p.ops))) for p in plan.pieces)
            )
        assert isinstance(plan, ImagePlan)
        if not _shrinks(plan):
            return plan if plan.blank is not None else replace(plan, camera=moved(plan.camera))
        height, width = plan.rows.size, plan.columns.size
        place = {"keys": (f"image {len(images)}",), "height": height, "width": width}
        images.append(_json.write_tree(declared[plan.keys]))
        return replace(
            plan,
            camera=replace(plan.camera, **place, layout="hwc", dtype="uint8"),  # type: ignore[arg-type]
            flip_rows=False,
            flip_columns=False,
            rows=Axis.whole(height),
            columns=Axis.whole(width),
        )

    if any(isinstance(plan, CustomPlan) for plan in adapter.plan.inputs):
        return None  # it is given the whole observation
    inputs = tuple(map(rest_of, adapter.plan.inputs))
    if len(images) > _MOST_IMAGES:
        return None
    view = ObservationProjection(
        contract, json.dumps({"leaves": list(dict.fromkeys(paths)), "images": images})
    )
    if _bytes_in(view.space) + _WORTH_SAVING > _bytes_in(contract.observation_space):
        return None
    return view, Adapter(replace(adapter.plan, inputs=inputs))


def images_in(inputs: Any) -> dict[str, Image]:
    return {path_name(keys): leaf for keys, leaf in value_leaves(inputs) if isinstance(leaf, Image)}


def write_images(images: dict[str, Image]) -> str:
    return json.dumps([[name, _json.write_tree(leaf)] for name, leaf in images.items()])


def read_images(text: str) -> dict[str, Image]:
    found = {
        str(name): _json.read_inputs(leaf) for name, leaf in json.loads(text or "[]")[:_MOST_IMAGES]
    }
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, Image)}
