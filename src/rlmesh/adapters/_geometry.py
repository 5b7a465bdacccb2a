"""Turns an image's crop, size and fit into what happens along each axis."""

import math
from dataclasses import replace
from typing import get_args

from rlmesh.adapters._errors import AdapterResolutionError, Notes
from rlmesh.adapters._freeze import listed
from rlmesh.adapters._image_input import Image
from rlmesh.adapters._plan import Axis, Camera
from rlmesh.adapters._roles import FitMode

Size = tuple[int, int]
_SMALLEST_CROP = 1e-6  # a narrower span is lost in the rounding of pixel positions


def plan_axes(what: str, image: Image, camera: Camera, notes: Notes) -> tuple[Axis, Axis]:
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
    resized = _fitted(fit, spans, target)
    if fit in ("crop", "pad") or resized != target:
        verb = "crops" if fit == "crop" else "pads"
        notes.info(f"{what} {verb} {cut[0]}x{cut[1]} frames to fit {target[0]}x{target[1]}")
    rows, columns = map(_place, axes, resized, target)
    return rows, columns


def _round(value: float) -> int:
    return math.floor(value + 0.5)


def _pixels(length: float, most: int) -> int:
    return min(max(_round(length), 1), most)


def _choose_fit(what: str, image: Image, camera: Camera, cut: Size, target: Size) -> str:
    fits = [fit for fit in listed(image.fit) if fit in get_args(FitMode)]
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


def _fitted(fit: str, spans: list[float], target: Size) -> Size:
    (height, width), (h, w) = spans, target
    if fit == "crop":
        scale = max(h / height, w / width)
        return max(h, _round(height * scale)), max(w, _round(width * scale))
    if fit == "pad":
        scale = min(h / height, w / width)
        return _pixels(height * scale, h), _pixels(width * scale, w)
    if fit == "pad_floor":
        ratio = max(width / w, height / h)
        return max(int(height / ratio), 1), max(int(width / ratio), 1)
    return target


def _place(axis: Axis, resized: int, size: int) -> Axis:
    """Centres the resized axis on `size`. An odd pixel is cut from, or added to, the far end."""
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
