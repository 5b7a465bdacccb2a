# cython: boundscheck=False, wraparound=False
"""Looks for NaN and out-of-bounds elements, which NumPy's call overhead would dominate."""

cimport numpy as cnp

import numpy as np

cnp.import_array()

ctypedef fused number:
    float
    double
    cnp.uint8_t
    cnp.int64_t


cdef int scan(const number *values, Py_ssize_t count, const double *low, const double *high,
              bint uniform) noexcept nogil:
    cdef Py_ssize_t i
    cdef bint nan = False, outside = False
    cdef double value, least = low[0], most = high[0]
    if uniform:
        for i in range(count):
            value = values[i]
            nan |= value != value
            outside |= (value < least) | (value > most)
    else:
        for i in range(count):
            value = values[i]
            nan |= value != value
            outside |= (value < low[i]) | (value > high[i])
    return nan | outside << 1


cdef class Bounds:
    """The limits of an array's elements: one pair for all of them, or a pair for each."""

    def __init__(self, low, high):
        self.low, self.high = (np.array(end, np.float64).ravel() for end in (low, high))
        if self.low.shape[0] != self.high.shape[0] or not self.low.shape[0]:
            raise ValueError("low and high must have the same, non-zero size")

    cpdef int check(self, cnp.ndarray array) except -1:
        """Bit 0 is set if the array holds a NaN, and bit 1 if it leaves the bounds."""
        if array is None:
            raise TypeError("an array is needed")
        cdef int kind = cnp.PyArray_TYPE(array)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(array)
        cdef bint uniform = self.low.shape[0] == 1
        if not uniform and count != self.low.shape[0]:
            raise ValueError(f"expected {self.low.shape[0]} elements, got {count}")
        if not (
            cnp.PyArray_ISCARRAY_RO(array)
            and kind in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64, cnp.NPY_UINT8, cnp.NPY_INT64)
        ):
            array, kind = np.array(array, np.float64, order="C"), cnp.NPY_FLOAT64
        cdef void *data = cnp.PyArray_DATA(array)
        if kind == cnp.NPY_FLOAT32:
            return scan(<float *>data, count, &self.low[0], &self.high[0], uniform)
        if kind == cnp.NPY_FLOAT64:
            return scan(<double *>data, count, &self.low[0], &self.high[0], uniform)
        if kind == cnp.NPY_UINT8:
            return scan(<cnp.uint8_t *>data, count, &self.low[0], &self.high[0], uniform)
        return scan(<cnp.int64_t *>data, count, &self.low[0], &self.high[0], uniform)
