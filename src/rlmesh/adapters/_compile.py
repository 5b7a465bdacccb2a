"""Turns plans into the Cython kernel's objects.

Text, image codecs and a user's own code stay in Python, as functions that the kernel calls.
"""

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
from rlmesh._data.values import Observation
from rlmesh.adapters import _plan as plans
from rlmesh.adapters._vocabulary import Range

Bridge = Callable[[Any], Any]
"""Converts a tree of values to or from a framework, such as torch."""
_LeafFunction = Callable[[Observation, Bridge | None], object]


def compile_payload(inputs: Sequence[plans.LeafPlan], action_width: int = 0) -> PayloadKernel:
    """The kernel that makes these inputs from an observation.

    `action_width` is that of the model's output, for inputs that read the previous one.
    """
    leaves: list[Leaf] = []
    for plan in inputs:
        if isinstance(plan, plans.ImagePlan):
            leaves.append(_compile_image(plan))
        elif isinstance(plan, plans.StatePlan):
            leaves.append(_compile_state(plan, action_width))
        elif isinstance(plan, plans.TextPlan):
            leaves.append(HostLeaf(plan.name, _text_reader(plan)))
        else:
            leaves.append(HostLeaf(plan.name, _custom_caller(plan)))
    return PayloadKernel(leaves, _tree(list(enumerate(inputs)), 0))


def compile_action(plan: plans.ActionPlan, *, records: bool) -> ActionKernel:
    """The kernel for the env's action. With `records`, it keeps each output for `Previous`."""
    program = _compile_program(plan.pieces, plan.clip, [None], plan.model_width)
    prepare = _rewriter(plan.rewrites, "to_base") if plan.rewrites else None
    return ActionKernel(program, prepare, records)


def _tree(placed: list[tuple[int, plans.LeafPlan]], depth: int) -> object:
    """The payload's shape, with each leaf's index at its place. Keys are sorted, Custom last."""
    if len(placed) == 1 and len(placed[0][1].keys) == depth:
        return placed[0][0]
    children: dict[Any, list[tuple[int, plans.LeafPlan]]] = {}
    for item in sorted(placed, key=lambda i: (isinstance(i[1], plans.CustomPlan), i[1].keys)):
        children.setdefault(item[1].keys[depth], []).append(item)
    if children and isinstance(next(iter(children)), int):
        return [_tree(children.get(index, []), depth + 1) for index in range(max(children) + 1)]
    return {key: _tree(items, depth + 1) for key, items in children.items()}


def _compile_image(plan: plans.ImagePlan) -> ImageLeaf:
    camera, quality = plan.camera, plan.jpeg_quality
    decode = _decoder(camera)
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
        after, decode, lambda obs: _jpeg_round_trip(upright.transform(episode, obs), quality)
    )


def _compile_state(plan: plans.StatePlan, action_width: int) -> StateLeaf:
    sources = plan.sources
    program = _compile_program(plan.pieces, plan.clip, sources, action_width)
    if plan.padding:
        program.fill(0.0, plan.padding)
    finish: Callable[[Any], Any] | None = _as_floats if plan.as_list else None
    if plan.rewrites:
        finish = _rewriter(plan.rewrites, "from_base")
    places = [(source.keys, source.name) if source else None for source in sources]
    return StateLeaf(plan.name, program, places, plan.shape, plan.dtype, finish)


def _compile_program(
    pieces: Sequence[plans.Piece],
    clip: Range | None,
    sources: list[plans.Vector | None],
    action_width: int,
) -> Program:
    """The float32 program that builds a vector from these pieces.

    A source of None is the model's output, which has `action_width` elements.
    """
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


def _text_reader(plan: plans.TextPlan) -> _LeafFunction:
    source, fill, as_list = plan.source, plan.fill, plan.as_list

    def look_up(observation: Observation) -> str | None:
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

    def read(observation: Observation, bridge: Bridge | None) -> object:
        text = look_up(observation)
        return ABSENT if text is None else [text] if as_list else text

    return read


def _custom_caller(plan: plans.CustomPlan) -> _LeafFunction:
    def call(observation: Observation, bridge: Bridge | None) -> object:
        # A copy, so that the result cannot alias arrays that the env will overwrite.
        own = _copy_arrays(
            observation if isinstance(observation, Mapping) else {"<obs>": observation}
        )
        return plan.transform(own if bridge is None else bridge(own))

    return call


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copy_arrays(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_arrays, value))
    return value


def _as_floats(values: NDArray[Any]) -> object:
    return values.ravel().astype(float).tolist()


def _rewriter(
    rewrites: Sequence[plans.Rewrite], direction: str
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """A function that rewrites, in place, the slice of a flat array for each custom encoding.

    `direction` is "from_base" or "to_base".
    """

    def rewrite(values: NDArray[Any]) -> NDArray[Any]:
        for item in rewrites:
            piece = values[item.start : item.start + item.encoding.width]
            result = np.asarray(getattr(item.encoding, direction)(piece.copy()))
            if result.shape != piece.shape:
                raise ValueError(
                    f"{direction} of custom encoding {item.encoding.name!r} on {item.title} must "
                    f"return shape {piece.shape}, got {result.shape}"
                )
            if values.dtype.kind != "f" and (result.astype(values.dtype) != result).any():
                raise ValueError(f"{item.title} becomes {result}, which {values.dtype} cannot hold")
            piece[:] = result
        return values

    return rewrite


def _decoder(camera: plans.Camera) -> Callable[[bytes], NDArray[Any]]:
    """A function that turns a camera's PNG or JPEG bytes into an HWC frame of uint8."""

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


def _jpeg_round_trip(frame: NDArray[Any], quality: int) -> NDArray[Any]:
    import PIL.Image

    stream = io.BytesIO()
    PIL.Image.fromarray(frame).save(stream, "JPEG", quality=quality, subsampling="4:2:0")
    return np.asarray(PIL.Image.open(stream))
