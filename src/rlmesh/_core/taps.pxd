from libc.stdint cimport int16_t, int32_t, uint16_t


cdef class Taps:
    cdef int size, origin, extent, reach, shift
    cdef bint moves_only, copies, negative, antialiased
    cdef double mean_count
    cdef int32_t[::1] first, count
    cdef int16_t[:, ::1] weights
    cdef uint16_t[:, ::1] byte_weights
    cdef bint fits_bytes

    cdef quantize(self, double[:, ::1] exact)
