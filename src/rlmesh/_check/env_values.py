"""The values of an env under check: the actions it is sent, and the checks of what it returns."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from rlmesh import spaces
from rlmesh._check.findings import Finding, Verdict, require
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Observation, Path, children, digest, path_name, shape_error

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_MAX_SHOWN = 3
# For each check: what a pass means, and the advice otherwise.
VALUE_CHECKS = {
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
_BLANK_ADVICE = (
    "check the camera and the OpenGL backend (MUJOCO_GL), and make and step the env on one thread"
)
_FROZEN_ADVICE = "render anew on every step, unless it is meant to be a still"


def random_actions(contract: EnvContract, rows: int) -> Iterator[Action]:
    """Yield the same random actions every time, so episodes differ only by what the env did."""
    require(contract.action_space is not None, "the env has no action_space")
    space = copy.deepcopy(contract.action_space)
    space = space if rows == 1 else batch_space(space, rows)
    space.seed(20260601)  # far from the episodes' seeds, or the env would draw the same numbers
    while True:
        yield space.sample()


class ValueChecks:
    """Checks observations against their space, and that rewards are finite numbers.

    It keeps each leaf's first fault of each kind, and whether that is fatal.
    """

    def __init__(self, space: spaces.Space[Any] | None) -> None:
        self._space = space
        self._faults: dict[str, dict[tuple[str, bool], str]] = {check: {} for check in VALUE_CHECKS}

    def _note(self, check: str, name: str, detail: str, *, fatal: bool = True) -> None:
        self._faults[check].setdefault((name, fatal), f"{name} {detail}")

    def add_reward(self, reward: object) -> None:
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            self._note("shapes", "the reward", f"is {repr(reward)[:40]}, not a number")
        elif not np.isfinite(array).all():
            self._note("nan", "the reward", f"is {array.item()}")

    def add(self, observation: Observation) -> None:
        if self._space is not None:
            self._walk(self._space, observation, ())

    def _walk(self, space: spaces.Space[Any], value: object, path: Path) -> None:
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

    def _leaf(self, name: str, space: spaces.Space[Any], value: object) -> None:
        if isinstance(space, _ARRAYS):
            self._array(name, space, value)
        elif isinstance(space, spaces.Text) and not isinstance(value, str):
            self._note("shapes", name, f"is of type {type(value).__name__}, not a string")
        elif not isinstance(space, spaces.Opaque) and not space.contains(value):
            self._note("bounds", name, f"is outside its space: {repr(value)[:60]}", fatal=False)

    def _array(self, name: str, space: Any, value: object) -> None:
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
        low, high, array = (x.ravel() for x in np.broadcast_arrays(*_bounds(space), array))
        if space.dtype.kind == "f":  # 0.7 is not above a float32 bound of 0.7
            array = array.astype(space.dtype)
        if (outside := (array < low) | (array > high)).any():
            i = outside.argmax()
            detail = f"has {array[i]:g} at element {i}, outside [{low[i]:g}, {high[i]:g}]"
            self._note("bounds", name, detail, fatal=not is_box)

    def finding(self, check: str) -> Finding:
        """Report on one of VALUE_CHECKS, over all the values so far."""
        faults, (fine, advice) = self._faults[check], VALUE_CHECKS[check]
        if self._space is None and not faults:
            return Finding("skip", "the env has no observation_space")
        if not faults:
            return Finding("pass", fine)
        worst_first = sorted(faults, key=lambda key: not key[1])
        shown = [faults[key] for key in worst_first[:_MAX_SHOWN]]
        if len(faults) > len(shown):
            shown.append(f"and {len(faults) - len(shown)} more")
        return Finding("fail" if worst_first[0][1] else "warn", "; ".join(shown), advice)


def _bounds(space: Any) -> tuple[ArrayLike, ArrayLike]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (count - 1)


def _is_blank(frame: NDArray[Any]) -> bool:
    """Whether a frame is all of one colour, whichever end its channels are at."""
    layouts = [frame.reshape(-1, 1)]
    if frame.ndim >= 3:
        layouts += [frame.reshape(-1, frame.shape[-1]), frame.reshape(len(frame), -1).T]
    return any(pixels.shape[1] <= 4 and (pixels == pixels[:1]).all() for pixels in layouts)


class FrameChecks:
    """Checks that the frames of one camera, or of render(), are neither blank nor frozen."""

    def __init__(self, *, surely_a_camera: bool) -> None:
        """A fault is only a warning if the array might be something other than a picture."""
        self._worst: Verdict = "fail" if surely_a_camera else "warn"
        self._frames = self._blanks = 0
        self._by_episode: dict[int, set[str]] = {}

    def add(self, episode: int, frame: ArrayLike) -> None:
        frame = np.asarray(frame)
        self._frames += 1
        self._blanks += not frame.size or _is_blank(frame)
        self._by_episode.setdefault(episode, set()).add(digest(frame))

    def finding(self, *, scene_moved: bool) -> Finding:
        """Report on all frames. `scene_moved` says that the observation changed in an episode."""
        count, episodes = self._frames, self._by_episode.values()
        if not count:
            return Finding("skip", "no frame was seen")
        if self._blanks == count:
            return Finding(
                self._worst, f"blank: each of {count} frames is of one colour", _BLANK_ADVICE
            )
        if 2 * self._blanks > count:
            return Finding("warn", f"blank in {self._blanks} of {count} frames", _BLANK_ADVICE)
        if any(len(frames) > 1 for frames in episodes):
            return Finding("pass", f"neither blank nor frozen in {count} frames")
        if count == len(episodes):
            return Finding("pass", "not blank")
        if scene_moved and len(set[str]().union(*episodes)) == 1:
            detail = f"frozen: all {count} frames are the same, while the observation changes"
            return Finding(self._worst, detail, _FROZEN_ADVICE)
        return Finding("warn", "frozen: it never changes within an episode", _FROZEN_ADVICE)
