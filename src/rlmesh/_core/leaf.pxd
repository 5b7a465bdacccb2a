cimport numpy as cnp
from libc.stdint cimport int64_t

from rlmesh._core.arrays cimport Pool

cdef enum:
    MOST_AXES = 32

cdef enum Outcome:  # flags
    BAD_CAST = 1
    DEGENERATE = 2


cdef struct Operand:
    # One array that a job reads. Without data, the previous action before there is one.
    const char* data
    int dtype
    Py_ssize_t[3] strides


cdef struct Job:
    # One leaf of one lane: all that it needs once the GIL is gone.
    void* leaf
    Operand* operands
    char* out  # NULL to record a frame and no more
    Py_ssize_t scratch_size
    void* resizer
    char* window
    int64_t step
    float bad_value


cdef class Episode:
    cdef int64_t steps
    cdef bint predicted, acted
    cdef dict windows
    cdef cnp.ndarray action


cdef class Leaf:
    cdef str name
    cdef bint on_host, remembers
    cdef int operands, ndim, typenum
    cdef cnp.npy_intp[MOST_AXES + 1] shape
    cdef Py_ssize_t size
    cdef Pool pool
    cdef object finish

    cdef set_output(self, tuple shape, dtype)
    cdef cnp.ndarray allocate(self, Py_ssize_t lanes, bint batched)
    cdef bind(self, Job* job, Episode episode, observation, list held)
    cdef int run(self, Job* job, char* scratch) noexcept nogil
    cdef report(self, Job* job, int outcome)


cdef fetch(observation, tuple keys, str what)
