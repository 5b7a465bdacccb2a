# cython: boundscheck=False, wraparound=False
"""Infos, options and metadata as the MetaMap and MetaValue messages of meta.proto."""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from rlmesh._core.wire cimport (
    DELIMITED, FIXED64, VARINT, Field, Mark, Source, Span, Writer, expect, next_field, read_array,
    read_text, read_varint, source_of,
)

import math
import re
from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import GraphInstance

cnp.import_array()

cdef enum:
    MAX_NESTING = 32
    MOST_VALUES = 1 << 23  # two bytes of input can stand for an object a hundred times that
    MOST_AXES = 32
    MOST_ALIKE = 256  # keys with one hash, which a dict compares each with each
    EMPTY_ROW = 128  # as so many values: it takes no bytes, yet whoever iterates must visit it
    # MetaMap, and the two kinds of its entries
    ENTRIES = 1
    ORDERED = 1000
    KEY = 1
    VALUE = 2
    OTHER_KEY = 3
    # MetaValue
    INTEGER = 1
    NUMBER = 2
    TEXT = 3
    BOOL = 4
    BYTES = 5
    LIST = 6
    MAP = 7
    NOTHING = 8
    TUPLE = 1000
    ARRAY = 1001
    SCALAR = 1002
    BIG_INTEGER = 1003
    GRAPH = 1004
    OBJECTS = 1005
    # MetaList and MetaArray
    ITEMS = 1
    DTYPE = 1
    SHAPE = 2
    DATA = 3

cdef object DTYPE_TEXT = re.compile(r"[<>|](?:[biufcSU][1-9][0-9]{0,6}|[mM]8(?:\[(?!0)\w{1,8}\])?)")
cdef dict COMMON_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIqQlLefd"}
cdef dict SEQUENCE_ARMS = {list: LIST, tuple: TUPLE, GraphInstance: GRAPH, np.ndarray: OBJECTS}
cdef object generic = np.generic


cdef class MetaWriter:
    """With `exact`, the peer knows our extra arms, and types and order are kept.

    Without it, arrays and tuples become lists, and keys strings. What is not plain data goes as
    `sanitize(value, path)` gives it, and `lossy(key, what)` hears of it.
    """

    def __init__(self, sanitize, *, bint exact, lossy):
        self.sanitize, self.exact, self.lossy = sanitize, exact, lossy

    def map(self, mapping):
        cdef Writer writer = Writer.__new__(Writer)
        self.put_map(writer, mapping, (), ())
        return writer

    def value(self, value, str name):
        cdef Writer writer = Writer.__new__(Writer)
        self.put(writer, value, (name,), ())
        return writer

    cdef int put_map(self, Writer writer, mapping, tuple path, tuple above) except -1:
        cdef Mark mark
        above += (mapping,)
        for key, value in mapping.items():
            mark = writer.open(ORDERED if self.exact else ENTRIES)
            if type(key) is str and key.isascii():
                writer.text(KEY, key)
            elif self.exact and is_plain_key(key):
                self.put_field(writer, OTHER_KEY, key, path + (key,), above)
            else:
                writer.blob(KEY, str(key).encode(errors="backslashreplace"))
            self.put_field(writer, VALUE, value, path + (key,), above)
            writer.close(mark)

    cdef int put_field(self, Writer writer, int number, value, tuple path, tuple above) except -1:
        cdef Mark mark = writer.open(number)
        self.put(writer, value, path, above)
        writer.close(mark)

    cdef int put(self, Writer writer, value, tuple path, tuple above) except -1:
        cdef int overflow
        cdef int64_t integer
        cdef Mark mark
        kind = type(value)
        if value is None:
            return 0
        if kind is bool:
            return writer.integer(BOOL, value is True)
        if kind is float:
            return writer.real(NUMBER, value)
        if kind is bytes:
            return writer.blob(BYTES, value)
        if kind is int:
            integer = PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                return writer.integer(INTEGER, integer)
            if self.exact:
                size = value.bit_length() // 8 + 1
                return writer.blob(BIG_INTEGER, value.to_bytes(size, "little", signed=True))
            self.note(path, "an integer beyond 64 bits")
            return writer.text(TEXT, str(value))
        if kind is str:
            try:
                return writer.text(TEXT, value)
            except UnicodeEncodeError:
                self.note(path, "a string that is not valid Unicode")
                return writer.blob(TEXT, value.encode(errors="backslashreplace"))
        if isinstance(value, (cnp.ndarray, generic)) and dtype_named(value.dtype.str) is not None:
            if self.exact:
                return self.put_array(writer, value, ARRAY if cnp.PyArray_Check(value) else SCALAR)
            return self.put(writer, self.sanitize(value, path), path, above)
        fault = f"nests deeper than {<int>MAX_NESTING}" if len(above) >= MAX_NESTING else None
        for outer in above:
            if outer is value:
                fault = "holds itself"
        if fault:
            self.note(path, f"a value that {fault}")
            return writer.text(TEXT, f"<{fault}>")
        if kind in SEQUENCE_ARMS and (kind is not cnp.ndarray or value.dtype == object and value.ndim == 1):
            mark = writer.open(SEQUENCE_ARMS[kind] if self.exact else LIST)
            above += (value,)
            for item in value:
                self.put_field(writer, ITEMS, item, path, above)
        elif kind is dict or isinstance(value, Mapping):
            mark = writer.open(MAP)
            self.put_map(writer, value, path, above)
        else:
            self.note(path, f"a {kind.__name__}")
            try:
                plain = self.sanitize(value, path)
            except Exception as error:
                plain = f"<{error}>"
            return self.put(writer, plain, path, above)
        writer.close(mark)

    cdef int put_array(self, Writer writer, value, int arm) except -1:
        cdef Mark mark = writer.open(arm)
        array = np.asarray(value)
        writer.text(DTYPE, array.dtype.str)
        for length in array.shape:
            writer.integer(SHAPE, length)
        writer.blob(DATA, array)
        writer.close(mark)

    cdef int note(self, tuple path, str what) except -1:
        self.lossy(".".join(map(str, path)), what)


cdef bint is_plain_key(key) except -1:
    if type(key) is tuple:
        for part in key:
            if not is_plain_key(part):
                return False
        return True
    return key is None or type(key) in (str, int, float, bool, bytes) or isinstance(key, generic)


cdef object dtype_named(str text):
    """None for a dtype that holds pointers or records, or for no dtype at all."""
    dtype = COMMON_DTYPES.get(text)
    if dtype is None and DTYPE_TEXT.fullmatch(text):
        try:
            return np.dtype(text)
        except TypeError:
            pass
    return dtype


cdef dict map_in(Span span, int depth, Py_ssize_t *budget):
    cdef Field entry, field
    cdef dict mapping = {}, alike = None
    cdef bint ordered = False
    while next_field(&span, &entry):
        if entry.number not in (ENTRIES, ORDERED):
            continue
        expect(&entry, DELIMITED)
        key, value, ordered = "", None, entry.number == ORDERED
        while next_field(&entry.body, &field):
            if field.number > OTHER_KEY or (field.number == OTHER_KEY and not ordered):
                continue
            expect(&field, DELIMITED)
            if field.number == VALUE:
                value = value_in(field.body, depth, budget)
            else:
                key = read_text(field.body) if field.number == KEY else value_in(field.body, depth, budget)
        try:
            mapping[key] = value
        except TypeError as error:
            raise ValueError(f"a map has a key that cannot be one: {error}") from None
        if type(key) is not str:  # only strings have hashes that a peer cannot choose
            alike, code = alike or {}, hash(key)
            alike[code] = alike.get(code, 0) + 1
            if alike[code] > MOST_ALIKE:
                raise ValueError(f"a map may have at most {<int>MOST_ALIKE} keys with one hash")
    # A protobuf map has no order of its own, so give it one that is the same every time.
    return mapping if ordered else {key: mapping[key] for key in sorted(mapping, key=str)}


cdef object array_in(Span span, Py_ssize_t *budget):
    cdef Field field
    cdef Span data = Span(span.at, span.at)
    cdef list shape = []
    text = ""
    while next_field(&span, &field):
        if field.number == SHAPE and field.kind == VARINT:
            shape.append(field.value)
        elif field.number <= DATA:
            expect(&field, DELIMITED)
            if field.number == DTYPE:
                text = read_text(field.body)
            elif field.number == DATA:
                data = field.body
            while field.number == SHAPE and field.body.at < field.body.end and len(shape) <= MOST_AXES:
                shape.append(read_varint(&field.body))
        if len(shape) > MOST_AXES:
            raise ValueError(f"an array may have at most {<int>MOST_AXES} axes")
    if (dtype := dtype_named(text)) is None:
        raise ValueError(f"{text[:40]!r} is not an array type that can be sent")
    if data.at == data.end and 0 in shape:
        rows = math.prod(shape[: shape.index(0)]) - 1
        if rows * <int>EMPTY_ROW > budget[0]:
            raise ValueError(f"metadata may hold {<int>MOST_VALUES // <int>EMPTY_ROW:,} empty rows")
        budget[0] -= rows * <int>EMPTY_ROW
    array = read_array(data, dtype, tuple(shape))
    if text[1] == "U" and array.size and array.reshape(-1).view(f"{dtype.str[0]}u4").max() > 0x10FFFF:
        raise ValueError("an array holds text that is not Unicode")
    return array


cdef object list_in(Span span, uint64_t arm, int depth, Py_ssize_t *budget):
    cdef Field field
    cdef list items = []
    while next_field(&span, &field):
        if field.number == ITEMS:
            expect(&field, DELIMITED)
            items.append(value_in(field.body, depth, budget))
    if arm == OBJECTS:
        return np.fromiter(items, object, len(items))
    if arm != GRAPH:
        return items if arm == LIST else tuple(items)
    if len(items) != 3:
        raise ValueError(f"a graph has nodes, edges and edge links, not {len(items)} parts")
    return GraphInstance(*items)


cdef object value_in(Span span, int depth, Py_ssize_t *budget):
    cdef Field field
    cdef double real
    budget[0] -= 1
    if depth > MAX_NESTING or budget[0] < 0:
        raise ValueError(
            f"metadata may nest {<int>MAX_NESTING} deep and hold {<int>MOST_VALUES:,} values"
        )
    value = None
    while next_field(&span, &field):
        if field.number in (INTEGER, BOOL):
            expect(&field, VARINT)
            value = (field.value != 0) if field.number == BOOL else <object><int64_t>field.value
        elif field.number == NUMBER:
            expect(&field, FIXED64)
            memcpy(&real, &field.value, 8)
            value = real
        elif field.number <= NOTHING or TUPLE <= field.number <= OBJECTS:
            expect(&field, DELIMITED)
            value = delimited_in(field.number, field.body, depth + 1, budget)
    return value


cdef object delimited_in(uint64_t arm, Span body, int depth, Py_ssize_t *budget):
    if arm == TEXT:
        return read_text(body)
    if arm == MAP:
        return map_in(body, depth, budget)
    if arm in (LIST, TUPLE, GRAPH, OBJECTS):
        return list_in(body, arm, depth, budget)
    if arm in (ARRAY, SCALAR):
        return array_in(body, budget) if arm == ARRAY else array_in(body, budget)[()]
    if arm == NOTHING:
        return None
    data = PyBytes_FromStringAndSize(<const char *>body.at, body.end - body.at)
    return data if arm == BYTES else int.from_bytes(data, "little", signed=True)


cdef object read_one(Span span):
    cdef Py_ssize_t budget = MOST_VALUES
    return value_in(span, 0, &budget)


def read_value(data):
    cdef Source source = source_of(data)
    return read_one(source.span)


def read_map(data):
    """An absent map is an empty one."""
    if not data:
        return {}
    cdef Source source = source_of(data)
    cdef Py_ssize_t budget = MOST_VALUES
    return map_in(source.span, 1, &budget)
