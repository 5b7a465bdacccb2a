# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
"""Which source pixels make each output pixel along one axis, and with what weights."""

cimport cython
from libc.math cimport M_PI, ceil, fabs, floor, sin

import numpy as np

cdef enum Filter:
    BILINEAR, TRIANGLE, CUBIC, LANCZOS, AREA

cdef dict FILTERS = {
    "bilinear": (BILINEAR, 1.0),
    "bilinear_aa": (TRIANGLE, 1.0),
    "bicubic_aa": (CUBIC, 2.0),
    "lanczos3_aa": (LANCZOS, 3.0),
    "area": (AREA, 1.0),
}
cdef double NEGLIGIBLE = 1e-9
cdef int MOST_BYTE_TAPS = 64  # each may lose 1/256 of a level


cdef double weigh(Filter kind, double distance, double scale) noexcept:
    """The weight of a pixel whose centre is `distance` from that of the output pixel."""
    cdef double x = fabs(distance) / (1 if kind == BILINEAR else max(scale, 1))
    if kind == AREA:
        return max(0, min(distance + 0.5, scale / 2) - max(distance - 0.5, -scale / 2))
    if kind == CUBIC:
        if x < 1:
            return (1.5 * x - 2.5) * x * x + 1
        return ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0
    if kind == LANCZOS:
        if x < NEGLIGIBLE:
            return 1
        return 3 * sin(M_PI * x) * sin(M_PI * x / 3) / (M_PI * M_PI * x * x) if x < 3 else 0
    return max(0, 1 - x)


@cython.final
cdef class Taps:
    """Output i blends `count[i]` source pixels from `origin + first[i]`, all within `extent`."""

    def __init__(self, axis, int source_size, str resample):
        cdef int start = axis.start, length = axis.length, resized = axis.resized, skip = axis.skip
        cdef double zoom = axis.zoom, support
        cdef Filter kind
        self.size = axis.keep
        if not (0 <= start and 1 <= length <= source_size - start and 0 < zoom <= 1
                and 0 <= skip and 1 <= self.size <= <Py_ssize_t>resized - skip):
            raise ValueError(f"{axis} does not fit {source_size} pixels")
        kind, support = FILTERS[resample]
        self.antialiased = kind != BILINEAR and kind != AREA
        cdef double scale = length * zoom / resized, centre, total
        if kind != BILINEAR:
            support *= max(scale, 1)
        self.reach = min(length, 2 * <int>ceil(support) + 2)
        self.first, self.count = np.empty(self.size, np.int32), np.empty(self.size, np.int32)
        cdef double[:, ::1] exact = np.zeros((self.size, self.reach))
        cdef int i, k, low, high, end = 0
        self.origin = length
        for i in range(self.size):
            centre = length * (1 - zoom) / 2 + (skip + i + 0.5) * scale
            low = max(0, <int>floor(centre - support))
            high = min(length, low + self.reach)
            total = 0
            for k in range(low, high):
                total += weigh(kind, k + 0.5 - centre, scale)
            if not total > 0:
                raise ValueError(f"a zoom of {zoom} leaves nothing of {length} pixels")
            while fabs(weigh(kind, low + 0.5 - centre, scale)) < NEGLIGIBLE * total:
                low += 1
            while fabs(weigh(kind, high - 0.5 - centre, scale)) < NEGLIGIBLE * total:
                high -= 1
            for k in range(low, high):
                exact[i, k - low] = weigh(kind, k + 0.5 - centre, scale) / total
            self.first[i], self.count[i] = low, high - low
            self.origin, end = min(self.origin, low), max(end, high)
        for i in range(self.size):
            self.first[i] -= self.origin
        self.extent = end - self.origin
        self.origin += start
        self.quantize(exact)

    cdef quantize(self, double[:, ::1] exact):
        counts, weights = np.asarray(self.count), np.asarray(exact)
        self.mean_count, self.moves_only = counts.mean(), counts.max() == 1
        self.copies = self.moves_only and (np.diff(self.first) == 1).all()
        self.negative = weights.min() < 0
        # As many bits as int16 weights and int32 sums allow: wide filters have small weights.
        self.shift = min(18, int(np.log2(32766 / np.abs(weights).max())))
        self.weights = in_units(weights, self.shift).astype(np.int16)
        self.fits_bytes = not self.negative and counts.max() <= MOST_BYTE_TAPS
        if self.fits_bytes:
            self.byte_weights = np.minimum(in_units(weights, 16), 65535).astype(np.uint16)


cdef in_units(weights, int bits):
    """Rounds the running sums, so that each row sums to exactly one and a flat frame stays flat."""
    return np.diff(np.rint(np.cumsum(weights, axis=1) * (1 << bits)), axis=1, prepend=0)
