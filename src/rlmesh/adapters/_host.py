"""The steps that stay in Python: text, image codecs and a user's own code."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.payload import ABSENT
from rlmesh.adapters._plan import Camera, CustomPlan, Rewrite, TextPlan

Bridge = Callable[[Any], Any]  # converts a tree of values to or from a framework
Maker = Callable[[Any, Bridge | None], Any]


def text_reader(plan: TextPlan) -> Maker:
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


def custom_caller(plan: CustomPlan) -> Maker:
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


def rewriter(rewrites: Sequence[Rewrite], arm: str) -> Callable[[NDArray[Any]], NDArray[Any]]:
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


def decoder(camera: Camera) -> Callable[[bytes], NDArray[Any]]:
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
