"""A plan in words, step by step, so that a wrong flip or encoding can be seen before a run."""

from collections.abc import Iterator, Sequence

from rlmesh.adapters import _plan as plans
from rlmesh.adapters._vocabulary import Range


def describe(plan: plans.Plan) -> str:
    """A line for each model input and each env actuator, naming the steps applied."""
    lines = ["observation:"]
    lines += [f"  {leaf.name} <- {_leaf(leaf)}" for leaf in plan.inputs]
    lines.append("action:")
    start = 0
    for piece in plan.action.pieces:
        steps = [*map(_op, piece.ops), *_clip(plan.action.clip)]
        lines.append(f"  [{start}:{start + piece.width}] {piece.title} <- {', '.join(steps)}")
        start += piece.width
    states = [leaf for leaf in plan.inputs if isinstance(leaf, plans.StatePlan)]
    rewrites = [
        f"  {item.title}: {item.encoding.base} to {item.encoding.name}, applied last"
        for leaf in states
        for item in leaf.rewrites
    ] + [
        f"  {item.title}: {item.encoding.name} to {item.encoding.base}, applied first"
        for item in plan.action.rewrites
    ]
    return "\n".join(lines + (["host-side encodings:", *rewrites] if rewrites else []))


def _leaf(plan: plans.LeafPlan) -> str:
    if isinstance(plan, plans.ImagePlan):
        return f"{', '.join(_image(plan))} => {plan.tone.dtype} {plan.tone.layout} {plan.shape}"
    if isinstance(plan, plans.StatePlan):
        pieces = (f"{piece.title} ({', '.join(map(_op, piece.ops))})" for piece in plan.pieces)
        steps = [" + ".join(pieces), *_clip(plan.clip)]
        if plan.padding:
            steps.append(f"pad with {plan.padding} zeros")
        result = "list of floats" if plan.as_list else f"{plan.dtype} {plan.shape}"
        return f"{', '.join(steps)} => {result}"
    if isinstance(plan, plans.CustomPlan):
        return f"custom {getattr(plan.transform, '__qualname__', type(plan.transform).__name__)}"
    choices = [f"{plan.role!r} from {plan.source.name}"] if plan.source else []
    if plan.fill is not None:
        choices.append(f"the text {plan.fill!r}")
    return f"{', or else '.join(choices)} => {'list of one str' if plan.as_list else 'str'}"


def _image(plan: plans.ImagePlan) -> Iterator[str]:
    camera, rows, columns, tone = plan.camera, plan.rows, plan.columns, plan.tone
    size = f"{camera.height}x{camera.width}x{camera.channels}"
    if plan.blank is None:
        yield f"{camera.role!r} from {camera.name} ({size}, {camera.layout})"
    else:
        yield f"absent {camera.role!r} ({size} of level {plan.blank})"
    if camera.dtype.startswith("float"):
        yield f"map {_numbers(camera.black_and_white)} to levels (0, 255)"
    if plan.flip_rows and plan.flip_columns:
        yield "turn 180 degrees"
    elif plan.flip_rows or plan.flip_columns:
        yield "flip top to bottom" if plan.flip_rows else "mirror left to right"
    if plan.jpeg_quality:
        yield f"JPEG round trip at quality {plan.jpeg_quality}"
    if (rows.length, columns.length) != (camera.height, camera.width):
        yield f"slice the centre {rows.length}x{columns.length}"
    if rows.zoom != 1:
        yield f"zoom to the centre {rows.zoom:.4g} of each side"
    if rows.zoom != 1 or (rows.resized, columns.resized) != (rows.length, columns.length):
        yield f"resize to {rows.resized}x{columns.resized} ({plan.resample})"
    if (rows.keep, columns.keep) != (rows.resized, columns.resized):
        yield f"crop to {rows.keep}x{columns.keep}"
    if (rows.size, columns.size) != (rows.keep, columns.keep):
        yield f"pad to {rows.size}x{columns.size}"
    if plan.swap_channels:
        yield "RGB to BGR"
    if tone.normalize:
        yield f"normalize to {_numbers(tone.normalize)}"
    if tone.mean and tone.std:
        yield f"subtract mean {_numbers(tone.mean)}, divide by std {_numbers(tone.std)}"
    if plan.span > 1:
        yield f"stack steps {plan.offsets} padded with the {plan.stack_pad} frame"


def _op(op: plans.Op) -> str:
    match op:
        case plans.Load(None, start, count):
            return f"output[{start}:{start + count}]"
        case plans.Load(plans.Vector(_, width) as source, start, count):
            return source.name + ("" if count == width else f"[{start}:{start + count}]")
        case plans.Fill(value, count):
            return f"{count} x {value:g}"
        case plans.Pick(indices, labels):
            if labels:
                return f"reorder to {list(labels)}"
            return f"keep [{indices[0]}:{indices[-1] + 1}]"
        case plans.Rotate(given, wanted, post):
            then = f" turned by {post.encoding} {_numbers(post.value)}" if post else ""
            return f"{given} to {wanted}{then}"
        case plans.Remap(old, new):
            return f"map {_each(old)} to {_each(new)}"
        case plans.Scale(by):
            return "invert" if by == -1 else f"times {_numbers(by)}"
        case plans.Shift(by):
            return f"minus {-by:g}" if isinstance(by, float) and by < 0 else f"plus {_numbers(by)}"
        case plans.Sign(outputs):
            negative, zero, positive = map(_each, zip(*outputs, strict=True))
            return f"binary ({negative} below zero, {zero} at it, {positive} above)"
    assert isinstance(op, plans.Clamp)
    return _clip(op.bounds)[0]


def _clip(bounds: Range | None) -> list[str]:
    return [f"clip to {_numbers(bounds)}"] if bounds else []


def _each(values: Sequence[float | Range]) -> str:
    """Show one value that is for all the elements, or the list of their own."""
    text = ", ".join(map(_numbers, values))
    return text if len(values) == 1 else f"[{text}]"


def _numbers(values: float | Sequence[float]) -> str:
    if isinstance(values, Sequence):
        return f"({', '.join(f'{value:g}' for value in values)})"
    return f"{values:g}"
