cimport numpy as cnp

cdef enum:
    SPARES = 4


cdef class Pool:
    cdef void* spare[SPARES]
    cdef Py_ssize_t sizes[SPARES]
    cdef int spares

    cdef Block take(self, Py_ssize_t size)
    cdef cnp.ndarray array(self, int ndim, cnp.npy_intp* shape, int typenum, Py_ssize_t size)


cdef class Block:
    cdef Pool pool
    cdef char* data
    cdef Py_ssize_t size


cdef int dtype_code(cnp.dtype dtype) noexcept
cdef cnp.ndarray numeric(object value, str what)
