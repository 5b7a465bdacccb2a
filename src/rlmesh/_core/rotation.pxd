cdef enum Encoding:
    QUAT_XYZW, QUAT_WXYZ, AXIS_ANGLE, AXIS_ANGLE_SHORTEST, EULER_XYZ, GRAVITY_XYZ
    ROT6D, ROT6D_ROWMAJOR, ROT6D_ROWS

ctypedef double[3][3] Matrix

cdef Encoding encoding_named(str name) except *
cdef int width_of(Encoding encoding) noexcept nogil
cdef bint to_matrix(Encoding encoding, const double* value, Matrix r) noexcept nogil
cdef bint convert(Encoding source, Encoding target, const double* post, float* value) noexcept nogil
