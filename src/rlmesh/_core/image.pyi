"""The kernel's image input."""

from collections.abc import Callable
from typing import Any

from rlmesh._core.leaf import Leaf

class ImageLeaf(Leaf):
    """Takes one camera's frame through an `ImagePlan`, and into its stack.

    `decode` turns bytes into an HWC frame. `prepare`, if given, makes the frame from the whole
    observation, in place of looking it up.
    """
    def __init__(
        self,
        plan: object,
        decode: Callable[[bytes], Any],
        prepare: Callable[[Any], Any] | None = None,
    ) -> None: ...
