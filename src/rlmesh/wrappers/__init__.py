"""Wrappers with which an env draws only the frames that someone reads."""

from rlmesh.wrappers._cameras import Cameras
from rlmesh.wrappers._robosuite import Robosuite

__all__ = ["Cameras", "Robosuite"]
