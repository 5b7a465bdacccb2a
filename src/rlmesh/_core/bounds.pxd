cimport numpy as cnp


cdef class Bounds:
    cdef const double[::1] low, high
    cpdef int check(self, cnp.ndarray array) except -1
