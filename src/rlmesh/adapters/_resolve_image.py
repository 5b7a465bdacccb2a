"""Plans an image input: which camera, what geometry, what numbers and how many frames."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import get_args

import numpy as np

from rlmesh.adapters._binding import DTYPES, ResolveContext, no_counterpart
from rlmesh.adapters._declaration import (
    MAX_AXES,
    MAX_IMAGE_ROW,
    MAX_IMAGE_SIDE,
    MAX_LEAF_BYTES,
    MAX_STACK_SPAN,
    Keys,
    as_tuple,
)
from rlmesh.adapters._inputs import Image
from rlmesh.adapters._offers import Offer
from rlmesh.adapters._plan import AdapterResolutionError, AdvisoryLog, Axis, Camera, ImagePlan, Tone
from rlmesh.adapters._tags import ImageTag
from rlmesh.adapters._vocabulary import FitMode, Resample, is_ad_hoc

_CHOICES = {
    "resample": get_args(Resample),
    "crop_mode": ("zoom", "slice"),
    "channel_order": ("rgb", "bgr"),
    "dtype": DTYPES,
}
Size = tuple[int, int]
_SMALLEST_CROP = 1e-6  # a narrower span is lost in the rounding of pixel positions


def plan_image(what: str, keys: Keys, image: Image, context: ResolveContext) -> ImagePlan:
    for name, choices in _CHOICES.items():
        if getattr(image, name) not in choices:
            raise AdapterResolutionError(
                f"{what} has the unknown {name} {getattr(image, name)!r}; use one of {choices}"
            )
    if 0 in (image.height, image.width, image.channels):
        raise AdapterResolutionError(f"{what} has a size of 0; leave it out to keep the camera's")
    offer = _find_camera(what, image, context)
    plan = (
        _plan_blank(what, keys, image)
        if offer is None
        else _plan_from_camera(what, keys, image, offer, context)
    )
    plan = replace(
        plan,
        tone=_plan_tone(what, image, plan.camera.channels),
        lead_dims=image.lead_dims,
        offsets=_stack_offsets(what, image),
        stack_pad=image.stack_pad,
    )
    _check_size(what, plan)
    return plan


def _find_camera(
    what: str, image: Image, context: ResolveContext
) -> Offer[ImageTag, Camera] | None:
    """The camera that feeds this input, or None if it is optional and gets blank frames."""
    cameras = context.offers.images
    if (offer := context.find_offer(what, image, cameras)) is not None:
        return offer
    if image.optional:
        context.notes.caution(f"{what} gets blank frames, since the env has no {image.role!r}")
        return None
    if (
        context.substitute_camera
        and len(cameras) == 1
        and image.part is None
        and not is_ad_hoc(image.role)
    ):
        context.notes.caution(
            f"{what} wants {image.role!r} but gets the env's only camera, {cameras[0].tag.role!r}"
        )
        return cameras[0]
    fix = "Tag such a camera, or pass optional=True with a size and channels for blank frames"
    raise no_counterpart(what, image, cameras, "cameras", fix)


def _plan_blank(what: str, keys: Keys, image: Image) -> ImagePlan:
    """The geometry of the constant frames that stand in for a camera which the env lacks."""
    if image.height is None or image.width is None or image.channels is None:
        raise AdapterResolutionError(
            f"{what} is optional and the env has no {image.role!r}; "
            "give it height, width and channels so that a blank frame can stand in"
        )
    return ImagePlan(
        keys,
        camera=Camera((), image.role, image.height, image.width, image.channels),
        blank=image.fill or 0,
        rows=Axis.whole(image.height),
        columns=Axis.whole(image.width),
    )


def _plan_from_camera(
    what: str, keys: Keys, image: Image, offer: Offer[ImageTag, Camera], context: ResolveContext
) -> ImagePlan:
    """Check that the camera can give what the input asks, and plan its flips and geometry."""
    camera, swap = offer.source, image.channel_order == "bgr"
    needs = {
        f"channels={image.channels}": image.channels,
        'channel_order="bgr"': 3 if swap else None,
        "jpeg_quality": 3 if image.jpeg_quality else None,
    }
    for option, channels in needs.items():
        if channels not in (None, camera.channels):
            raise AdapterResolutionError(
                f"{what} needs {channels} channels for {option}, but {offer.what} has "
                f"{camera.channels} as {camera.layout}; check the tag's layout, or drop the option"
            )
    black, white = camera.black_and_white
    if camera.dtype.startswith("float") and not 0 < white - black < 1e38:
        raise AdapterResolutionError(
            f"{what} cannot tell black from white in {offer.what}, whose bounds are "
            f"{camera.bounds}; give its Box the bounds of its pixels"
        )
    if image.render not in (None, (camera.height, camera.width)):
        raise AdapterResolutionError(
            f"{what} expects frames rendered at {image.render}, but {offer.what} is "
            f"{camera.height}x{camera.width}; render the camera at that size"
        )
    rows, columns = _plan_axes(what, image, camera, context.notes)
    turn = image.upside_down != offer.tag.upside_down
    return ImagePlan(
        keys,
        camera=camera,
        flip_rows=turn != (image.flip_vertical != offer.tag.flip_vertical),
        flip_columns=turn,
        jpeg_quality=image.jpeg_quality,
        rows=rows,
        columns=columns,
        resample=image.resample,
        swap_channels=swap,
    )


def _plan_tone(what: str, image: Image, channels: int) -> Tone:
    """Plan how uint8 levels become the model's numbers, and check that its dtype holds them."""

    def per_channel(
        name: str, given: float | Sequence[float] | None, default: float
    ) -> tuple[float, ...]:
        if not isinstance(given, Sequence):
            return (default if given is None else given,) * min(channels, MAX_IMAGE_ROW)
        if len(given) != channels:
            raise AdapterResolutionError(
                f"{what} has {len(given)} values for {name}, but {channels} channels"
            )
        return tuple(given)

    span = (0.0, 1.0) if image.normalize is True else image.normalize or None
    tone = Tone(normalize=span, dtype=image.dtype, layout=image.layout)
    if image.mean is not None or image.std is not None:
        if not all(np.float32(std) > 0 for std in as_tuple(image.std)):
            raise AdapterResolutionError(f"{what} needs a positive std, got {image.std}")
        mean, std = per_channel("mean", image.mean, 0.0), per_channel("std", image.std, 1.0)
        tone = replace(tone, mean=mean, std=std)
    if np.dtype(tone.dtype).kind != "f" and (tone.mean or (span and not _stays_whole(span, tone))):
        raise AdapterResolutionError(
            f'{what} is normalised to values that {tone.dtype} cannot hold; pass dtype="float32"'
        )
    return tone


def _stays_whole(span: tuple[float, float], tone: Tone) -> bool:
    """Whether every level, once normalised to `span`, fits the integer dtype exactly."""
    low, high = np.array(span, np.float32)
    values = low + np.arange(256, dtype=np.float32) / np.float32(255) * (high - low)
    with np.errstate(invalid="ignore"):
        return bool((values.astype(tone.dtype) == values).all())


def _stack_offsets(what: str, image: Image) -> tuple[int, ...]:
    """The steps whose frames are stacked, counted back from the present one, which is 0."""
    offsets = tuple(range(1 - image.stack, 1) if image.offsets is None else image.offsets)
    if len(offsets) != image.stack or offsets[-1] != 0 or any(a >= b for a, b in pairwise(offsets)):
        raise AdapterResolutionError(
            f"{what} has stack={image.stack}, so needs as many offsets rising to 0, not {offsets}"
        )
    if 1 - offsets[0] > MAX_STACK_SPAN:
        raise AdapterResolutionError(
            f"{what} looks back over {1 - offsets[0]} steps; the limit is {MAX_STACK_SPAN}"
        )
    if image.stack_pad == "black" and image.stack == 1:
        raise AdapterResolutionError(f'{what} has stack_pad="black" but no stack; set stack')
    return offsets


def _check_size(what: str, plan: ImagePlan) -> None:
    camera = plan.camera
    if plan.lead_dims > MAX_AXES:
        raise AdapterResolutionError(f"{what} has lead_dims over the limit of {MAX_AXES}")
    kept = plan.span * np.dtype(plan.tone.dtype).itemsize
    for height, width, copies in (
        (camera.height, camera.width, 1),
        (plan.rows.size, plan.columns.size, kept),
    ):
        if (
            max(height, width) > MAX_IMAGE_SIDE
            or width * camera.channels > MAX_IMAGE_ROW
            or math.prod((height, width, camera.channels, copies)) > MAX_LEAF_BYTES
        ):
            raise AdapterResolutionError(
                f"{what} needs frames of {height}x{width}x{camera.channels} kept for {plan.span} "
                f"steps; the limits are {MAX_IMAGE_SIDE} pixels a side, {MAX_IMAGE_ROW} "
                f"values a row and {MAX_LEAF_BYTES} bytes in all"
            )


def _plan_axes(what: str, image: Image, camera: Camera, notes: AdvisoryLog) -> tuple[Axis, Axis]:
    """Turn an image's crop, size and fit into what happens to its rows and to its columns."""
    share = image.crop or math.sqrt(image.crop_area or 1)
    if share < _SMALLEST_CROP:
        raise AdapterResolutionError(f"{what} crops to {share:g} of a side, which leaves nothing")
    full = (camera.height, camera.width)
    cut = (_pixels(full[0] * share, full[0]), _pixels(full[1] * share, full[1]))
    if image.crop_mode == "slice":
        axes = [replace(Axis.whole(k), start=(n - k) // 2) for n, k in zip(full, cut, strict=True)]
    else:
        axes = [replace(Axis.whole(n), zoom=share) for n in full]
    if image.height is None and image.width is None:
        return axes[0], axes[1]

    target = (image.height or full[0], image.width or full[1])
    fit = _choose_fit(what, image, camera, cut, target)
    spans = [axis.length * axis.zoom for axis in axes]
    resized = _resized_size(fit, spans, target)
    if fit in ("crop", "pad") or resized != target:
        verb = "crops" if fit == "crop" else "pads"
        notes.info(f"{what} {verb} {cut[0]}x{cut[1]} frames to fit {target[0]}x{target[1]}")
    rows, columns = map(_centred, axes, resized, target)
    return rows, columns


def _round_half_up(value: float) -> int:
    return math.floor(value + 0.5)


def _pixels(length: float, most: int) -> int:
    """A length in whole pixels, from 1 to `most`."""
    return min(max(_round_half_up(length), 1), most)


def _choose_fit(what: str, image: Image, camera: Camera, cut: Size, target: Size) -> str:
    """The first of the input's fits that needs no upscaling, unless it allows that.

    `cut` is the size of the frame once it is cropped.
    """
    fits = [fit for fit in as_tuple(image.fit) if fit in get_args(FitMode)]
    if image.fit is not None and not fits:
        raise AdapterResolutionError(
            f"{what} has the unknown fit {image.fit!r}; use one of {get_args(FitMode)}"
        )
    sizes = (
        f"{what} wants {target[0]}x{target[1]}, but env leaf {camera.name!r} "
        f"{'is' if cut == (camera.height, camera.width) else 'crops to'} {cut[0]}x{cut[1]}"
    )
    # openpi's rounding can lose a pixel even when the aspect is kept, and its policies saw that.
    if cut[0] * target[1] == cut[1] * target[0] and fits[:1] != ["pad_floor"]:
        fits = ["stretch"]
    if not fits:
        raise AdapterResolutionError(
            f'{sizes}, another aspect ratio; choose fit="stretch", "crop" or "pad"'
        )
    grows = (target[0] > cut[0], target[1] > cut[1])
    for fit in fits:
        if image.allow_upscale or not (all(grows) if fit.startswith("pad") else any(grows)):
            return str(fit)
    raise AdapterResolutionError(f"{sizes}; render the camera larger, or pass allow_upscale=True")


def _resized_size(fit: str, spans: list[float], target: Size) -> Size:
    """The size to resize to under this fit, before cropping or padding to the target."""
    (height, width), (h, w) = spans, target
    if fit == "crop":
        scale = max(h / height, w / width)
        return max(h, _round_half_up(height * scale)), max(w, _round_half_up(width * scale))
    if fit == "pad":
        scale = min(h / height, w / width)
        return _pixels(height * scale, h), _pixels(width * scale, w)
    if fit == "pad_floor":
        ratio = max(width / w, height / h)
        return max(int(height / ratio), 1), max(int(width / ratio), 1)
    return target


def _centred(axis: Axis, resized: int, size: int) -> Axis:
    """Centre the resized axis on `size`. An odd pixel is cut from, or added to, the far end."""
    keep = min(resized, size)
    before = (size - keep) // 2
    return replace(
        axis,
        resized=resized,
        skip=(resized - keep) // 2,
        keep=keep,
        before=before,
        after=size - keep - before,
    )
