cdef class Stream:
    cdef readonly object seed
    cdef public bint used  # whether anything has drawn from it
    cdef public object wrapper  # if set, calls are made as `wrapper(function, *arguments)`
    cdef object python, numpy, __weakref__

    cpdef call_with(self, function, argument)
