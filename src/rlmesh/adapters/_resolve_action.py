"""Plans the action: a piece for each of the env's actuators, taken from the model's output."""

from collections.abc import Sequence

from rlmesh.adapters._binding import (
    ResolveContext,
    check_conventions,
    check_custom_encoding,
    check_labels,
    collapse_uniform,
    find_offer,
    no_counterpart,
    paired_encodings,
    ranges_picked,
    remap,
    reorder,
    scale_and_offset,
    unbounded_indices,
)
from rlmesh.adapters._offers import Offer
from rlmesh.adapters._plan import (
    ActionPlan,
    AdapterResolutionError,
    AdvisoryLog,
    Clamp,
    Fill,
    Load,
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

ActuatorOffer = Offer[Actuator, Load]

_SIGNS: Range = (-1.0, 1.0)


def plan_action(
    env_action: Action, driven: Sequence[ActuatorOffer], output: Action, context: ResolveContext
) -> ActionPlan:
    """Plan the env's action from the model's `output`. `driven` are the env's actuators."""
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
            check_custom_encoding(model.what, model.tag.encoding, "to_base", context.check_inverse)
            rewrites.append(Rewrite(model.what, model.source.start, model.tag.encoding))
    return ActionPlan(
        model_width=output.dim,
        pieces=tuple(_plan_actuator(env, context) for env in driven),
        clip=env_action.clip,
        rewrites=tuple(rewrites),
    )


def _plan_actuator(env: ActuatorOffer, context: ResolveContext) -> Piece:
    """The piece for one of the env's actuators: the model's counterpart, or else its fill."""
    actuator, fill = env.tag, (Fill(env.tag.fill, env.tag.dim),)
    if actuator.role is None:
        return Piece("no role", actuator.dim, fill)
    title = role_name(actuator.role, actuator.part)
    model = find_offer(env.what, actuator, context.outputs, context.notes)
    if model is not None:
        return Piece(title, actuator.dim, tuple(_conversion_ops(model, env, context.notes)))
    if not actuator.optional:
        fix = "Add it to the model's output, or tag it optional=True to hold it at its fill"
        raise no_counterpart(env.what, actuator, context.outputs, "model actuators", fix)
    context.notes.caution(f"{env.what} is held at {actuator.fill:g}; the model does not drive it")
    return Piece(title, actuator.dim, fill)


def _conversion_ops(model: ActuatorOffer, env: ActuatorOffer, notes: AdvisoryLog) -> list[Op]:
    """The steps from one of the model's actuators to the env's.

    They are: rotation, range, the model's own adjustments, order of labels, the env's adjustments,
    the binary choice, and clipping.
    """
    check_conventions(model.what, model.tag, env, notes)
    ops: list[Op] = [model.source, *_rotation_ops(model, env)]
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
        ranges = ranges_picked(ranges, reorder(env.tag.labels or (), model.tag.labels))

    def mapped(own: Range | None) -> tuple[Range | None, Range | None]:
        if binary and _lacks_signs(own) and (model.tag.range or not has_threshold):
            return model.tag.range or own, _SIGNS
        return model.tag.range, own

    if binary or model.tag.range:
        ops += remap(model.what, map(mapped, ranges))
    if model.tag.range and not any(ranges):
        notes.info(f"{model.what} has a range, but {env.what} has none to map it to")
    elif model.tag.range and (unbounded := unbounded_indices(ranges)):
        notes.caution(f"{model.what} has a range, but its elements {unbounded} have none to map to")

    ops += [*_adjustment_ops(model, env.tag.dim), *to_env_order, *_adjustment_ops(env, env.tag.dim)]
    if binary:
        ops.append(
            Sign(collapse_uniform(_binary_outputs(own, has_threshold) for own in env.ranges))
        )
    if env.tag.clip and env.tag.range:
        ops.append(Clamp(env.tag.range))
    return ops


def _lacks_signs(own: Range | None) -> bool:
    """Whether a range leaves out -1 or +1.

    If so, a binary choice is made about zero, and then sent to the ends of the range.
    """
    return own is not None and not own[0] <= -1 < 1 <= own[1]


def _binary_outputs(own: Range | None, has_threshold: bool) -> tuple[float, float, float]:
    """What a binary actuator with this range gets below zero, at zero and above it."""
    ends = own if _lacks_signs(own) else None
    low, high = ends or _SIGNS
    return low, high if has_threshold else low if ends else 0.0, high


def _rotation_ops(model: ActuatorOffer, env: ActuatorOffer) -> list[Op]:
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


def _adjustment_ops(actuator: ActuatorOffer, width: int) -> list[Op]:
    """The steps for one side's `scale`, `offset`, `invert` and `threshold`."""
    ops = scale_and_offset(actuator.what, actuator.tag, width)
    if actuator.tag.invert:
        ops.append(Scale(-1.0))
    if actuator.tag.threshold:
        ops.append(Shift(-actuator.tag.threshold))
    return ops
