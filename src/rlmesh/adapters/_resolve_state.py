"""Plans a state input: a piece for each part, then the shape of the whole."""

import math
from collections.abc import Sequence

from rlmesh.adapters._binding import (
    DTYPES,
    ResolveContext,
    check_conventions,
    check_custom_encoding,
    check_labels,
    encodings_of,
    find_offer,
    no_counterpart,
    paired_encodings,
    ranges_picked,
    remap,
    reorder,
    scale_and_offset,
    unbounded_indices,
)
from rlmesh.adapters._declaration import MAX_AXES, MAX_VECTOR_WIDTH, Keys
from rlmesh.adapters._inputs import Concat, Constant, State, options_set, parts_of
from rlmesh.adapters._offers import Offer, Ranges
from rlmesh.adapters._plan import (
    AdapterResolutionError,
    AdvisoryLog,
    Fill,
    Load,
    Op,
    Pick,
    Piece,
    Rewrite,
    Rotate,
    StatePlan,
)
from rlmesh.adapters._tags import Field, StateTag
from rlmesh.adapters._vocabulary import ROTATION_DIMS, CustomEncoding, Range, role_name


def plan_state(what: str, keys: Keys, leaf: State | Concat, context: ResolveContext) -> StatePlan:
    if leaf.dtype not in DTYPES:
        raise AdapterResolutionError(
            f"{what} has the unknown dtype {leaf.dtype!r}; use one of {DTYPES}"
        )
    pieces, rewrites, width = [], [], 0
    absent, unmapped, rescaled = [], [], []
    for part in parts_of(leaf):
        if isinstance(part, Constant):
            piece = Piece("constant", part.dim, (Fill(part.fill, part.dim),))
        elif part.source == "action":
            piece = _plan_previous(what, part, context)
        else:
            name = what if part is leaf else f"{what} ({part.role})"
            if isinstance(part.encoding, CustomEncoding):
                _check_custom_part(name, leaf, part, part.encoding, context)
                rewrites.append(Rewrite(name, width, part.encoding))
            offer = context.find_offer(what, part, context.offers.states)
            if offer is None:
                piece = _plan_absent(what, part, context)
                absent.append(part.role)
            else:
                piece = _plan_observed(name, part, offer, context)
                if part.range and not any(_ranges_after(piece.ops, offer)):
                    unmapped.append(part.role)
                if part.range and float in (type(part.scale), type(part.offset)):
                    rescaled.append(part.role)
        pieces.append(piece)
        width += piece.width

    if absent:
        context.notes.caution(f"{what} is filled in for {absent}, which the env lacks")
    if unmapped:
        context.notes.info(f"{what} has a range for {unmapped}, but the env has none to map from")
    if rescaled:
        context.notes.info(f"{what} maps {rescaled} to a range, then scales or offsets it as well")
    size = width if leaf.pad_to is None else leaf.pad_to
    if size < width:
        raise AdapterResolutionError(f"{what} has {width} elements, over its pad_to={size}")
    if size > MAX_VECTOR_WIDTH:
        raise AdapterResolutionError(f"{what} has {size} elements; the limit is {MAX_VECTOR_WIDTH}")
    return StatePlan(
        keys,
        pieces=tuple(pieces),
        clip=leaf.clip,
        padding=size - width,
        dtype=leaf.dtype,
        shape=_shape(what, leaf, size),
        as_list=leaf.container == "list",
        rewrites=tuple(rewrites),
    )


def _plan_observed(
    what: str, part: State, env: Offer[StateTag | Field, Load], context: ResolveContext
) -> Piece:
    """The piece for a part that the env offers."""
    check_conventions(what, part, env, context.notes)
    ops: list[Op] = [env.source]
    width = env.source.count
    if part.labels is not None:
        check_labels(what, part.labels, env)
        ops += reorder(env.tag.labels or (), part.labels)
    encodings = paired_encodings(what, part.encoding, env)
    if encodings and (encodings[0] != encodings[1] or part.post_rotate):
        if encodings[0] == "gravity_xyz":
            raise AdapterResolutionError(
                f"{what} needs a whole rotation, but {env.what} is gravity_xyz, which has no yaw; "
                "take it as gravity_xyz with no post_rotate, or tag a full rotation"
            )
        ops.append(Rotate(*encodings, part.post_rotate))
        width = ROTATION_DIMS[encodings[1]]
    if part.index is not None:
        wanted = range(part.index, part.index + 1)
    else:
        wanted = range(width if part.dim is None else part.dim)
    if not wanted or wanted.stop > width:
        option = f"dim={part.dim}" if part.index is None else f"index={part.index}"
        raise AdapterResolutionError(
            f"{what} asks for {option}, but {env.what} gives {width} elements"
        )
    if len(wanted) != width:
        ops.append(Pick(wanted))
    if part.range:
        ops += _to_range(what, _ranges_after(ops, env), part.range, context.notes)
    ops += scale_and_offset(what, part, len(wanted))
    return Piece(role_name(env.tag.role, env.tag.part), len(wanted), tuple(ops))


def _ranges_after(ops: Sequence[Op], env: Offer[StateTag | Field, Load]) -> Ranges:
    """The ranges of the env's elements after these steps.

    The elements of a converted rotation are new ones, so only a range shared by all holds.
    """
    is_converted = any(isinstance(op, Rotate) for op in ops)
    return (None,) if is_converted and len(env.ranges) > 1 else ranges_picked(env.ranges, ops)


def _to_range(what: str, ranges: Ranges, target: Range, notes: AdvisoryLog) -> list[Op]:
    ops = remap(what, ((source, target) for source in ranges))
    if unbounded := unbounded_indices(ranges):
        notes.caution(f"{what} has a range, but its elements {unbounded} have none to map from")
    if fixed := [index for index, one in enumerate(ranges) if one and one[0] == one[1]]:
        notes.caution(
            f"{what} has the middle of its range for the elements {fixed}, whose bounds are equal"
        )
    return ops


def _plan_absent(what: str, part: State, context: ResolveContext) -> Piece:
    """The piece that fills in for an optional part which the env lacks."""
    if not part.optional:
        fix = "Tag such a leaf, or pass optional=True to have it filled in"
        raise no_counterpart(what, part, context.offers.states, "state roles", fix)
    widths = [ROTATION_DIMS[name] for name in encodings_of(what, part.encoding)]
    width = 1 if part.index is not None else len(part.labels or ()) or part.dim or sum(widths[:1])
    if not width:
        raise AdapterResolutionError(
            f"{what} is optional and the env has no {part.role!r}; "
            "give it a dim, labels or an encoding so that its width is known"
        )
    ops = (Fill(part.fill, width), *scale_and_offset(what, part, width))
    return Piece(f"absent {role_name(part.role, part.part)}", width, ops)


def _plan_previous(what: str, part: State, context: ResolveContext) -> Piece:
    """The piece for a part that reads the model's own output of the last step."""
    own = find_offer(what, part, context.outputs, context.notes)
    if own is None:
        fix = "Previous reads an actuator of the model's own output"
        raise no_counterpart(what, part, context.outputs, "model actuators", fix)
    if part.dim not in (None, own.tag.dim):
        raise AdapterResolutionError(f"{what} has dim={part.dim}, but {own.what} has {own.tag.dim}")
    ops: list[Op] = [Load(None, own.source.start, own.tag.dim, part.fill)]
    if part.labels is not None:
        check_labels(what, part.labels, own)
        ops += reorder(own.tag.labels or (), part.labels)
    return Piece(f"previous {role_name(part.role, own.tag.part)}", own.tag.dim, tuple(ops))


def _check_custom_part(
    what: str, leaf: State | Concat, part: State, encoding: CustomEncoding, context: ResolveContext
) -> None:
    extra = options_set(part, ("index", "optional")) + options_set(leaf, ("reshape", "container"))
    if part.dim not in (None, encoding.width):
        extra.append("dim")
    if extra:
        raise AdapterResolutionError(
            f"{what} has a custom encoding, which rewrites a whole rotation within a flat array; "
            f"drop {extra}"
        )
    check_custom_encoding(what, encoding, "from_base", context.check_inverse)


def _shape(what: str, leaf: State | Concat, size: int) -> tuple[int, ...]:
    if leaf.reshape is None:
        return (size,)
    if len(leaf.reshape) > MAX_AXES:
        raise AdapterResolutionError(f"{what} reshapes to more than {MAX_AXES} axes")
    rest = math.prod(n for n in leaf.reshape if n != -1)
    shape = tuple(size // max(rest, 1) if n == -1 else n for n in leaf.reshape)
    if math.prod(shape) != size:
        raise AdapterResolutionError(
            f"{what} has {size} elements, which do not reshape to {leaf.reshape}"
        )
    return shape
