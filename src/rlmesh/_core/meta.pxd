from rlmesh._core.wire cimport Span, Writer


cdef class MetaWriter:
    cdef bint exact
    cdef object lossy, sanitize
    cdef int put_map(self, Writer writer, mapping, tuple path, tuple above) except -1
    cdef int put_field(self, Writer writer, int number, value, tuple path, tuple above) except -1
    cdef int put(self, Writer writer, value, tuple path, tuple above) except -1
    cdef int put_array(self, Writer writer, value, int arm) except -1
    cdef int note(self, tuple path, str what) except -1


cdef object read_one(Span span)
