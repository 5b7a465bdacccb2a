# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
"""Memory for the kernel's results, and the reading of a caller's values as arrays."""

cimport cython
cimport numpy as cnp
from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

from rlmesh._core.loops cimport RL_BOOL, RL_F16, RL_U8

import numpy as np

cnp.import_array()

cdef extern from "Python.h":
    int PyTraceMalloc_Track(unsigned int domain, size_t address, size_t size)
    int PyTraceMalloc_Untrack(unsigned int domain, size_t address)

cdef enum:
    TRACE_DOMAIN = 0x726C6D  # so that tracemalloc counts these blocks as it does NumPy's
    ALIGNMENT = 64
    POOLED_FROM = 16384  # below this, malloc never goes back to the system for fresh pages


cdef void release(void* memory) noexcept:
    PyTraceMalloc_Untrack(TRACE_DOMAIN, <size_t>memory)
    free(memory)


@cython.final
@cython.no_gc
cdef class Block:
    """Memory on loan from a pool. It goes back when the last array that views it is gone."""

    def __dealloc__(self):
        cdef Pool pool = self.pool
        if self.data == NULL:
            return
        if pool.spares == SPARES:  # the newest block is the likeliest to be wanted again
            pool.spares -= 1
            release(pool.spare[pool.spares])
        pool.spare[pool.spares], pool.sizes[pool.spares] = self.data, self.size
        pool.spares += 1


@cython.final
cdef class Pool:
    """Keeps a few freed blocks, since faulting in fresh pages can cost more than a resize.

    The GIL guards it, so lanes on any thread may share one.
    """

    def __dealloc__(self):
        cdef int i
        for i in range(self.spares):
            release(self.spare[i])

    cdef Block take(self, Py_ssize_t size):
        cdef Block block = Block.__new__(Block)
        cdef void* memory = NULL
        cdef int i
        block.pool = self
        for i in reversed(range(self.spares)):
            if size <= self.sizes[i] <= 2 * size:
                block.data, block.size = <char*>self.spare[i], self.sizes[i]
                self.spares -= 1
                self.spare[i], self.sizes[i] = self.spare[self.spares], self.sizes[self.spares]
                break
        else:
            if posix_memalign(&memory, ALIGNMENT, max(size, 1)):
                raise MemoryError(f"cannot allocate {size} bytes")
            PyTraceMalloc_Track(TRACE_DOMAIN, <size_t>memory, size)
            block.data, block.size = <char*>memory, size
        return block

    cdef cnp.ndarray array(self, int ndim, cnp.npy_intp* shape, int typenum, Py_ssize_t size):
        """An uninitialised array of `size` bytes that shares memory with no live array."""
        if size < POOLED_FROM:
            return cnp.PyArray_EMPTY(ndim, shape, typenum, 0)
        cdef Block block = self.take(size)
        cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(ndim, shape, typenum, block.data)
        cnp.set_array_base(array, block)
        return array


cdef int dtype_code(cnp.dtype dtype) noexcept:
    """The RL_* code of an element type, or -1."""
    cdef Py_ssize_t size = dtype.itemsize
    cdef int doublings = (size > 1) + (size > 2) + (size > 4)
    if size > 8 or not cnp.PyArray_ISNBO(dtype.byteorder):
        return -1
    if dtype.kind == c"b":
        return RL_BOOL
    if dtype.kind == c"u" or dtype.kind == c"i":
        return RL_U8 + 2 * doublings + (dtype.kind == c"i")
    return RL_F16 + doublings - 1 if dtype.kind == c"f" else -1


cdef cnp.ndarray numeric(object value, str what):
    """`value` as an aligned array of a type that the loops can read."""
    cdef cnp.ndarray array
    if cnp.PyArray_CheckExact(value):
        array = <cnp.ndarray>value
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{what} is not an array of numbers: {error}") from error
    cdef int code = dtype_code(array.descr)
    if code >= 0 and code != RL_F16 and cnp.PyArray_ISALIGNED(array):
        return array
    if array.dtype.kind in "iu":
        return array.astype(array.dtype.newbyteorder("="))
    # Casting would also turn None into NaN and "1" into 1. bfloat16 and its kin are of kind V.
    if array.dtype.kind in "fV" and np.can_cast(array.dtype, np.float64, "same_kind"):
        return array.astype(np.float64)
    raise ValueError(f"{what} must hold numbers, got {type(value).__name__} of {array.dtype}")
