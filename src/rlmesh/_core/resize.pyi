"""Image resizing. Only Cython code uses it."""

class Resizer:
    """Both passes of a resize, from a view of uint8 straight into a canvas."""
