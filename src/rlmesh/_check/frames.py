"""Whether a camera, or render(), shows anything."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlmesh._check.findings import Finding, Verdict
from rlmesh._data.values import digest

_BLANK = (
    "check the camera and the OpenGL backend (MUJOCO_GL), and make and step the env on one thread"
)
_FROZEN = "render anew on every step, unless it is meant to be a still"


def _is_blank(frame: Any) -> bool:
    """Of one colour, whichever end its channels are at."""
    layouts = [frame.reshape(-1, 1)]
    if frame.ndim >= 3:
        layouts += [frame.reshape(-1, frame.shape[-1]), frame.reshape(len(frame), -1).T]
    return any(pixels.shape[1] <= 4 and (pixels == pixels[:1]).all() for pixels in layouts)


class Film:
    """One source's frames."""

    def __init__(self, *, surely_a_camera: bool) -> None:
        self._worst: Verdict = "fail" if surely_a_camera else "warn"
        self._frames = self._blanks = 0
        self._by_episode: dict[int, set[str]] = {}

    def see(self, episode: int, frame: Any) -> None:
        frame = np.asarray(frame)
        self._frames += 1
        self._blanks += not frame.size or _is_blank(frame)
        self._by_episode.setdefault(episode, set()).add(digest(frame))

    def finding(self, *, scene_moved: bool) -> Finding:
        """`scene_moved`: some part of the observation changed during an episode."""
        count, episodes = self._frames, self._by_episode.values()
        if not count:
            return Finding("skip", "no frame was seen")
        if self._blanks == count:
            return Finding(self._worst, f"blank: each of {count} frames is of one colour", _BLANK)
        if 2 * self._blanks > count:
            return Finding("warn", f"blank in {self._blanks} of {count} frames", _BLANK)
        if any(len(frames) > 1 for frames in episodes):
            return Finding("pass", f"neither blank nor frozen in {count} frames")
        if count == len(episodes):
            return Finding("pass", "not blank")
        if scene_moved and len(set[str]().union(*episodes)) == 1:
            detail = f"frozen: all {count} frames are the same, while the observation changes"
            return Finding(self._worst, detail, _FROZEN)
        return Finding("warn", "frozen: it never changes within an episode", _FROZEN)
