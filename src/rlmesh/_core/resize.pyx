# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Both passes of a resize, a few rows at a time, from a uint8 view straight into a canvas.

A resizer is compiled for the steps between a view's pixels and channels. Mirroring, swapping
channels and either layout are only different steps, so they cost no pass of their own.
"""

cimport cython

from rlmesh._core.across cimport across, span_of
from rlmesh._core.loops cimport RL_ROWS, rl_blend, rl_blend_short, rl_run_across

import numpy as np


cdef int planes_of(Steps steps, int channels) noexcept:
    """How many dense runs of bytes make a row of this view; 0 if it must be packed first."""
    cdef Py_ssize_t xs = abs(steps.xs), cs = abs(steps.cs)
    if 0 < xs <= 2 * channels + 2 and (channels == 1 or 0 < (channels - 1) * cs < xs):
        return 1
    return channels if 0 < xs <= 2 and 0 < cs < (1 << 30) // channels else 0


cdef inline Py_ssize_t padded(Py_ssize_t size) noexcept nogil:
    return (size + 63) & ~63


cdef bint goes_across_first(Taps rows, Taps columns):
    """Depends on the sizes alone, so that a frame's pixels never depend on its strides."""
    if rows.moves_only or columns.moves_only:
        return False
    if rows.negative or columns.negative:
        return True  # overshoot is clamped between the passes, so their order shows
    # Rough cycles for each byte that a pass writes.
    cdef double down = 0.03 + 0.05 * rows.mean_count
    cdef double sideways = 0.2 + 0.06 * (columns.mean_count + min(columns.extent / columns.size, 4))
    cdef double needed = min(rows.extent, rows.size * rows.mean_count)
    return (needed - rows.size) * columns.size * sideways < (
        (columns.extent - columns.size) * down * rows.size)


cdef Resizer resizer(Taps rows, Taps columns, Canvas canvas, Steps steps):
    cdef Resizer self = Resizer.__new__(Resizer)
    cdef int channels = canvas.channels, width = columns.size
    self.rows, self.canvas, self.steps, self.width = rows, canvas, steps, width
    self.source_planes = planes_of(steps, channels)
    cdef bint from_planes = self.source_planes > 1, to_planes = canvas.planes > 1
    self.across_first = goes_across_first(rows, columns)
    self.as_is = (
        rows.moves_only and columns.copies and from_planes == to_planes
        and (steps.xs == 1 if to_planes else steps.xs == channels and (channels == 1 or steps.cs == 1))
    )
    self.line_size = self.staged_size = padded(<Py_ssize_t>width * channels)
    self.ring_rows = RL_ROWS
    if self.across_first:
        self.plan_ring()
    elif not rows.moves_only:
        self.run = span_of(steps, columns.extent, channels // self.source_planes)
        self.staged_size = padded(self.run.size * self.source_planes)
        if from_planes:
            steps.cs = self.run.size
    self.plane_step = canvas.plane_size if canvas.raw and not self.across_first else width
    cdef Steps ordered = Steps(1, self.plane_step) if to_planes else Steps(channels, 1), unordered
    if columns.moves_only or from_planes == to_planes:
        self.first_pass = across(columns, width, channels, steps, ordered, to_planes, canvas.avx2)
    else:  # neighbours share a window only in the source's own order
        unordered = Steps(1, width) if from_planes else Steps(channels, 1)
        self.first_pass = across(columns, width, channels, steps, unordered, from_planes, canvas.avx2)
        self.reorder = across(None, width, channels, unordered, ordered, to_planes, canvas.avx2)
    self.scratch_size = <char*>self.carve(NULL).finished - <char*>NULL + RL_ROWS * self.line_size
    return self


@cython.final
cdef class Resizer:
    cdef plan_ring(self):
        """Lists the source rows that some output needs, and sizes the ring that holds them."""
        first, count = np.asarray(self.rows.first), np.asarray(self.rows.count)
        edges = np.zeros(self.rows.extent + 1, np.int32)
        np.add.at(edges, first, 1)
        np.add.at(edges, first + count, -1)
        needed = np.flatnonzero(np.cumsum(edges)).astype(np.int32)
        slots = np.searchsorted(needed, first).astype(np.int32)
        self.needed, self.slots = needed, slots
        live = int((np.maximum.accumulate(slots + count) - slots).max()) + RL_ROWS - 1
        self.ring_rows = 1 << (live - 1).bit_length()

    cdef Scratch carve(self, char* memory) noexcept nogil:
        cdef Scratch parts
        parts.floats = <float*>memory
        memory += padded(4 * <Py_ssize_t>self.canvas.width * self.canvas.channels)
        parts.taps = <Row*>memory
        parts.staged = <uint8_t*>memory + padded(self.rows.reach * sizeof(Row))
        parts.unordered = parts.staged + self.ring_rows * self.staged_size
        parts.finished = parts.unordered + RL_ROWS * self.line_size
        return parts

    cdef bint resize(self, Row source, Py_ssize_t ys, char* out, char* memory) noexcept nogil:
        """`source` and `out` are the first pixels read and written. False if a cast fails."""
        cdef Scratch scratch = self.carve(memory)
        cdef int y
        if self.across_first:
            return self.resize_across_first(source, ys, out, &scratch)
        if not self.as_is:
            return self.resize_down_first(source, ys, out, &scratch)
        for y in range(self.rows.size):
            if not self.canvas.write(source + self.rows.first[y] * ys, self.steps.cs, self.width,
                                     out + y * self.canvas.row_size, scratch.floats):
                return False
        return True

    cdef bint resize_down_first(self, Row source, Py_ssize_t ys, char* out,
                                Scratch* scratch) noexcept nogil:
        cdef Row[RL_ROWS] lines
        cdef uint8_t* targets[RL_ROWS]
        cdef uint8_t* staged
        cdef int top = 0, r, y, k, plane, height
        cdef Py_ssize_t ahead
        while top < self.rows.size:
            height = min(<int>RL_ROWS, self.rows.size - top)
            for r in range(height):
                y = top + r
                lines[r] = source + self.rows.first[y] * ys
                if not self.rows.moves_only:
                    staged = scratch.staged + r * self.staged_size
                    ahead = self.prefetch_distance(y, ys)
                    for plane in range(self.source_planes):
                        for k in range(self.rows.count[y]):
                            scratch.taps[k] = lines[r] + k * ys + plane * self.steps.cs + self.run.low
                        self.blend(y, scratch.taps, ahead, staged + plane * self.run.size, self.run.size)
                    lines[r] = staged - self.run.low
                targets[r] = (<uint8_t*>out + y * self.canvas.row_size if self.canvas.raw
                              else scratch.finished + r * self.line_size)
            for r in range(height, RL_ROWS):  # a short last block repeats a row
                lines[r], targets[r] = lines[0], targets[0]
            self.sweep(lines, targets, scratch)
            for r in range(0 if self.canvas.raw else height):
                if not self.canvas.write(targets[r], self.width, self.width,
                                         out + (top + r) * self.canvas.row_size, scratch.floats):
                    return False
            top += RL_ROWS
        return True

    cdef bint resize_across_first(self, Row source, Py_ssize_t ys, char* out,
                                  Scratch* scratch) noexcept nogil:
        cdef Row[RL_ROWS] lines
        cdef uint8_t* targets[RL_ROWS]
        cdef int swept = 0, r, y, k, plane, wrap = self.ring_rows - 1
        cdef int last = self.needed.shape[0] - 1, planes = self.canvas.planes if self.canvas.raw else 1
        cdef Py_ssize_t run = <Py_ssize_t>self.width * self.canvas.channels // planes
        for y in range(self.rows.size):
            while swept < self.slots[y] + self.rows.count[y]:
                for r in range(RL_ROWS):
                    lines[r] = source + self.needed[min(swept + r, last)] * ys
                    targets[r] = scratch.staged + ((swept + r) & wrap) * self.staged_size
                self.sweep(lines, targets, scratch)
                swept += RL_ROWS
            for plane in range(planes):
                for k in range(self.rows.count[y]):
                    scratch.taps[k] = (
                        scratch.staged + ((self.slots[y] + k) & wrap) * self.staged_size + plane * run)
                self.blend(y, scratch.taps, 0, <uint8_t*>out + plane * self.canvas.plane_size
                           if self.canvas.raw else scratch.finished, run)
            if not self.canvas.raw and not self.canvas.write(
                    scratch.finished, self.width, self.width, out, scratch.floats):
                return False
            out += self.canvas.row_size
        return True

    cdef Py_ssize_t prefetch_distance(self, int y, Py_ssize_t ys) noexcept nogil:
        """To the rows of the next output, or along these if they alone would crowd the cache."""
        if self.rows.count[y] * self.staged_size > 128 * 1024:
            return 256
        return (self.rows.first[min(y + 1, self.rows.size - 1)] - self.rows.first[y]) * ys

    cdef void blend(self, int y, Row* taps, Py_ssize_t ahead, uint8_t* out, Py_ssize_t n) noexcept nogil:
        """The vertical pass for output row y."""
        if self.rows.has_short_weights:
            rl_blend_short(self.canvas.avx2, taps, &self.rows.short_weights[y, 0],
                           self.rows.count[y], ahead, out, n)
        else:
            rl_blend(self.canvas.avx2, taps, &self.rows.weights[y, 0], self.rows.count[y],
                     self.rows.shift, out, n)

    cdef void sweep(self, Row* lines, uint8_t** out, Scratch* scratch) noexcept nogil:
        """The horizontal pass for a block of rows, which leaves them in the canvas's order."""
        cdef uint8_t* between[RL_ROWS]
        cdef int r
        if self.reorder is None:
            rl_run_across(&self.first_pass.data, lines, out)
            return
        for r in range(<int>RL_ROWS):
            between[r] = scratch.unordered + r * self.line_size
        rl_run_across(&self.first_pass.data, lines, between)
        rl_run_across(&self.reorder.data, <Row*>between, out)
