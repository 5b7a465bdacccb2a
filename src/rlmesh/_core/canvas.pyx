# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
# cython: initializedcheck=False
"""The frame that a model gets: its size, layout and type, and the writing of levels into it."""

cimport cython
from libc.string cimport memcpy

from rlmesh._core.arrays cimport dtype_code
from rlmesh._core.loops cimport (
    RL_F16, RL_F32, RL_I8, RL_U8, rl_cast, rl_has_avx2, rl_normalize, rl_widen
)

import os

import numpy as np


def instruction_set():
    """What plans compiled from now on will use. RLMESH_SIMD=off asks for the portable loops."""
    return "avx2" if rl_has_avx2() and os.environ.get("RLMESH_SIMD") != "off" else "portable"


@cython.final
cdef class Canvas:
    """A row is `planes` runs of bytes: one for HWC, one for each channel for CHW."""

    def __init__(self, int height, int width, int channels, tone):
        dtype = np.dtype(tone.dtype)
        self.dtype, self.typenum, self.itemsize = dtype_code(dtype), dtype.num, dtype.itemsize
        if self.dtype < 0:
            raise ValueError(f"cannot write frames of {dtype}")
        self.height, self.width, self.channels = height, width, channels
        self.planes = channels if tone.layout == "chw" else 1
        self.row_size = <Py_ssize_t>width * (channels // self.planes) * self.itemsize
        self.plane_size = height * self.row_size
        self.size = self.planes * self.plane_size
        self.avx2 = instruction_set() == "avx2"
        self.scaled, self.standardized = tone.normalize is not None, tone.mean is not None
        self.raw = self.dtype == RL_U8 and not self.scaled and not self.standardized
        if self.scaled:
            self.low = tone.normalize[0]
            self.span = <float>tone.normalize[1] - self.low
        if self.standardized:  # spelt out for a whole row, so that the loop need not count channels
            spread = np.repeat if self.planes > 1 else np.tile
            self.mean = spread(np.array(tone.mean, np.float32).reshape(channels), width)
            self.std = spread(np.array(tone.std, np.float32).reshape(channels), width)
        self.zeros = np.zeros(width * channels, np.uint8)

    cdef char* at(self, char* out, int y, int x) noexcept nogil:
        return out + y * self.row_size + x * (self.row_size // self.width)

    cdef bint write(self, Row line, Py_ssize_t plane_step, int pixels, char* to,
                    float* scratch) noexcept nogil:
        """Converts part of a row. False if the type cannot hold one of its values."""
        cdef Py_ssize_t n = <Py_ssize_t>pixels * (self.channels // self.planes)
        cdef const float* mean = NULL
        cdef const float* std = NULL
        cdef float* floats
        cdef int plane
        cdef bint as_is = not self.scaled and not self.standardized
        for plane in range(self.planes):
            if self.raw:
                memcpy(to, line, n)
            elif as_is and self.dtype > RL_I8 and self.dtype != RL_F16:
                rl_widen(self.avx2, line, to, n, self.dtype)
            else:
                if self.standardized:
                    mean, std = &self.mean[plane * self.width], &self.std[plane * self.width]
                floats = <float*>to if self.dtype == RL_F32 else scratch
                rl_normalize(self.avx2, line, floats, n, self.scaled, self.low, self.span,
                             mean, std)
                if self.dtype != RL_F32 and rl_cast(self.avx2, floats, to, n, self.dtype) >= 0:
                    return False
            line += plane_step
            to += self.plane_size
        return True

    cdef void blacken(self, char* out, int top, int bottom, int left, int right,
                      float* scratch) noexcept nogil:
        """Fills a rectangle with what level 0 becomes."""
        if top >= bottom or left >= right:
            return
        cdef char* first = self.at(out, top, left)
        cdef Py_ssize_t size = self.at(out, top, right) - first, plane, y
        self.write(&self.zeros[0], 0, right - left, first, scratch)
        for plane in range(self.planes):
            for y in range(1, bottom - top):
                memcpy(first + y * self.row_size, first, size)
            first += self.plane_size
