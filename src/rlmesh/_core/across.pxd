from libc.stdint cimport int32_t, uint8_t

from rlmesh._core.arrays cimport Block
from rlmesh._core.loops cimport rl_across


cdef struct Steps:
    # Bytes from one pixel of a row to the next, and from one channel to the next.
    Py_ssize_t xs, cs


cdef struct Span:
    # The bytes of a row, relative to its first pixel's first channel.
    Py_ssize_t low, size


cdef inline Span span_of(Steps steps, Py_ssize_t width, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t x = (width - 1) * steps.xs, c = (channels - 1) * steps.cs
    return Span(min(x, 0) + min(c, 0), max(x, -x) + max(c, -c) + 1)


cdef class Across:
    cdef rl_across data
    cdef Span span
    cdef bint planar
    cdef object taps
    cdef int32_t[::1] identity, code
    cdef Block tables

    cdef compile_triples(self)
    cdef compile(self)
    cdef Py_ssize_t build(self, int pairs, int32_t* code, uint8_t* tables) noexcept
    cdef int build_half(self, Py_ssize_t byte, int plane, int pairs, int32_t* code,
                        uint8_t* tables) noexcept


cdef Across across(taps, int width, int channels, Steps source, Steps out, bint words, bint avx2)
