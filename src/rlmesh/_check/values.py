"""Observations and rewards against what the env declares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlmesh import spaces
from rlmesh._check.findings import Finding
from rlmesh._data.values import Path, children, path_name, shape_error

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_MOST_SHOWN = 3
# For each check: what a pass means, and the advice otherwise.
CHECKS = {
    "shapes": ("every value has the form of its space", "make the space and the values agree"),
    "dtypes": (
        "every value has the dtype of its space",
        "cast the value or correct the space, as other clients get it cast",
    ),
    "bounds": (
        "every value is within its space",
        "correct the space or the value, as adapters scale by the bounds",
    ),
    "nan": ("no NaN, and every reward is finite", "find where the env diverges"),
}


class Values:
    """Keeps each leaf's first fault of each kind, and whether that is fatal."""

    def __init__(self, space: Any) -> None:
        self._space = space
        self._faults: dict[str, dict[tuple[str, bool], str]] = {check: {} for check in CHECKS}

    def _note(self, check: str, name: str, detail: str, *, fatal: bool = True) -> None:
        self._faults[check].setdefault((name, fatal), f"{name} {detail}")

    def see_reward(self, reward: Any) -> None:
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            self._note("shapes", "the reward", f"is {repr(reward)[:40]}, not a number")
        elif not np.isfinite(array).all():
            self._note("nan", "the reward", f"is {array.item()}")

    def see(self, observation: Any) -> None:
        if self._space is not None:
            self._walk(self._space, observation, ())

    def _walk(self, space: Any, value: Any, path: Path) -> None:
        name = path_name("observation", path)
        if (inner := children(space)) is None:
            self._leaf(name, space, value)
            return
        if not isinstance(value, Mapping if isinstance(space, spaces.Dict) else tuple | list):
            kinds = type(value).__name__, type(space).__name__
            self._note("shapes", name, "is of type {}, but its space is a {}".format(*kinds))
            return
        parts = value if isinstance(value, Mapping) else dict(enumerate(value))
        if set(parts) != set(inner):
            self._note("shapes", name, f"has {list(parts)}, but its space has {list(inner)}")
        for key, child in inner.items():
            if key in parts:
                self._walk(child, parts[key], (*path, key))

    def _leaf(self, name: str, space: Any, value: Any) -> None:
        if isinstance(space, _ARRAYS):
            self._array(name, space, value)
        elif isinstance(space, spaces.Text) and not isinstance(value, str):
            self._note("shapes", name, f"is of type {type(value).__name__}, not a string")
        elif not isinstance(space, spaces.Opaque) and not space.contains(value):
            self._note("bounds", name, f"is outside its space: {repr(value)[:60]}", fatal=False)

    def _array(self, name: str, space: Any, value: Any) -> None:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            self._note("dtypes", name, f"is {repr(value)[:40]}, not numbers")
            return
        if np.isnan(array).any():
            self._note("nan", name, "holds NaN")
        is_box = isinstance(space, spaces.Box)
        # Python's numbers have no width, and any integer type holds a choice.
        typed = is_box and hasattr(value, "dtype")
        rounded = array.dtype.kind == "f" and space.dtype.kind != "f"
        if rounded or (typed and array.dtype != space.dtype):
            detail = f"is {array.dtype}, but its space is {space.dtype}"
            self._note("dtypes", name, detail, fatal=bool(rounded and (array % 1).any()))
        if array.shape != space.shape:
            self._note("shapes", name, str(shape_error("", array.shape, space.shape)).strip())
            return
        low, high, array = (x.ravel() for x in np.broadcast_arrays(*_ends(space), array))
        if space.dtype.kind == "f":  # 0.7 is not above a float32 bound of 0.7
            array = array.astype(space.dtype)
        if (outside := (array < low) | (array > high)).any():
            i = outside.argmax()
            detail = f"has {array[i]:g} at element {i}, outside [{low[i]:g}, {high[i]:g}]"
            self._note("bounds", name, detail, fatal=not is_box)

    def finding(self, check: str) -> Finding:
        faults, (fine, advice) = self._faults[check], CHECKS[check]
        if self._space is None and not faults:
            return Finding("skip", "the env has no observation_space")
        if not faults:
            return Finding("pass", fine)
        worst_first = sorted(faults, key=lambda key: not key[1])
        shown = [faults[key] for key in worst_first[:_MOST_SHOWN]]
        if len(faults) > len(shown):
            shown.append(f"and {len(faults) - len(shown)} more")
        return Finding("fail" if worst_first[0][1] else "warn", "; ".join(shown), advice)


def _ends(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (count - 1)
