# cython: boundscheck=False, wraparound=False
"""Writes dicts as protobuf messages and reads them back as plain objects, by a field table.

The tables come from the descriptors of proto/, so field numbers are written down only there.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from rlmesh._core.wire cimport (
    DELIMITED, FIXED64, VARINT, Field, Mark, Source, Span, Writer, expect, next_field,
    read_text, read_varint, source_of,
)

cdef enum:
    MOST_ITEMS = 1 << 20  # two bytes of input can stand for an object a hundred times that

cdef enum Kind:
    BOOL, INT32, INT64, UINT32, UINT64, DOUBLE, STRING, BYTES, MESSAGE

KINDS = {
    "bool": BOOL, "int32": INT32, "int64": INT64, "uint32": UINT32, "uint64": UINT64,
    "double": DOUBLE, "string": STRING, "bytes": BYTES, "message": MESSAGE,
}


@cython.final
cdef class Slot:
    """One field. A message given as "bytes" is left for the caller to encode and decode."""

    cdef str name
    cdef object oneof
    cdef int number
    cdef Kind kind
    cdef bint repeated
    cdef Table table

    def __init__(self, str name, int number, str kind, bint repeated, oneof, Table table):
        self.name, self.number, self.kind = name, number, KINDS[kind]
        self.repeated, self.oneof, self.table = repeated, oneof, table

    cdef uint64_t bits(self, value) except? 0:
        return <uint64_t><int64_t>value if self.kind in (INT32, INT64) else <uint64_t>value

    cdef int write(self, Writer writer, value) except -1:
        cdef Mark mark
        if self.kind == MESSAGE:
            mark = writer.open(self.number)
            self.table.write(writer, value)
            writer.close(mark)
        elif self.kind == STRING:
            writer.text(self.number, value)
        elif self.kind == BYTES:
            writer.blob(self.number, value)
        elif self.kind == DOUBLE:
            writer.real(self.number, value)
        else:
            writer.integer(self.number, self.bits(value))

    cdef object number_from(self, uint64_t bits):
        cdef double real
        if self.kind == DOUBLE:
            memcpy(&real, &bits, 8)
            return real
        if self.kind == BOOL:
            return bits != 0
        if self.kind == INT32:
            return <int32_t>bits
        if self.kind == INT64:
            return <int64_t>bits
        return <uint32_t>bits if self.kind == UINT32 else bits

    cdef object read(self, Source source, Field *field, Py_ssize_t *budget):
        if self.kind <= DOUBLE:
            expect(field, FIXED64 if self.kind == DOUBLE else VARINT)
            return self.number_from(field.value)
        expect(field, DELIMITED)
        if self.kind == MESSAGE:
            return self.table.read(source, field.body, budget)
        return read_text(field.body) if self.kind == STRING else source.piece(field.body)

    cdef int read_packed(self, Span span, list items, Py_ssize_t *budget) except -1:
        cdef uint64_t bits
        while span.at < span.end:
            spend(budget)
            if self.kind != DOUBLE:
                bits = read_varint(&span)
            elif span.end - span.at < 8:
                raise ValueError(f"malformed message: {self.name} is cut off")
            else:
                memcpy(&bits, span.at, 8)
                span.at += 8
            items.append(self.number_from(bits))


cdef inline int spend(Py_ssize_t *budget) except -1:
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError(f"a message may have at most {<int>MOST_ITEMS:,} fields")


@cython.final
cdef class Table:
    """One type of message. `record` is the class that it is read into, and holds the defaults."""

    cdef dict by_name, by_number
    cdef object record

    def __init__(self, record, slots):
        self.record = record
        self.by_name = {(<Slot?>slot).name: slot for slot in slots}
        self.by_number = {(<Slot>slot).number: slot for slot in slots}

    def encode(self, dict fields not None):
        """A field that is None is left out."""
        cdef Writer writer = Writer.__new__(Writer)
        self.write(writer, fields)
        return writer

    def decode(self, data):
        """A oneof's name is an attribute that holds the name of its arm."""
        cdef Source source = source_of(data)
        cdef Py_ssize_t budget = MOST_ITEMS
        return self.read(source, source.span, &budget)

    cdef int write(self, Writer writer, dict fields) except -1:
        cdef Slot slot
        for name, value in fields.items():
            slot = <Slot>self.by_name[name]
            if value is None:
                continue
            if slot.repeated:
                for item in value:
                    slot.write(writer, item)
            else:
                slot.write(writer, value)

    cdef object read(self, Source source, Span span, Py_ssize_t *budget):
        cdef Field field
        cdef Slot slot
        cdef dict fields = {}
        while next_field(&span, &field):
            slot = <Slot>self.by_number.get(field.number)
            if slot is None:
                continue
            spend(budget)
            if not slot.repeated:
                fields[slot.name] = slot.read(source, &field, budget)
                if slot.oneof is not None:
                    fields[slot.oneof] = slot.name
                continue
            items = fields.get(slot.name)
            if items is None:
                fields[slot.name] = items = []
            if slot.kind <= DOUBLE and field.kind == DELIMITED:
                slot.read_packed(field.body, items, budget)
            else:
                (<list>items).append(slot.read(source, &field, budget))
        record = self.record()
        record.__dict__ = fields
        return record
