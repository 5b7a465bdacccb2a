cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t, uint64_t

cdef enum:
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    FIXED32 = 5

cdef struct Mark:
    Py_ssize_t position
    Py_ssize_t borrowed

cdef struct Span:
    const uint8_t *at
    const uint8_t *end

cdef struct Field:
    uint64_t number
    int kind
    uint64_t value
    Span body

@cython.final
cdef class Writer:
    cdef char *data
    cdef Py_ssize_t used, room, borrowed_size
    cdef list borrowed
    cdef char first[256]
    cdef char *extend(self, Py_ssize_t count) except NULL
    cdef int varint(self, uint64_t value) except -1
    cdef int integer(self, int number, uint64_t value) except -1
    cdef int real(self, int number, double value) except -1
    cdef int raw(self, int number, const void *source, Py_ssize_t size) except -1
    cdef int text(self, int number, str value) except -1
    cdef int blob(self, int number, value) except -1
    cdef int borrow(self, array, Py_ssize_t position) except -1
    cdef Mark open(self, int number) except *
    cdef void close(self, Mark mark) noexcept
    cdef int copy_to(self, char *target) except -1

@cython.final
cdef class Source:
    cdef Py_buffer view
    cdef Span span
    cdef object owner
    cdef object piece(self, Span part)

cdef Source source_of(data)
cdef uint64_t read_varint(Span *span) except? 0
cdef int next_field(Span *span, Field *field) except -1
cdef int expect(Field *field, int kind) except -1
cdef str read_text(Span span)
cdef cnp.ndarray read_array(Span span, cnp.dtype dtype, tuple shape)
