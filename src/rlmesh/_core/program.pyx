# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
"""The small float32 machine behind both states and actions.

A program builds a vector piece by piece. `load` and `fill` begin a piece, and the other calls
rewrite the latest one. Every width is checked as the program is built, so running it checks none.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from rlmesh._core.arrays cimport dtype_code, numeric
from rlmesh._core.leaf cimport DEGENERATE
from rlmesh._core.loops cimport RL_F32, RL_F64
from rlmesh._core.rotation cimport (
    GRAVITY_XYZ, convert, encoding_named, to_matrix, width_of
)

import numpy as np

cnp.import_array()


cdef bind_vector(Operand* operand, value, Py_ssize_t width, str what):
    """Points `operand` at `value`, flattened. Returns the array that the caller must hold."""
    cdef cnp.ndarray array = numeric(value, what)
    if cnp.PyArray_SIZE(array) != width:
        raise ValueError(f"{what} must have {width} elements, got shape {np.shape(array)}")
    operand.dtype = dtype_code(array.descr)
    if operand.dtype < RL_F32 or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        array, operand.dtype = np.ascontiguousarray(array, np.float32), RL_F32
    operand.data = array.data
    return array


cdef void read_floats(const Operand* operand, Py_ssize_t start, Py_ssize_t count,
                      float* out) noexcept nogil:
    cdef Py_ssize_t i
    if operand.dtype == RL_F64:
        for i in range(count):
            out[i] = <float>(<const double*>operand.data)[start + i]
    else:
        memcpy(out, <const float*>operand.data + start, count * sizeof(float))


@cython.final
cdef class Program:
    """`widths` are those of the operands that it may load from."""

    def __cinit__(self, widths):
        self.widths, self.tables = tuple(widths), []

    def __dealloc__(self):
        PyMem_Free(self.ops)

    cdef Op* add(self, Code code, Py_ssize_t count) except NULL:
        if not 0 <= count < 1 << 31:
            raise ValueError(f"a piece cannot have {count} elements")
        cdef Op* ops = <Op*>PyMem_Realloc(self.ops, (self.length + 1) * sizeof(Op))
        if ops == NULL:
            raise MemoryError()
        cdef Op* op = ops + self.length
        memset(op, 0, sizeof(Op))
        op.code, op.at, op.count = code, self.at, count
        # PICK gathers into the space after the piece.
        self.room = max(self.room, self.at + (self.width - self.at) * (code == PICK) + count)
        self.ops, self.length, self.width = ops, self.length + 1, self.at + count
        return op

    cdef Op* begin(self, Code code, Py_ssize_t count) except NULL:
        self.at = self.width
        return self.add(code, count)

    cdef const void* keep(self, table) except? NULL:
        self.tables.append(table)
        return (<cnp.ndarray?>table).data

    def load(self, Py_ssize_t operand, Py_ssize_t start, Py_ssize_t count, float absent=0):
        if not (0 <= operand < len(self.widths) and 0 <= start <= self.widths[operand] - count):
            raise ValueError(f"operand {operand} has no {count} elements from {start}")
        cdef Op* op = self.begin(LOAD, count)
        op.operand, op.start, op.a = operand, start, absent

    def fill(self, float value, Py_ssize_t count):
        self.begin(FILL, count).a = value

    def join(self):
        """Makes all that is built so far one piece."""
        self.at = 0

    def pick(self, indices):
        cdef Py_ssize_t before = self.width - self.at
        table = np.array(indices, np.int32).reshape(-1)
        if not ((0 <= table) & (table < before)).all():
            raise ValueError(f"{indices} are not all within a piece of {before}")
        cdef Op* op = self.add(PICK, table.size)
        op.start, op.table = before, self.keep(table)

    def rotate(self, str source, str target, str post_encoding=None, post_value=()):
        cdef Encoding given = encoding_named(source), wanted = encoding_named(target)
        cdef double[::1] value, matrix
        cdef const void* post = NULL
        if given == GRAVITY_XYZ or self.width - self.at != width_of(given):
            raise ValueError(f"cannot read a piece of {self.width - self.at} as {source}")
        if post_encoding is not None:
            value = np.array(post_value, float).reshape(width_of(encoding_named(post_encoding)))
            matrix = table = np.empty(9)
            to_matrix(encoding_named(post_encoding), &value[0], <double(*)[3]>&matrix[0])
            post = self.keep(table)
        cdef Op* op = self.add(ROTATE, width_of(wanted))
        op.source, op.target, op.table = given, wanted, post

    def remap(self, sources, targets):
        """Each is a (low, high) for each element, or one for all."""
        cdef Py_ssize_t count = self.width - self.at
        low, high = np.full((count, 2), sources, np.float32).T
        to_low, to_high = np.full((count, 2), targets, np.float32).T
        rows = np.array([low, high - low, to_high - to_low, to_low], order="C")
        for i in np.flatnonzero(low == high):  # a source with no width maps to the middle
            rows[1:, i] = 1, 0, to_low[i] + rows[2, i] / 2
        cdef const void* table = self.keep(rows)
        self.add(REMAP, count).table = table

    def scale(self, values):
        cdef const void* table = self.keep(np.full(self.width - self.at, values, np.float32))
        self.add(SCALE, self.width - self.at).table = table

    def shift(self, values):
        cdef const void* table = self.keep(np.full(self.width - self.at, values, np.float32))
        self.add(SHIFT, self.width - self.at).table = table

    def sign(self, outputs):
        """`outputs` has a (negative, zero, positive) for each element, or one for all."""
        cdef const void* table = self.keep(np.full((self.width - self.at, 3), outputs, np.float32))
        self.add(SIGN, self.width - self.at).table = table

    def clamp(self, float low, float high):
        cdef Op* op = self.add(CLAMP, self.width - self.at)
        op.a, op.b = low, high

    cdef int run(self, const Operand* operands, float* work) noexcept nogil:
        """Leaves the vector at the start of `work`, which holds `room` floats. NaN stays NaN."""
        cdef int outcome = 0
        cdef Py_ssize_t i, index, n
        cdef Op* op
        cdef float* v
        cdef const float* t
        for index in range(self.length):
            op = self.ops + index
            v = work + op.at
            if op.code == LOAD and operands[op.operand].data != NULL:
                read_floats(operands + op.operand, op.start, op.count, v)
            elif op.code == LOAD or op.code == FILL:
                for i in range(op.count):
                    v[i] = op.a
            elif op.code == PICK:
                for i in range(op.count):
                    v[op.start + i] = v[(<const int32_t*>op.table)[i]]
                for i in range(op.count):
                    v[i] = v[op.start + i]
            elif op.code == ROTATE:
                if not convert(op.source, op.target, <const double*>op.table, v):
                    outcome = DEGENERATE
            elif op.code == REMAP:
                t, n = <const float*>op.table, op.count
                for i in range(n):
                    v[i] = (v[i] - t[i]) / t[n + i] * t[2 * n + i] + t[3 * n + i]
            elif op.code == SCALE:
                for i in range(op.count):
                    v[i] *= (<const float*>op.table)[i]
            elif op.code == SHIFT:
                for i in range(op.count):
                    v[i] += (<const float*>op.table)[i]
            elif op.code == SIGN:
                for i in range(op.count):
                    t = <const float*>op.table + 3 * i
                    v[i] = t[0] if v[i] < 0 else t[2] if v[i] > 0 else t[1] if v[i] == 0 else v[i]
            else:
                for i in range(op.count):
                    v[i] = op.a if v[i] < op.a else op.b if v[i] > op.b else v[i]
        return outcome
