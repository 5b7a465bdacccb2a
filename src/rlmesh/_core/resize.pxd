from libc.stdint cimport int32_t, uint8_t

from rlmesh._core.across cimport Across, Span, Steps
from rlmesh._core.canvas cimport Canvas
from rlmesh._core.loops cimport Row
from rlmesh._core.taps cimport Taps


cdef struct Work:
    # One frame's progress and scratch memory.
    Row source
    Py_ssize_t ys
    int swept
    float* floats
    Row* taps
    uint8_t* staged  # rows between the passes
    uint8_t* unordered  # resized rows, still in the source's layout
    uint8_t* finished  # rows that have yet to be converted


cdef class Resizer:
    cdef Taps rows
    cdef Canvas canvas
    cdef Steps steps
    cdef Across sweep, reorder
    cdef Span run
    cdef int width, source_planes, staged_rows
    cdef bint across_first, as_is
    cdef int32_t[::1] needed, slots
    cdef Py_ssize_t line_size, staged_size, scratch_size

    cdef plan_passes(self, Taps columns)
    cdef plan_ring(self)
    cdef Py_ssize_t carve(self, char* memory, Work* work) noexcept nogil
    cdef bint resize(self, Row source, Py_ssize_t ys, char* out, char* memory) noexcept nogil
    cdef Row blend_source(self, Work* work, int y, uint8_t* staged) noexcept nogil
    cdef void blend_swept(self, Work* work, int y, uint8_t* out) noexcept nogil


cdef int planes_of(Steps steps, int channels) noexcept
cdef Resizer resizer(Taps rows, Taps columns, Canvas canvas, Steps steps)
