# cython: boundscheck=False, wraparound=False
"""Observations and actions as the SpaceValue message of spaces.proto.

A leaf of exactly its space's type and within its bounds is handled here. Any other goes to that
leaf's `rules`, in Python, which convert it or say what is wrong with it.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from rlmesh._core.bounds cimport Bounds
from rlmesh._core.meta cimport MetaWriter, read_one
from rlmesh._core.wire cimport (
    DELIMITED, VARINT, Field, Mark, Source, Span, Writer, expect, next_field, read_array,
    read_varint, source_of,
)

from collections.abc import Mapping

import numpy as np

cnp.import_array()

cdef enum:
    LEAVES = 1
    EXACT = 1000
    KEY_ORDER = 1001
    POSITION = 1
    VALUE = 2
    NAN = 1  # as `Bounds.check` gives it

cdef object INT64 = np.int64


@cython.final
cdef class Leaf:
    cdef object rules
    cdef cnp.dtype dtype
    cdef tuple shape
    cdef Bounds bounds
    cdef bint is_int64
    cdef object least, most
    cdef int reported  # the faults that `check` need not look into again
    cdef str checked_text

    def __init__(self, rules, *, cnp.dtype dtype=None, tuple shape=(), Bounds bounds=None,
                 choices=None):
        """With `dtype` it is an array; with `choices`, a range of integers sent as int64."""
        self.rules, self.dtype, self.shape, self.bounds = rules, dtype, shape, bounds
        if choices is not None:
            self.is_int64, self.least, self.most = True, choices[0], choices[len(choices) - 1]

    cdef bint has_shape(self, value) except -1:
        if self.dtype is None or type(value) is not cnp.ndarray:
            return False
        cdef cnp.ndarray array = <cnp.ndarray>value
        cdef int axis
        if cnp.PyArray_NDIM(array) != len(self.shape):
            return False
        for axis in range(len(self.shape)):
            if cnp.PyArray_DIM(array, axis) != <Py_ssize_t>self.shape[axis]:
                return False
        return True

    cdef bint fits(self, value) except -1:
        return self.has_shape(value) and cnp.PyArray_EquivTypes(
            <cnp.dtype>cnp.PyArray_DESCR(<cnp.ndarray>value), self.dtype
        )

    cdef bint is_other_float(self, value) except -1:
        """Whether only the width of its floats keeps it from fitting."""
        return (
            self.has_shape(value)
            and cnp.PyArray_ISFLOAT(<cnp.ndarray>value)
            and cnp.PyDataType_ISFLOAT(self.dtype)
        )

    cdef int check(self, value, audit) except -1:
        """As `write`, without the writing. `audit` returns whether it found a fault."""
        cdef int faults = 0
        if self.is_int64:
            number = int(value) if type(value) is INT64 else value
            if type(number) is int and self.least <= number <= self.most:
                return 0
        elif self.fits(value) or self.is_other_float(value):
            faults = 0 if self.bounds is None else self.bounds.check(value)
            if not faults & ~self.reported:
                return 0
        elif type(value) is str and value == self.checked_text:
            return 0
        if audit(self.rules, self.rules.conform(value)):
            self.reported |= NAN if faults & NAN else faults  # a NaN hides any other fault
        if type(value) is str:
            self.checked_text = value

    cdef int write(self, Writer writer, value, Py_ssize_t position, MetaWriter exact, audit) except -1:
        cdef int64_t integer
        cdef Mark mark
        if self.fits(value):
            writer.blob(LEAVES, value)
            if audit is None or self.bounds is None or not self.bounds.check(value):
                return 0
        elif self.is_int64 and type(value) is int and self.least <= value <= self.most:
            integer = value
            return writer.raw(LEAVES, &integer, 8)
        else:
            value = self.rules.conform(value)
            data = self.rules.pack(value, exact is not None)
            writer.blob(LEAVES, b"" if data is None else data)
            if data is None:
                mark = writer.open(EXACT)
                writer.integer(POSITION, position)
                exact.put_field(writer, VALUE, value, (self.rules.name,), (None, None))
                writer.close(mark)
        if audit is not None:
            audit(self.rules, value)

    cdef object read(self, Span span, audit):
        cdef int64_t integer
        if self.dtype is not None:
            try:
                value = read_array(span, self.dtype, self.shape)
            except ValueError as error:
                raise ValueError(f"{self.rules.name}: {error}") from None
            if audit is None or self.bounds is None or not self.bounds.check(value):
                return value
        elif self.is_int64 and span.end - span.at == 8:
            memcpy(&integer, span.at, 8)
            value = integer
            if self.least <= value <= self.most:
                return value
        else:
            data = PyBytes_FromStringAndSize(<const char *>span.at, span.end - span.at)
            value = self.rules.unpack(data)
        if audit is not None:
            audit(self.rules, value)
        return value


@cython.final
cdef class Branch:
    """A Dict or, with no keys, a Tuple. Its children are branches, and None for each leaf.

    The order of a dict's keys is part of a value: a policy may concatenate `obs.values()`.
    """

    cdef str name
    cdef tuple keys, children
    cdef dict positions

    def __init__(self, str name, tuple keys, tuple children not None):
        self.name, self.keys, self.children = name, keys, children
        self.positions = {key: i for i, key in enumerate(keys or ())}

    cdef bint flatten(self, value, list leaves, list order) except -1:
        """Returns whether some dict's keys are not in the space's order."""
        cdef Py_ssize_t i, count = len(self.children)
        cdef bint shuffled = False
        cdef list items
        if self.keys is None:
            if isinstance(value, (str, Mapping)) or not hasattr(value, "__len__"):
                raise ValueError(f"{self.name} must be a tuple, got {type(value).__name__}")
            items = list(value)
            if len(items) != count:
                raise ValueError(f"{self.name} has {len(items)} items, but its space has {count}")
        else:
            if type(value) is not dict and not isinstance(value, Mapping):
                raise ValueError(f"{self.name} must be a dict, got {type(value).__name__}")
            items, i = [None] * count, 0
            for key, item in value.items():
                position = self.positions.get(key)
                if position is None:
                    break
                items[position] = item
                order.append(position)
                shuffled |= position != i
                i += 1
            if i != count or len(value) != count:
                raise ValueError(
                    f"{self.name} has the keys {list(value)}, but its space has {list(self.keys)}"
                )
        for i in range(count):
            if self.children[i] is None:
                leaves.append(items[i])
            else:
                shuffled |= (<Branch?>self.children[i]).flatten(items[i], leaves, order)
        return shuffled

    cdef object build(self, leaves, order):
        cdef Py_ssize_t i, count = len(self.children)
        positions = range(count)
        if order is not None and self.keys is not None:
            positions = [next(order, count) for _ in positions]
        cdef list items = [
            next(leaves) if child is None else (<Branch?>child).build(leaves, order)
            for child in self.children
        ]
        if self.keys is None:
            return tuple(items)
        cdef dict value = {self.keys[i]: items[i] for i in positions if i < count}
        if len(value) != count:
            raise ValueError(f"the key order sent for {self.name} is not a permutation")
        return value


@cython.final
cdef class ValueChecker:
    """The checks of a `ValueCodec`, for values that stay in this process."""

    cdef Branch top
    cdef list leaves
    cdef object audit

    def __init__(self, Branch top, list leaves not None, audit):
        self.top, self.leaves, self.audit = top, leaves, audit

    def check(self, value):
        cdef Py_ssize_t i
        if self.top is None and self.leaves:
            (<Leaf?>self.leaves[0]).check(value, self.audit)
            return
        cdef list values = []
        (<Branch?>self.top).flatten(value, values, [])
        for i in range(min(len(values), len(self.leaves))):
            (<Leaf?>self.leaves[i]).check(values[i], self.audit)


@cython.final
cdef class ValueCodec:
    """For the values of one space. Anything that does not fit is a ValueError naming the leaf.

    `audit(rules, value)` is called for each leaf that may be out of bounds.
    """

    cdef str name
    cdef Branch top
    cdef list leaves
    cdef MetaWriter exact

    def __init__(self, str name, Branch top, list leaves not None, MetaWriter exact not None):
        self.name, self.top, self.leaves, self.exact = name, top, leaves, exact

    def encode(self, value, bint exact, audit=None):
        """With `exact`, types and key order are kept. Without, they become the space's."""
        cdef Writer writer = Writer.__new__(Writer)
        cdef list values = [], order = []
        cdef bint shuffled = False
        cdef Py_ssize_t i
        cdef Mark mark
        if self.top is None:
            values.append(value)
        else:
            shuffled = self.top.flatten(value, values, order)
        for i in range(min(len(values), len(self.leaves))):
            (<Leaf?>self.leaves[i]).write(writer, values[i], i, self.exact if exact else None, audit)
        if exact and shuffled:
            mark = writer.open(KEY_ORDER)
            for position in order:
                writer.varint(position)
            writer.close(mark)
        return writer

    def decode(self, data, audit=None):
        cdef Source source = source_of(data or b"")
        cdef Span span = source.span
        cdef Field field
        cdef list values = [], order = []
        cdef dict exact = self.read_extensions(span, order)
        cdef Py_ssize_t count = 0
        cdef Leaf leaf
        while next_field(&span, &field):
            if field.number != LEAVES:
                continue
            expect(&field, DELIMITED)
            if count < len(self.leaves):
                leaf = <Leaf?>self.leaves[count]
                if exact is None or count not in exact:
                    values.append(leaf.read(field.body, audit))
                else:
                    values.append(value := leaf.rules.conform(exact[count]))
                    if audit is not None:
                        audit(leaf.rules, value)
            count += 1
        if count != len(self.leaves):
            raise ValueError(f"the {self.name} has {count} leaves, but its space has {len(self.leaves)}")
        if self.top is None:
            return values[0]
        return self.top.build(iter(values), iter(order) if order else None)

    cdef dict read_extensions(self, Span span, list order):
        cdef Field field, inner
        cdef dict exact = None
        while next_field(&span, &field):
            if field.number == KEY_ORDER:
                if field.kind == VARINT:
                    order.append(<unsigned int>field.value)
                while field.kind == DELIMITED and field.body.at < field.body.end:
                    order.append(<unsigned int>read_varint(&field.body))
            elif field.number == EXACT:
                expect(&field, DELIMITED)
                position, value = 0, None
                while next_field(&field.body, &inner):
                    if inner.number == POSITION:
                        position = inner.value
                    elif inner.number == VALUE:
                        expect(&inner, DELIMITED)
                        value = read_one(inner.body)
                if position < <size_t>len(self.leaves):
                    exact = exact or {}
                    exact[position] = value
        return exact
