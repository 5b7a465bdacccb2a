"""The ways in which published evaluation scripts play LIBERO."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

_CAPS = {
    "libero-spatial": 220,
    "libero-object": 280,
    "libero-goal": 300,
    "libero-10": 520,
    "libero-90": 400,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Convention:
    """The settings in which one family of scripts differs from the others."""

    name: str
    scripts: str
    """Whose scripts these are."""
    episodes: int
    caps: Mapping[str, int]
    """The most steps in an episode, for each suite."""
    frame_size: int
    seed_base: int = 0
    """The seed of a run's first episode."""
    env_seed: int | None
    """The env's seed, given once for each task. With None, each reset has its episode's seed."""
    spare_resets: int = 0
    """How often the script resets a new env before its first episode."""


OPENVLA = Convention(
    name="openvla",
    scripts="OpenVLA and OpenVLA-OFT",
    episodes=50,
    caps=_CAPS,
    frame_size=256,
    env_seed=0,
)
OPENPI = Convention(
    name="openpi", scripts="openpi", episodes=50, caps=_CAPS, frame_size=256, env_seed=7
)
LEROBOT = Convention(
    name="lerobot",
    scripts="LeRobot",
    episodes=10,
    caps=_CAPS | {"libero-spatial": 280},
    frame_size=360,
    seed_base=1000,
    env_seed=None,
    spare_resets=1,
)
CONVENTIONS = {one.name: one for one in (OPENVLA, OPENPI, LEROBOT)}
