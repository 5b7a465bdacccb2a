"""Sizes past which a declaration is refused, before anything is allocated for it."""

from typing import Final

NESTING: Final = 32
AXES: Final = 16  # of a reshaped state, and of an image's lead_dims
VECTOR_WIDTH: Final = 2**24
IMAGE_SIDE: Final = 16384
IMAGE_ROW: Final = 2**20  # width times channels
LEAF_BYTES: Final = 2**31  # of a frame, a stack, or the window of frames behind a stack
STACK: Final = 64
STACK_SPAN: Final = 128
RENDER_SIDE: Final = 4096
