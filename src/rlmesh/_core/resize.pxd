from libc.stdint cimport int32_t, uint8_t

from rlmesh._core.across cimport Across, Span, Steps
from rlmesh._core.canvas cimport Canvas
from rlmesh._core.loops cimport Row
from rlmesh._core.taps cimport Taps


cdef struct Scratch:
    Row* taps
    float* floats
    uint8_t* staged
    uint8_t* unordered
    uint8_t* finished


cdef class Resizer:
    cdef Taps rows
    cdef Canvas canvas
    cdef Steps steps
    cdef Across first_pass, reorder
    cdef Span run
    cdef int width, source_planes, ring_rows
    cdef bint across_first, as_is
    cdef int32_t[::1] needed, slots
    cdef Py_ssize_t line_size, staged_size, plane_step, scratch_size

    cdef plan_ring(self)
    cdef Scratch carve(self, char* memory) noexcept nogil
    cdef bint resize(self, Row source, Py_ssize_t ys, char* out, char* memory) noexcept nogil
    cdef bint resize_down_first(self, Row source, Py_ssize_t ys, char* out,
                                Scratch* scratch) noexcept nogil
    cdef bint resize_across_first(self, Row source, Py_ssize_t ys, char* out,
                                  Scratch* scratch) noexcept nogil
    cdef Py_ssize_t prefetch_distance(self, int y, Py_ssize_t ys) noexcept nogil
    cdef void blend(self, int y, Row* taps, Py_ssize_t ahead, uint8_t* out, Py_ssize_t n) noexcept nogil
    cdef void sweep(self, Row* lines, uint8_t** out, Scratch* scratch) noexcept nogil


cdef int planes_of(Steps steps, int channels) noexcept
cdef Resizer resizer(Taps rows, Taps columns, Canvas canvas, Steps steps)
