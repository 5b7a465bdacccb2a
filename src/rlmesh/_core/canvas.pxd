from libc.stdint cimport uint8_t

from rlmesh._core.loops cimport Row


cdef class Canvas:
    cdef int height, width, channels, planes, dtype, typenum, itemsize
    cdef Py_ssize_t row_size, plane_size, size
    cdef bint avx2, raw, scaled, standardized
    cdef float low, span
    cdef float[::1] mean, std
    cdef uint8_t[::1] zeros

    cdef char* at(self, char* out, int y, int x) noexcept nogil
    cdef bint write(self, Row line, Py_ssize_t plane_step, int pixels, char* to,
                    float* scratch) noexcept nogil
    cdef void blacken(self, char* out, int top, int bottom, int left, int right,
                      float* scratch) noexcept nogil
