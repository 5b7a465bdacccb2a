"""The range of each element of a state or an action, and mapping between two sets of them."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlmesh.adapters._errors import AdapterResolutionError
from rlmesh.adapters._plan import Op, Pick, Remap
from rlmesh.adapters._roles import Range

T = TypeVar("T")

Ranges: TypeAlias = Sequence[Range | None]
"""One for each element, or a single one for them all. None stands for no range."""

_AS_IT_IS = (0.0, 1.0), (0.0, 1.0)


def bounds_of(space: Any, elements: slice) -> Ranges:
    """The finite bounds that a Box gives to each of these elements."""
    if not isinstance(space, spaces.Box):
        return (None,)
    low, high = space.low.ravel()[elements], space.high.ravel()[elements]
    return _ranges(low[:1], high[:1]) if _is_uniform(low, high) else _ranges(low, high)


def shared_bounds(box: spaces.Box) -> Range | None:
    """The finite bounds that all of its elements have in common."""
    low, high = box.low.ravel(), box.high.ravel()
    return _ranges(low[:1], high[:1])[0] if _is_uniform(low, high) else None


def _is_uniform(low: NDArray[Any], high: NDArray[Any]) -> bool:
    return bool((low == low[:1]).all() and (high == high[:1]).all())


def _ranges(low: NDArray[Any], high: NDArray[Any]) -> Ranges:
    finite = _is_bound(low) & _is_bound(high)
    if not finite.any():
        return (None,)
    pairs = zip(low.astype(float).tolist(), high.astype(float).tolist(), strict=True)
    return [pair if is_finite else None for pair, is_finite in zip(pairs, finite, strict=True)]


def _is_bound(ends: NDArray[Any]) -> NDArray[np.bool_]:
    """Envs often write "no bound" as the largest number, and float32's even in a float64 Box."""
    largest = float(np.finfo(np.float16 if ends.dtype == np.float16 else np.float32).max)
    if ends.dtype.kind in "iu" and ends.itemsize >= 4:
        largest = float(np.iinfo(ends.dtype).max)
    sizes: NDArray[np.float64] = np.abs(ends.astype(float))
    return sizes < largest


def collapsed(values: Iterable[T]) -> tuple[T, ...]:
    """A value for each element, or just one if they are all the same."""
    each = tuple(values)
    return each[:1] if len(set(each)) == 1 else each


def picked(ranges: Ranges, ops: Iterable[Op]) -> Ranges:
    """The ranges of the elements that `ops` keep, in their new order."""
    for op in ops:
        if isinstance(op, Pick) and len(ranges) > 1:
            ranges = collapsed(ranges[index] for index in op.indices)
    return ranges


def remap(what: str, pairs: Iterable[tuple[Range | None, Range | None]]) -> list[Op]:
    """Maps each element from its first range to its second. One that lacks either is kept."""
    each = [(old, new) if old and new else _AS_IT_IS for old, new in pairs]
    sources, targets = collapsed(old for old, _ in each), collapsed(new for _, new in each)
    with np.errstate(over="ignore", invalid="ignore"):
        widths = np.diff(np.array([*sources, *targets], np.float32)).ravel()
    usable = np.isfinite(widths)
    # An element that its bounds hold still is ordinary among others, but not as the whole source.
    usable[0] &= widths[0] > 0 or len(sources) > 1
    if not usable.all():
        index = int(usable.argmin())
        raise AdapterResolutionError(
            f"{what} cannot be mapped {'from' if index < len(sources) else 'to'} the range "
            f"{(*sources, *targets)[index]}, whose width is {widths[index]} in float32; "
            "correct that range, or declare none on the model's side"
        )
    return [] if sources == targets else [Remap(sources, targets)]


def lacking(ranges: Ranges) -> list[int]:
    """Which elements have no range, if only some have none."""
    return [index for index, one in enumerate(ranges) if one is None] if any(ranges) else []
