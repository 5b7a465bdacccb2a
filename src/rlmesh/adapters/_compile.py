"""Turns plans into the kernel's objects."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.image import ImageLeaf
from rlmesh._core.leaf import Episode, HostLeaf, Leaf
from rlmesh._core.payload import ABSENT, PayloadKernel
from rlmesh._core.program import Program
from rlmesh._core.vectors import ActionKernel, StateLeaf
from rlmesh.adapters import _plan as plans
from rlmesh.adapters._vocabulary import Range

Bridge = Callable[[Any], Any]  # converts a tree of values to or from a framework
Maker = Callable[[Any, Bridge | None], Any]


def compile_payload(inputs: Sequence[plans.LeafPlan], action_width: int = 0) -> PayloadKernel:
    leaves: list[Leaf] = []
    for plan in inputs:
        if isinstance(plan, plans.ImagePlan):
            leaves.append(_image(plan))
        elif isinstance(plan, plans.StatePlan):
            leaves.append(_state(plan, action_width))
        elif isinstance(plan, plans.TextPlan):
            leaves.append(HostLeaf(plan.name, text_reader(plan)))
        else:
            leaves.append(HostLeaf(plan.name, custom_caller(plan)))
    return PayloadKernel(leaves, _tree(list(enumerate(inputs)), 0))


def compile_action(plan: plans.ActionPlan, *, records: bool) -> ActionKernel:
    program = _program(plan.pieces, plan.clip, [None], plan.model_width)
    prepare = rewriter(plan.rewrites, "to_base") if plan.rewrites else None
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
    decode = decoder(camera)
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
        after, decode, lambda obs: jpeg_round_trip(upright.transform(episode, obs), quality)
    )


def _state(plan: plans.StatePlan, action_width: int) -> StateLeaf:
    sources = plan.sources
    program = _program(plan.pieces, plan.clip, sources, action_width)
    if plan.padding:
        program.fill(0.0, plan.padding)
    finish: Callable[[Any], Any] | None = as_floats if plan.as_list else None
    if plan.rewrites:
        finish = rewriter(plan.rewrites, "from_base")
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


def text_reader(plan: plans.TextPlan) -> Maker:
    source, fill, as_list = plan.source, plan.fill, plan.as_list

    def look_up(observation: Any) -> Any:
        if source is None:
            return fill
        value = observation
        try:
            for key in source.keys:
                value = value[key]
        except LookupError:
            return fill
        except TypeError:
            pass
        if not isinstance(value, str):
            raise ValueError(
                f"env leaf {source.name!r} must be a string, got {type(value).__name__}"
            )
        return str(value)

    def read(observation: Any, bridge: Bridge | None) -> Any:
        text = look_up(observation)
        return ABSENT if text is None else [text] if as_list else text

    return read


def custom_caller(plan: plans.CustomPlan) -> Maker:
    def call(observation: Any, bridge: Bridge | None) -> Any:
        # A copy, so that the result cannot alias arrays that the env will overwrite.
        own = _copy(observation if isinstance(observation, Mapping) else {"<obs>": observation})
        return plan.transform(own if bridge is None else bridge(own))

    return call


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return value


def as_floats(values: NDArray[Any]) -> Any:
    return values.ravel().astype(float).tolist()


def rewriter(rewrites: Sequence[plans.Rewrite], arm: str) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Applies one arm of each custom encoding to its slice of a flat array, in place."""

    def rewrite(values: NDArray[Any]) -> NDArray[Any]:
        for item in rewrites:
            piece = values[item.start : item.start + item.encoding.width]
            result = np.asarray(getattr(item.encoding, arm)(piece.copy()))
            if result.shape != piece.shape:
                raise ValueError(
                    f"{arm} of custom encoding {item.encoding.name!r} on {item.title} must return "
                    f"shape {piece.shape}, got {result.shape}"
                )
            if values.dtype.kind != "f" and (result.astype(values.dtype) != result).any():
                raise ValueError(f"{item.title} becomes {result}, which {values.dtype} cannot hold")
            piece[:] = result
        return values

    return rewrite


def decoder(camera: plans.Camera) -> Callable[[bytes], NDArray[Any]]:
    def decode(data: bytes) -> NDArray[Any]:
        import PIL.Image

        what = f"env leaf {camera.name!r}"
        try:
            picture: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
            # The header alone gives the size, so a small file cannot ask for a huge frame.
            if picture.size != (camera.width, camera.height):
                raise ValueError(
                    f"{what} decodes to {picture.height}x{picture.width}, "
                    f"but its space says {camera.height}x{camera.width}"
                )
            if picture.mode == "P":
                picture = picture.convert("RGBA" if "transparency" in picture.info else "RGB")
            elif picture.mode in ("1", "CMYK"):
                picture = picture.convert("L" if picture.mode == "1" else "RGB")
            frame = np.asarray(picture)
        except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise ValueError(f"{what} holds bytes that are not a PNG or JPEG: {error}") from error
        if frame.dtype != np.uint8:  # 16-bit grey
            frame = np.rint(frame / 257).astype(np.uint8)
        return np.atleast_3d(frame)

    return decode


def jpeg_round_trip(frame: NDArray[Any], quality: int) -> NDArray[Any]:
    import PIL.Image

    stream = io.BytesIO()
    PIL.Image.fromarray(frame).save(stream, "JPEG", quality=quality, subsampling="4:2:0")
    return np.asarray(PIL.Image.open(stream))
