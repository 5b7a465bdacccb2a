from rlmesh._core.leaf cimport Operand
from rlmesh._core.rotation cimport Encoding

cdef enum Code:
    LOAD, FILL, PICK, ROTATE, REMAP, SCALE, SHIFT, SIGN, CLAMP


cdef struct Op:
    Code code
    Py_ssize_t at, count  # the elements that it writes
    Py_ssize_t operand, start
    float a, b
    const void* table
    Encoding source, target


cdef class Program:
    cdef Op* ops
    cdef Py_ssize_t length, at, width, room
    cdef tuple widths
    cdef list tables

    cdef Op* add(self, Code code, Py_ssize_t count) except NULL
    cdef Op* begin(self, Code code, Py_ssize_t count) except NULL
    cdef const void* keep(self, table) except? NULL
    cdef int run(self, const Operand* operands, float* work) noexcept nogil


cdef bind_vector(Operand* operand, value, Py_ssize_t width, str what)
cdef void read_floats(const Operand* operand, Py_ssize_t start, Py_ssize_t count,
                      float* out) noexcept nogil
