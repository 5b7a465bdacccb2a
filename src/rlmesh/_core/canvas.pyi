"""The frame that a model gets: its size, layout and type."""

from typing import Literal

def instruction_set() -> Literal["avx2", "portable"]:
    """What plans compiled from now on will use. RLMESH_SIMD=off asks for the portable loops."""

class Canvas:
    """Writes uint8 levels into a frame, as the `Tone` of an adapter's plan says."""
    def __init__(self, height: int, width: int, channels: int, tone: object) -> None: ...
