# cython: boundscheck=False, wraparound=False
"""Protobuf's wire format, for the messages of every step.

The protobuf library copies a frame three times on its way into a message and twice on its way
out, and building a small message through it takes longer than sending it. Here a frame is copied
once each way. A reader checks every length against its buffer and reads no byte twice, so the
buffer may be memory that the peer can still write to.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.string cimport memcpy, memmove

import numpy as np

cnp.import_array()

cdef enum:
    LARGE = 8192  # from this size on, bytes are referred to instead of copied
    LENGTH_ROOM = 5


cdef inline int put_varint(char *at, uint64_t value) noexcept:
    cdef int size = 0
    while value > 127:
        at[size] = <char>(value & 127 | 128)
        value >>= 7
        size += 1
    at[size] = <char>value
    return size + 1


@cython.final
@cython.freelist(8)
cdef class Writer:
    """A message being written. Large arrays are read only when it is sent, so send it at once."""

    def __cinit__(self):
        self.data, self.room = self.first, sizeof(self.first)

    def __dealloc__(self):
        if self.data != self.first:
            PyMem_Free(self.data)

    def __len__(self):
        return self.used + self.borrowed_size

    def __bytes__(self):
        cdef bytes whole = PyBytes_FromStringAndSize(NULL, self.used + self.borrowed_size)
        self.copy_to(PyBytes_AS_STRING(whole))
        return whole

    def copied(self):
        """The same message, with its own copy of every array."""
        cdef Writer twin = Writer.__new__(Writer)
        self.copy_to(twin.extend(self.used + self.borrowed_size))
        twin.used = self.used + self.borrowed_size
        return twin

    cdef char *extend(self, Py_ssize_t count) except NULL:
        """Room for `count` more bytes, which the caller fills and adds to `used`."""
        cdef char *grown
        if self.used + count > self.room:
            grown = <char *>PyMem_Realloc(
                NULL if self.data == self.first else self.data, 2 * (self.used + count)
            )
            if grown == NULL:
                raise MemoryError
            if self.data == self.first:
                memcpy(grown, self.first, self.used)
            self.data, self.room = grown, 2 * (self.used + count)
        return self.data + self.used

    cdef int varint(self, uint64_t value) except -1:
        cdef int size = put_varint(self.extend(10), value)
        self.used += size

    cdef int integer(self, int number, uint64_t value) except -1:
        self.varint(number << 3 | VARINT)
        self.varint(value)

    cdef int real(self, int number, double value) except -1:
        self.varint(number << 3 | FIXED64)
        memcpy(self.extend(8), &value, 8)
        self.used += 8

    cdef int raw(self, int number, const void *source, Py_ssize_t size) except -1:
        self.varint(number << 3 | DELIMITED)
        self.varint(size)
        memcpy(self.extend(size), source, size)
        self.used += size

    cdef int text(self, int number, str value) except -1:
        cdef Py_ssize_t size
        cdef const char *utf8 = PyUnicode_AsUTF8AndSize(value, &size)
        self.raw(number, utf8, size)

    cdef int blob(self, int number, value) except -1:
        """A field from bytes, the elements of an array, or another Writer."""
        cdef Writer inner
        if type(value) is Writer:
            inner = <Writer>value
            self.varint(number << 3 | DELIMITED)
            self.varint(inner.used + inner.borrowed_size)
            for position, array in inner.borrowed or ():
                self.borrow(array, self.used + position)
            memcpy(self.extend(inner.used), inner.data, inner.used)
            self.used += inner.used
            return 0
        if type(value) is bytes and len(<bytes>value) < LARGE:
            return self.raw(number, PyBytes_AS_STRING(value), len(<bytes>value))
        cdef cnp.ndarray array_ = value if cnp.PyArray_Check(value) else np.frombuffer(value, "u1")
        cdef Py_ssize_t size = cnp.PyArray_NBYTES(array_)
        if size < LARGE:
            array_ = cnp.PyArray_GETCONTIGUOUS(array_)
            return self.raw(number, cnp.PyArray_DATA(array_), size)
        self.varint(number << 3 | DELIMITED)
        self.varint(size)
        self.borrow(array_, self.used)

    cdef int borrow(self, array, Py_ssize_t position) except -1:
        if self.borrowed is None:
            self.borrowed = []
        self.borrowed.append((position, array))
        self.borrowed_size += cnp.PyArray_NBYTES(array)

    cdef Mark open(self, int number) except *:
        """Begin a nested message, whose length `close` fills in."""
        self.varint(number << 3 | DELIMITED)
        self.extend(LENGTH_ROOM)
        self.used += LENGTH_ROOM
        return Mark(self.used, self.borrowed_size)

    cdef void close(self, Mark mark) noexcept:
        cdef uint64_t size = self.used - mark.position + self.borrowed_size - mark.borrowed
        cdef char *length = self.data + mark.position - LENGTH_ROOM
        cdef int i
        if size < LARGE:
            i = put_varint(length, size)
            memmove(length + i, length + LENGTH_ROOM, size)
            self.used -= LENGTH_ROOM - i
        else:  # a varint may be longer than it need be, which saves moving the body
            for i in range(LENGTH_ROOM):
                length[i] = <char>(size >> 7 * i & 127 | (128 if i < LENGTH_ROOM - 1 else 0))

    cdef int copy_to(self, char *target) except -1:
        cdef Py_ssize_t done = 0, position, size
        cdef cnp.ndarray array
        cdef void *elements
        for position, array in self.borrowed or ():
            memcpy(target, self.data + done, position - done)
            target += position - done
            done, size = position, cnp.PyArray_NBYTES(array)
            if cnp.PyArray_IS_C_CONTIGUOUS(array):
                elements = cnp.PyArray_DATA(array)
                with nogil:
                    memcpy(target, elements, size)
            else:
                window = PyMemoryView_FromMemory(target, size, 0x200)  # PyBUF_WRITE
                np.ndarray((<object>array).shape, array.dtype, window)[...] = array
            target += size
        memcpy(target, self.data + done, self.used - done)


@cython.final
@cython.freelist(8)
cdef class Source:
    """A buffer being read, held for as long as this lives."""

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef object piece(self, Span part):
        """A part of the buffer: a copy if it is small, else a view."""
        if part.end - part.at < LARGE:
            return PyBytes_FromStringAndSize(<const char *>part.at, part.end - part.at)
        return memoryview(self.owner)[part.at - self.span.at : part.end - self.span.at]


cdef Source source_of(data):
    cdef Source source = Source.__new__(Source)
    PyObject_GetBuffer(data, &source.view, PyBUF_SIMPLE)
    source.owner = data
    source.span.at = <const uint8_t *>source.view.buf
    source.span.end = source.span.at + source.view.len
    return source


cdef uint64_t read_varint(Span *span) except? 0:
    cdef uint64_t value = 0, byte
    cdef int shift = 0
    while span.at < span.end and shift < 70:
        byte = span.at[0]
        span.at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value
        shift += 7
    raise ValueError("malformed message: a number is cut off or too long")


cdef int next_field(Span *span, Field *field) except -1:
    """Take the next field off `span`. Returns 0 if there is none."""
    if span.at >= span.end:
        return 0
    cdef uint64_t tag = read_varint(span), size
    field.number, field.kind, field.value = tag >> 3, tag & 7, 0
    if field.number == 0 or field.kind not in (VARINT, FIXED64, DELIMITED, FIXED32):
        raise ValueError(f"malformed message: {tag} is not a field's tag")
    if field.kind == VARINT:
        field.value = read_varint(span)
        return 1
    size = read_varint(span) if field.kind == DELIMITED else 8 if field.kind == FIXED64 else 4
    if size > <uint64_t>(span.end - span.at):
        raise ValueError(f"malformed message: field {field.number} runs past its end")
    field.body = Span(span.at, span.at + size)
    if field.kind != DELIMITED:
        memcpy(&field.value, span.at, size)
    span.at += size
    return 1


cdef int expect(Field *field, int kind) except -1:
    if field.kind != kind:
        raise ValueError(f"malformed message: field {field.number} has the wrong wire type")


cdef str read_text(Span span):
    # Through a copy, as the decoder may look at a byte more than once.
    return PyBytes_FromStringAndSize(<const char *>span.at, span.end - span.at).decode()


cdef cnp.ndarray read_array(Span span, cnp.dtype dtype, tuple shape):
    """A writable copy of `span`. The size is checked before anything is allocated."""
    cdef Py_ssize_t size = span.end - span.at
    needed = dtype.itemsize
    for length in shape:
        needed *= length
    if needed != size:
        raise ValueError(f"{dtype}{list(shape)} takes {needed} bytes, got {size}")
    cdef cnp.ndarray array = np.empty(shape, dtype)
    cdef void *elements = cnp.PyArray_DATA(array)
    if size < LARGE:
        memcpy(elements, span.at, size)
    else:
        with nogil:
            memcpy(elements, span.at, size)
    return array


def array_from(data, cnp.dtype dtype not None, tuple shape not None):
    if dtype.hasobject:
        raise ValueError("an array of objects cannot be read from bytes")
    source = source_of(data)
    return read_array(source.span, dtype, shape)
