# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""What every payload leaf shares: it checks its inputs with the GIL, then works without it."""

cimport cython
cimport numpy as cnp

import math

import numpy as np

cnp.import_array()


@cython.final
cdef class Episode:
    """All that an adapter remembers between steps. Each lane has its own."""

    def __cinit__(self):
        self.windows = {}

    def reset(self):
        self.steps, self.predicted, self.acted = 0, False, False


cdef class Leaf:
    cdef set_output(self, tuple shape, dtype):
        if len(shape) >= MOST_AXES:
            raise ValueError(f"{self.name} would have {len(shape)} axes, over {MOST_AXES - 1}")
        dtype = np.dtype(dtype)
        self.ndim, self.typenum, self.pool = len(shape), dtype.num, Pool()
        self.size = math.prod(shape) * dtype.itemsize
        for axis, length in enumerate(shape, 1):  # axis 0 is for the lanes of a batch
            self.shape[axis] = length

    cdef cnp.ndarray allocate(self, Py_ssize_t lanes, bint batched):
        cdef cnp.npy_intp[MOST_AXES + 1] shape
        if not batched:
            return self.pool.array(self.ndim, &self.shape[1], self.typenum, self.size)
        shape = self.shape
        shape[0] = lanes
        return self.pool.array(self.ndim + 1, shape, self.typenum, lanes * self.size)

    cdef bind(self, Job* job, Episode episode, observation, list held):
        """Checks this step's inputs and points `job` at them. `held` keeps objects alive."""
        raise NotImplementedError

    cdef int run(self, Job* job, char* scratch) noexcept nogil:
        """Returns Outcome flags."""
        return 0

    cdef report(self, Job* job, int outcome):
        """Raises or warns for what `run` found."""


@cython.final
cdef class HostLeaf(Leaf):
    """A leaf that `make(observation, bridge)` gives: text, or a user's transform."""

    def __init__(self, str name, make):
        self.name, self.finish, self.on_host = name, make, True


cdef fetch(observation, tuple keys, str what):
    value = observation
    for key in keys:
        try:
            value = value[key]
        except (LookupError, TypeError):
            found = f"keys {list(value)}" if hasattr(value, "keys") else f"a {type(value).__name__}"
            raise ValueError(
                f"{what} is missing from the observation: looked for {key!r} and found {found}"
            ) from None
    return value
