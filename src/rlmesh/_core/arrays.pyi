"""Memory for the kernel's results. Only Cython code uses it."""

class Pool:
    """Keeps a few freed blocks, since faulting in fresh pages can cost more than a resize."""

class Block:
    """Memory on loan from a pool. It goes back when the last array that views it is gone."""
