"""Plans the action: a piece for each of the env's actuators, taken from the model's output."""

from collections.abc import Sequence

from rlmesh.adapters._binding import (
    Context,
    check_conventions,
    check_custom,
    check_labels,
    collapsed,
    find,
    lacking,
    no_counterpart,
    paired_encodings,
    picked,
    remap,
    reorder,
    scale_and_offset,
)
from rlmesh.adapters._offers import Offer
from rlmesh.adapters._plan import (
    ActionPlan,
    AdapterResolutionError,
    Clamp,
    Fill,
    Load,
    Notes,
    Op,
    Pick,
    Piece,
    Rewrite,
    Rotate,
    Scale,
    Shift,
    Sign,
)
from rlmesh.adapters._tags import Action, Actuator
from rlmesh.adapters._vocabulary import CustomEncoding, Range, role_name

Side = Offer[Actuator, Load]

_SIGNS: Range = (-1.0, 1.0)


def plan_action(
    env_action: Action, inputs: Sequence[Side], output: Action, context: Context
) -> ActionPlan:
    if output.clip is not None or any(actuator.clip for actuator in output.components):
        raise AdapterResolutionError(
            "the model's output declares clip, but only the env's action is clipped; "
            "move it to the env's tags"
        )
    rewrites = []
    for model in context.outputs:
        if isinstance(model.tag.encoding, CustomEncoding):
            if model.tag.binary:
                raise AdapterResolutionError(
                    f"{model.what} cannot be binary with a custom encoding"
                )
            check_custom(model.what, model.tag.encoding, "to_base", context.check_inverse)
            rewrites.append(Rewrite(model.what, model.source.start, model.tag.encoding))
    return ActionPlan(
        model_width=output.dim,
        pieces=tuple(_piece(env, context) for env in inputs),
        clip=env_action.clip,
        rewrites=tuple(rewrites),
    )


def _piece(env: Side, context: Context) -> Piece:
    actuator, fill = env.tag, (Fill(env.tag.fill, env.tag.dim),)
    if actuator.role is None:
        return Piece("no role", actuator.dim, fill)
    title = role_name(actuator.role, actuator.part)
    model = find(env.what, actuator, context.outputs, context.notes)
    if model is not None:
        return Piece(title, actuator.dim, tuple(_mapping(model, env, context.notes)))
    if not actuator.optional:
        fix = "Add it to the model's output, or tag it optional=True to hold it at its fill"
        raise no_counterpart(env.what, actuator, context.outputs, "model actuators", fix)
    context.notes.caution(f"{env.what} is held at {actuator.fill:g}; the model does not drive it")
    return Piece(title, actuator.dim, fill)


def _mapping(model: Side, env: Side, notes: Notes) -> list[Op]:
    check_conventions(model.what, model.tag, env, notes)
    ops: list[Op] = [model.source, *_rotation(model, env)]
    binary = model.tag.binary or env.tag.binary
    has_threshold = model.tag.threshold is not None or env.tag.threshold is not None
    if has_threshold and not binary:
        raise AdapterResolutionError(
            f"{model.what} or {env.what} has a threshold, but neither is binary; pass binary=True"
        )
    to_env_order: list[Pick] = []
    ranges = env.ranges  # in the model's order
    if model.tag.labels is not None:
        check_labels(model.what, model.tag.labels, env)
        to_env_order = reorder(model.tag.labels, env.tag.labels or ())
        ranges = picked(ranges, reorder(env.tag.labels or (), model.tag.labels))

    def mapped(own: Range | None) -> tuple[Range | None, Range | None]:
        if binary and _lacks_signs(own) and (model.tag.range or not has_threshold):
            return model.tag.range or own, _SIGNS
        return model.tag.range, own

    if binary or model.tag.range:
        ops += remap(model.what, map(mapped, ranges))
    if model.tag.range and not any(ranges):
        notes.info(f"{model.what} has a range, but {env.what} has none to map it to")
    elif model.tag.range and (unbounded := lacking(ranges)):
        notes.caution(f"{model.what} has a range, but its elements {unbounded} have none to map to")

    ops += [*_adjust(model, env.tag.dim), *to_env_order, *_adjust(env, env.tag.dim)]
    if binary:
        ops.append(Sign(collapsed(_binary_outputs(own, has_threshold) for own in env.ranges)))
    if env.tag.clip and env.tag.range:
        ops.append(Clamp(env.tag.range))
    return ops


def _lacks_signs(own: Range | None) -> bool:
    """If it cannot take -1 and +1, a binary choice is made about zero and sent to its ends."""
    return own is not None and not own[0] <= -1 < 1 <= own[1]


def _binary_outputs(own: Range | None, has_threshold: bool) -> tuple[float, float, float]:
    ends = own if _lacks_signs(own) else None
    low, high = ends or _SIGNS
    return low, high if has_threshold else low if ends else 0.0, high


def _rotation(model: Side, env: Side) -> list[Op]:
    encodings = paired_encodings(model.what, model.tag.encoding, env)
    if encodings is None or encodings[0] == encodings[1]:
        if model.tag.dim != env.tag.dim:
            raise AdapterResolutionError(
                f"{model.what} has {model.tag.dim} elements, but {env.what} has {env.tag.dim}; "
                "correct the dim, or split off the surplus as an Actuator with no role"
            )
        return []
    if isinstance(model.tag.scale, tuple) or isinstance(model.tag.offset, tuple):
        raise AdapterResolutionError(
            f"{model.what} has a scale or offset for each axis of {encodings[1]}, but these apply "
            f"after it becomes {encodings[0]}; give one number, or apply them in the model"
        )
    return [Rotate(encodings[1], encodings[0])]


def _adjust(side: Side, width: int) -> list[Op]:
    ops = scale_and_offset(side.what, side.tag, width)
    if side.tag.invert:
        ops.append(Scale(-1.0))
    if side.tag.threshold:
        ops.append(Shift(-side.tag.threshold))
    return ops
