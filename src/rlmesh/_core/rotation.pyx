# cython: boundscheck=False, wraparound=False, cdivision=True
"""Rotation encodings. Rotations are active and in radians; the arithmetic is float64."""

from libc.math cimport atan2, cos, hypot, sin, sqrt

cdef double EPSILON = 1e-8
cdef double GIMBAL_LOCK = 1e-4
cdef double PARALLEL = 1e-6  # float32 inputs cannot tell a smaller angle from none
cdef tuple NAMES = (
    "quat_xyzw", "quat_wxyz", "axis_angle", "axis_angle_shortest", "euler_xyz", "gravity_xyz",
    "rot6d", "rot6d_rowmajor", "rot6d_rows",
)


cdef Encoding encoding_named(str name) except *:
    return <Encoding><int>NAMES.index(name)


cdef int width_of(Encoding encoding) noexcept nogil:
    return 4 if encoding <= QUAT_WXYZ else 6 if encoding >= ROT6D else 3


cdef inline double dot(const double* a, const double* b) noexcept nogil:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


cdef void read_quaternion(Encoding encoding, const double* value, double* q) noexcept nogil:
    """A unit xyzw quaternion; the identity for one of no length."""
    cdef double norm = sqrt(dot(value, value) + value[3] * value[3])
    cdef int i
    for i in range(4):
        q[i] = i == 3 if norm <= EPSILON else value[(i + (encoding == QUAT_WXYZ)) % 4] / norm


cdef void quaternion_to_matrix(const double* q, Matrix r) noexcept nogil:
    cdef int i, j, k
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        r[i][i] = 1 - 2 * (q[j] * q[j] + q[k] * q[k])
        r[i][j] = 2 * (q[i] * q[j] - q[k] * q[3])
        r[j][i] = 2 * (q[i] * q[j] + q[k] * q[3])


cdef void matrix_to_quaternion(Matrix r, double* q) noexcept nogil:
    """Divides by the largest component, which comes out positive."""
    cdef double trace = r[0][0] + r[1][1] + r[2][2], s
    cdef int i, j, k
    if trace > 0:
        s = 2 * sqrt(1 + trace)
        q[3] = s / 4
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            q[i] = (r[k][j] - r[j][k]) / s
        return
    i = 0 if r[0][0] > r[1][1] and r[0][0] > r[2][2] else 1 if r[1][1] > r[2][2] else 2
    j, k = (i + 1) % 3, (i + 2) % 3
    s = 2 * sqrt(1 + r[i][i] - r[j][j] - r[k][k])
    q[i], q[3] = s / 4, (r[k][j] - r[j][k]) / s
    q[j], q[k] = (r[i][j] + r[j][i]) / s, (r[i][k] + r[k][i]) / s


cdef void write_axis_angle(const double* q, bint shortest, float* out) noexcept nogil:
    cdef double n = sqrt(dot(q, q)), sign = -1 if shortest and q[3] < 0 else 1
    cdef double factor = 0 if n <= EPSILON else sign * 2 * atan2(n, sign * q[3]) / n
    cdef int i
    for i in range(3):
        out[i] = q[i] * factor


cdef inline double* cell(Encoding encoding, Matrix r, int vector, int i) noexcept nogil:
    """Element i of one of the basis vectors that a 6D form holds: columns, or else rows."""
    return &r[vector][i] if encoding == ROT6D_ROWS else &r[i][vector]


cdef inline int place(Encoding encoding, int vector, int i) noexcept nogil:
    return 2 * i + vector if encoding == ROT6D_ROWMAJOR else 3 * vector + i


cdef bint six_to_matrix(Encoding encoding, const double* value, Matrix r) noexcept nogil:
    cdef double[3] a, b
    cdef int i, j, k
    for i in range(3):
        a[i], b[i] = value[place(encoding, 0, i)], value[place(encoding, 1, i)]
    cdef double a_norm = sqrt(dot(a, a)), b_norm = sqrt(dot(b, b))
    for i in range(3):
        a[i] /= a_norm + EPSILON
    cdef double along = dot(a, b)
    for i in range(3):
        b[i] -= along * a[i]
    cdef double rest = sqrt(dot(b, b))
    for i in range(3):
        b[i] /= rest + EPSILON
    for i in range(3):
        cell(encoding, r, 0, i)[0], cell(encoding, r, 1, i)[0] = a[i], b[i]
        j, k = (i + 1) % 3, (i + 2) % 3
        cell(encoding, r, 2, i)[0] = a[j] * b[k] - a[k] * b[j]
    return not (a_norm <= PARALLEL or rest <= PARALLEL * max(b_norm, 1))


cdef bint to_matrix(Encoding encoding, const double* value, Matrix r) noexcept nogil:
    """False for a 6D value whose vectors are zero or parallel: `r` is then no rotation."""
    cdef double[4] q
    cdef double angle, cr, sr, cp, sp, cy, sy
    if encoding >= ROT6D:
        return six_to_matrix(encoding, value, r)
    if encoding == EULER_XYZ:
        cr, cp, cy = cos(value[0]), cos(value[1]), cos(value[2])
        sr, sp, sy = sin(value[0]), sin(value[1]), sin(value[2])
        r[0][0], r[0][1], r[0][2] = cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr
        r[1][0], r[1][1], r[1][2] = sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr
        r[2][0], r[2][1], r[2][2] = -sp, cp * sr, cp * cr
        return True
    if encoding <= QUAT_WXYZ:
        read_quaternion(encoding, value, q)
    else:
        angle = sqrt(dot(value, value))
        sr = 0 if angle <= EPSILON else sin(angle / 2) / angle
        q[0], q[1], q[2], q[3] = value[0] * sr, value[1] * sr, value[2] * sr, cos(angle / 2)
    quaternion_to_matrix(q, r)
    return True


cdef void from_matrix(Encoding encoding, Matrix r, float* out) noexcept nogil:
    cdef double[4] q, unit
    cdef double c
    cdef int i
    if encoding >= ROT6D:
        for i in range(6):
            out[place(encoding, i // 3, i % 3)] = cell(encoding, r, i // 3, i % 3)[0]
    elif encoding == GRAVITY_XYZ:
        for i in range(3):
            out[i] = -r[2][i]
    elif encoding == EULER_XYZ:
        c = hypot(r[0][0], r[1][0])
        out[1] = atan2(-r[2][0], c)
        if c <= GIMBAL_LOCK:
            out[0], out[2] = atan2(-r[2][0] * r[0][1], r[1][1]), 0
        else:
            out[0], out[2] = atan2(r[2][1], r[2][2]), atan2(r[1][0], r[0][0])
    else:
        matrix_to_quaternion(r, q)
        if encoding <= QUAT_WXYZ:
            for i in range(4):
                out[(i + (encoding == QUAT_WXYZ)) % 4] = q[i]
        else:
            read_quaternion(QUAT_XYZW, q, unit)
            write_axis_angle(unit, True, out)


cdef bint convert(Encoding source, Encoding target, const double* post,
                  float* value) noexcept nogil:
    """Rewrites `value`, times the matrix `post` if there is one. False as for `to_matrix`."""
    cdef double[6] given
    cdef double[4] q
    cdef Matrix r, turned
    cdef int i, j
    for i in range(width_of(source)):
        given[i] = value[i]
    if post == NULL and source <= QUAT_WXYZ and AXIS_ANGLE <= target <= AXIS_ANGLE_SHORTEST:
        # Not through the matrix, which would lose the quaternion's sign.
        read_quaternion(source, given, q)
        write_axis_angle(q, target == AXIS_ANGLE_SHORTEST, value)
        return True
    cdef bint sound = to_matrix(source, given, r)
    if post == NULL:
        from_matrix(target, r, value)
        return sound
    for i in range(3):
        for j in range(3):
            turned[i][j] = r[i][0] * post[j] + r[i][1] * post[3 + j] + r[i][2] * post[6 + j]
    from_matrix(target, turned, value)
    return sound
