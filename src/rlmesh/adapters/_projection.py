"""Splits an adapter in two, so that the side which holds the frames can shrink them first.

A projection keeps the leaves that the model reads, and turns, crops and resizes cameras where that
makes them smaller. It is described by plain JSON, never by code. Both halves run on the same kernel
and meet at uint8 levels, where the whole adapter rounds too, so the payload is the very same. The
wire and the messages call a projection a "view".
"""

import json
import math
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces

from rlmesh._core.leaf import Episode
from rlmesh._data.values import Observation, value_leaves
from rlmesh.adapters import _json
from rlmesh.adapters._adapter import Adapter
from rlmesh.adapters._binding import ResolveContext
from rlmesh.adapters._compile import compile_payload
from rlmesh.adapters._declaration import Keys, path_name
from rlmesh.adapters._documents import ModelSpec, read_observation_tags
from rlmesh.adapters._format import check_tree
from rlmesh.adapters._inputs import Image, InputNode
from rlmesh.adapters._offers import observation_offers
from rlmesh.adapters._plan import (
    AdvisoryLog,
    Axis,
    CustomPlan,
    ImagePlan,
    LeafPlan,
    Load,
    Op,
    Placed,
    StatePlan,
    TextPlan,
    Tone,
)
from rlmesh.adapters._resolve import ContractLike, tags_entry
from rlmesh.adapters._resolve_image import plan_image

_MAX_IMAGES = 64
_MIN_BYTES_SAVED = 1024

PlacedT = TypeVar("PlacedT", bound=Placed)


def _bytes_in(space: spaces.Space[Any]) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_bytes_in, space.values() if isinstance(space, spaces.Dict) else space))
    return int(math.prod(space.shape or ()) * np.dtype(space.dtype).itemsize)


def _shrinks(plan: ImagePlan) -> bool:
    """Whether this image should be resized on the env's side, because that saves bytes."""
    camera = plan.camera
    before = camera.height * camera.width * np.dtype(camera.dtype).itemsize
    # A JPEG round trip stays with the model, as two machines' codecs may differ.
    usable = plan.blank is None and plan.jpeg_quality is None
    return usable and plan.rows.size * plan.columns.size < before


def _projected_key(keys: Keys) -> str:
    """The key under which a leaf that is kept as it is appears in a projected observation."""
    return f"leaf {path_name(keys)}"


class ObservationProjection:
    """Cuts an observation down to what one model reads.

    Called with an observation, it gives the smaller one in `space`. `text` is its JSON description,
    from which a peer builds the same projection.
    """

    def __init__(self, contract: ContractLike, text: str) -> None:
        """Raises ValueError unless `text` describes a projection of this env."""
        self.text = text
        try:
            described = json.loads(text)
            self._paths = {_projected_key(tuple(keys)): tuple(keys) for keys in described["leaves"]}
            kept = {
                name: reduce(self._child, keys, contract.observation_space)
                for name, keys in self._paths.items()
            }
            images = [_json.read_inputs(image) for image in described["images"][: _MAX_IMAGES + 1]]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"the view is malformed, or not of this env: {error!r}") from None
        if len(images) > _MAX_IMAGES or not all(isinstance(image, Image) for image in images):
            raise ValueError(f"a view takes up to {_MAX_IMAGES} images, and no other input")
        tags, notes = read_observation_tags(tags_entry(contract)), AdvisoryLog()
        context = ResolveContext(
            offers=observation_offers(tags, contract.observation_space, notes), notes=notes
        )
        plans = []
        for number, image in enumerate(images):
            check_tree(image, "view")
            plan = plan_image("the view", (f"image {number}",), image, context)
            if not _shrinks(plan):
                raise ValueError(f"the view's image {number} is no smaller than its camera")
            plan = replace(plan, swap_channels=False, tone=Tone(), lead_dims=0)
            plans.append(replace(plan, offsets=(0,), stack_pad="first"))
        self._kernel, self._episode = compile_payload(plans) if plans else None, Episode()
        frames = {str(p.keys[0]): spaces.Box(0, 255, p.frame_shape, np.uint8) for p in plans}
        self.space = spaces.Dict([*sorted(frames.items()), *kept.items()])

    @staticmethod
    def _child(space: Any, key: object) -> Any:
        """One child of a container space, by its exact key or position.

        It is stricter than indexing, by which one large leaf could be asked for under many names.
        """
        is_position = isinstance(space, spaces.Tuple) and type(key) is int and key >= 0
        if not (is_position or isinstance(space, spaces.Dict)):
            raise KeyError(key)
        return space[key]

    def __call__(self, observation: Observation) -> dict[str, Any]:
        smaller = self._kernel.transform(self._episode, observation) if self._kernel else {}
        for name, keys in self._paths.items():
            smaller[name] = reduce(getitem, keys, observation)
        return smaller


def split_adapter(
    adapter: Adapter, spec: ModelSpec, contract: ContractLike
) -> tuple[ObservationProjection, Adapter] | None:
    """A projection, and the adapter for what it gives. None if that would save nothing."""
    if _bytes_in(contract.observation_space) < _MIN_BYTES_SAVED:
        return None
    declared, paths, images = dict(value_leaves(spec.input)), list[Keys](), list[object]()

    def relocated(source: PlacedT) -> PlacedT:
        paths.append(source.keys)
        return replace(source, keys=(_projected_key(source.keys),))

    def model_side(plan: LeafPlan) -> LeafPlan:
        if isinstance(plan, TextPlan):
            return replace(plan, source=plan.source and relocated(plan.source))
        if isinstance(plan, StatePlan):

            def load(op: Op) -> Op:
                if isinstance(op, Load) and op.source is not None:
                    return replace(op, source=relocated(op.source))
                return op

            return replace(
                plan, pieces=tuple(replace(p, ops=tuple(map(load, p.ops))) for p in plan.pieces)
            )
        assert isinstance(plan, ImagePlan)
        if not _shrinks(plan):
            return plan if plan.blank is not None else replace(plan, camera=relocated(plan.camera))
        height, width = plan.rows.size, plan.columns.size
        camera = replace(plan.camera, keys=(f"image {len(images)}",), height=height, width=width)
        images.append(_json.write_tree(declared[plan.keys]))
        return replace(
            plan,
            camera=replace(camera, layout="hwc", dtype="uint8"),
            flip_rows=False,
            flip_columns=False,
            rows=Axis.whole(height),
            columns=Axis.whole(width),
        )

    if any(isinstance(plan, CustomPlan) for plan in adapter.plan.inputs):
        return None  # it is given the whole observation
    inputs = tuple(map(model_side, adapter.plan.inputs))
    if len(images) > _MAX_IMAGES:
        return None
    projection = ObservationProjection(
        contract, json.dumps({"leaves": list(dict.fromkeys(paths)), "images": images})
    )
    if _bytes_in(projection.space) + _MIN_BYTES_SAVED > _bytes_in(contract.observation_space):
        return None
    return projection, Adapter(replace(adapter.plan, inputs=inputs))


def images_in(inputs: InputNode) -> dict[str, Image]:
    """A model's image inputs, by the names of their paths."""
    return {path_name(keys): leaf for keys, leaf in value_leaves(inputs) if isinstance(leaf, Image)}


def write_images(images: dict[str, Image]) -> str:
    """Image inputs as JSON, in which a model's server tells a client what the model sees."""
    return json.dumps([[name, _json.write_tree(leaf)] for name, leaf in images.items()])


def read_images(text: str) -> dict[str, Image]:
    """The reverse of `write_images`. Empty text means no images."""
    found = {
        str(name): _json.read_inputs(leaf) for name, leaf in json.loads(text or "[]")[:_MAX_IMAGES]
    }
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, Image)}
