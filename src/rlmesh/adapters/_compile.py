"""Turns plans into the kernel's objects."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlmesh._core.image import ImageLeaf
from rlmesh._core.leaf import Episode, HostLeaf, Leaf
from rlmesh._core.payload import PayloadKernel
from rlmesh._core.program import Program
from rlmesh._core.vectors import ActionKernel, StateLeaf
from rlmesh.adapters import _host
from rlmesh.adapters import _plan as plans
from rlmesh.adapters._roles import Range


def compile_payload(inputs: Sequence[plans.LeafPlan], action_width: int = 0) -> PayloadKernel:
    leaves: list[Leaf] = []
    for plan in inputs:
        if isinstance(plan, plans.ImagePlan):
            leaves.append(_image(plan))
        elif isinstance(plan, plans.StatePlan):
            leaves.append(_state(plan, action_width))
        elif isinstance(plan, plans.TextPlan):
            leaves.append(HostLeaf(plan.name, _host.text_reader(plan)))
        else:
            leaves.append(HostLeaf(plan.name, _host.custom_caller(plan)))
    return PayloadKernel(leaves, _tree(list(enumerate(inputs)), 0))


def compile_action(plan: plans.ActionPlan, *, records: bool) -> ActionKernel:
    program = _program(plan.pieces, plan.clip, [None], plan.model_width)
    prepare = _host.rewriter(plan.rewrites, "to_base") if plan.rewrites else None
    return ActionKernel(program, prepare, records)


def _tree(placed: list[tuple[int, plans.LeafPlan]], depth: int) -> Any:
    """The payload's shape, with each leaf's index at its place. Keys are sorted, Custom last."""
    if len(placed) == 1 and len(placed[0][1].keys) == depth:
        return placed[0][0]
    children: dict[Any, list[tuple[int, plans.LeafPlan]]] = {}
    for item in sorted(placed, key=lambda i: (isinstance(i[1], plans.CustomPlan), i[1].keys)):
        children.setdefault(item[1].keys[depth], []).append(item)
    if children and isinstance(next(iter(children)), int):
        return [_tree(children.get(index, []), depth + 1) for index in range(max(children) + 1)]
    return {key: _tree(items, depth + 1) for key, items in children.items()}


def _image(plan: plans.ImagePlan) -> ImageLeaf:
    camera, quality = plan.camera, plan.jpeg_quality
    decode = _host.decoder(camera)
    if plan.blank is not None:
        blank = np.full((camera.height, camera.width, camera.channels), plan.blank, np.uint8)
        return ImageLeaf(plan, decode, lambda observation: blank)
    if quality is None:
        return ImageLeaf(plan, decode)
    # The codec sits between the flips and the rest, so the kernel runs once on each side of it.
    before = plans.ImagePlan(
        (),
        camera=camera,
        flip_rows=plan.flip_rows,
        flip_columns=plan.flip_columns,
        rows=plans.Axis.whole(camera.height),
        columns=plans.Axis.whole(camera.width),
    )
    upright, episode = compile_payload([before]), Episode()
    after = replace(plan, camera=replace(camera, layout="hwc"), flip_rows=False, flip_columns=False)
    return ImageLeaf(
        after, decode, lambda obs: _host.jpeg_round_trip(upright.transform(episode, obs), quality)
    )


def _state(plan: plans.StatePlan, action_width: int) -> StateLeaf:
    sources = plan.sources
    program = _program(plan.pieces, plan.clip, sources, action_width)
    if plan.padding:
        program.fill(0.0, plan.padding)
    finish: Callable[[Any], Any] | None = _host.as_floats if plan.as_list else None
    if plan.rewrites:
        finish = _host.rewriter(plan.rewrites, "from_base")
    places = [(source.keys, source.name) if source else None for source in sources]
    return StateLeaf(plan.name, program, places, plan.shape, plan.dtype, finish)


def _program(
    pieces: Sequence[plans.Piece],
    clip: Range | None,
    sources: list[plans.Vector | None],
    action_width: int,
) -> Program:
    program = Program([source.width if source else action_width for source in sources])
    for op in (op for piece in pieces for op in piece.ops):
        match op:
            case plans.Load(source, start, count, absent):
                program.load(sources.index(source), start, count, absent)
            case plans.Fill(value, count):
                program.fill(value, count)
            case plans.Pick(indices):
                program.pick(indices)
            case plans.Rotate(given, wanted, None):
                program.rotate(given, wanted)
            case plans.Rotate(given, wanted, post) if post:
                program.rotate(given, wanted, post.encoding, post.value)
            case plans.Remap(old, new):
                program.remap(old, new)
            case plans.Scale(by):
                program.scale(by)
            case plans.Shift(by):
                program.shift(by)
            case plans.Sign(outputs):
                program.sign(outputs)
            case plans.Clamp(bounds):
                program.clamp(*bounds)
    if clip is not None:
        program.join()
        program.clamp(*clip)
    return program
