# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
# cython: initializedcheck=False
"""Both passes of a resize, a few rows at a time, from a uint8 view straight into a canvas.

A resizer is compiled for the steps between a view's pixels and channels. Mirroring, swapping
channels and either layout are only different steps, so they cost no pass of their own.

Going down first leaves whole levels between the passes, and is the faster way to shrink. Going
across first keeps a fraction of a level, in a ring of 16-bit rows.
"""

cimport cython

from rlmesh._core.across cimport across, span_of
from rlmesh._core.loops cimport RL_ROWS, rl_blend_bytes, rl_blend_words, rl_run_across

import numpy as np

cdef enum:
    CACHE = 128 * 1024  # rows of more bytes than this leave no room to prefetch the next ones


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
    if rows.moves_only:
        return False
    if not rows.fits_bytes or columns.negative:
        return True  # among other things, overshoot is clamped between the passes, so order shows
    if columns.moves_only:
        return False
    if rows.antialiased and rows.mean_count < 3.9:
        # Few taps do not average rounding errors away. Ours, added to Pillow's own, would put the
        # odd pixel two levels from Pillow's.
        return True
    # Rough cycles for each byte that a pass writes.
    cdef double down = 0.03 + 0.05 * rows.mean_count
    cdef double sideways = 0.2 + 0.06 * (columns.mean_count + min(columns.extent / columns.size, 4))
    cdef double needed = min(rows.extent, rows.size * rows.mean_count)
    return (needed - rows.size) * columns.size * sideways < (
        (columns.extent - 1.5 * columns.size) * down * rows.size)


cdef Resizer resizer(Taps rows, Taps columns, Canvas canvas, Steps steps):
    cdef Resizer self = Resizer.__new__(Resizer)
    cdef Work unused
    cdef int channels = canvas.channels
    self.rows, self.canvas, self.steps, self.width = rows, canvas, steps, columns.size
    self.source_planes = planes_of(steps, channels)
    self.line_size = padded(<Py_ssize_t>self.width * channels)
    self.as_is = (
        rows.moves_only and columns.copies and self.source_planes == canvas.planes
        and steps.xs == channels // canvas.planes and (steps.xs == 1 or steps.cs == 1)
    )
    if not self.as_is:
        self.plan_passes(columns)
    self.scratch_size = self.carve(NULL, &unused)
    return self


@cython.final
cdef class Resizer:
    cdef plan_passes(self, Taps columns):
        cdef Canvas canvas = self.canvas
        cdef Steps given = self.steps
        cdef int channels = canvas.channels, width = self.width
        self.across_first = goes_across_first(self.rows, columns)
        if self.across_first:
            self.plan_ring()
        elif not self.rows.moves_only:
            self.run = span_of(given, columns.extent, channels // self.source_planes)
            self.staged_rows, self.staged_size = RL_ROWS, padded(self.run.size * self.source_planes)
            if self.source_planes > 1:
                given.cs = self.run.size

        # Neighbours share a window only in the source's own layout, so filtering keeps to it.
        cdef Steps own = Steps(1, width) if self.source_planes > 1 else Steps(channels, 1)
        cdef Steps final = Steps(channels, 1)
        if canvas.planes > 1:
            final = Steps(1, canvas.plane_size if canvas.raw else width)
        cdef bint filters = self.across_first or not columns.moves_only
        if filters and self.source_planes != canvas.planes:
            self.reorder = across(None, width, channels, own, final, False, canvas.avx2)
        elif not self.across_first:
            own = final
        self.sweep = across(columns, width, channels, given, own, self.across_first, canvas.avx2)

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
        self.staged_rows, self.staged_size = 1 << (live - 1).bit_length(), 2 * self.line_size

    cdef Py_ssize_t carve(self, char* memory, Work* work) noexcept nogil:
        """Shares out the scratch memory, and returns its size."""
        cdef Py_ssize_t taps = padded(4 * <Py_ssize_t>self.canvas.width * self.canvas.channels)
        cdef Py_ssize_t staged = taps + padded(self.rows.reach * sizeof(Row))
        cdef Py_ssize_t unordered = staged + self.staged_rows * self.staged_size
        cdef Py_ssize_t finished = unordered + RL_ROWS * self.line_size
        if memory != NULL:
            work.floats, work.taps = <float*>memory, <Row*>(memory + taps)
            work.staged, work.unordered = <uint8_t*>memory + staged, <uint8_t*>memory + unordered
            work.finished = <uint8_t*>memory + finished
        return finished + RL_ROWS * self.line_size

    cdef bint resize(self, Row source, Py_ssize_t ys, char* out, char* memory) noexcept nogil:
        """`source` and `out` are the first pixels read and written. False if a cast fails."""
        cdef Work work
        cdef Row[RL_ROWS] lines
        cdef uint8_t* resized[RL_ROWS]
        cdef uint8_t* final[RL_ROWS]
        cdef int top, r, height
        cdef Py_ssize_t row_size = self.canvas.row_size
        work.source, work.ys, work.swept = source, ys, 0
        self.carve(memory, &work)
        if self.as_is:
            for r in range(self.rows.size):
                if not self.canvas.write(source + self.rows.first[r] * ys, self.steps.cs,
                                         self.width, out + r * row_size, work.floats):
                    return False
            return True
        for top in range((self.rows.size + RL_ROWS - 1) // RL_ROWS):
            height = min(<int>RL_ROWS, self.rows.size - top * RL_ROWS)
            for r in range(height):
                final[r] = work.finished + r * self.line_size
                if self.canvas.raw:
                    final[r] = <uint8_t*>out + r * row_size
                resized[r] = work.unordered + r * self.line_size
                if self.reorder is None:
                    resized[r] = final[r]
                if self.across_first:
                    self.blend_swept(&work, top * RL_ROWS + r, resized[r])
                else:
                    lines[r] = self.blend_source(
                        &work, top * RL_ROWS + r, work.staged + r * self.staged_size)
            for r in range(height, RL_ROWS):  # a short last block repeats a row
                lines[r], resized[r], final[r] = lines[0], resized[0], final[0]
            if not self.across_first:
                rl_run_across(&self.sweep.data, lines, resized)
            if self.reorder is not None:
                rl_run_across(&self.reorder.data, <Row*>resized, final)
            for r in range(0 if self.canvas.raw else height):
                if not self.canvas.write(final[r], self.width, self.width, out + r * row_size,
                                         work.floats):
                    return False
            out += RL_ROWS * row_size
        return True

    cdef Row blend_source(self, Work* work, int y, uint8_t* staged) noexcept nogil:
        """Output row y at the source's width. Returns its first pixel."""
        cdef int first = self.rows.first[y], count = self.rows.count[y], plane, k
        cdef Row row = work.source + first * work.ys
        cdef Py_ssize_t ahead = 256
        if self.rows.moves_only:
            return row
        if count * self.staged_size <= CACHE:
            ahead = (self.rows.first[min(y + 1, self.rows.size - 1)] - first) * work.ys
        for plane in range(self.source_planes):
            for k in range(count):
                work.taps[k] = row + k * work.ys + plane * self.steps.cs + self.run.low
            rl_blend_bytes(self.canvas.avx2, work.taps, &self.rows.byte_weights[y, 0], count, ahead,
                           staged + plane * self.run.size, self.run.size)
        return staged - self.run.low

    cdef void blend_swept(self, Work* work, int y, uint8_t* out) noexcept nogil:
        """Output row y, from the ring, which is first brought up to the rows that it needs."""
        cdef Row[RL_ROWS] lines
        cdef uint8_t* targets[RL_ROWS]
        cdef int slot = self.slots[y], count = self.rows.count[y], r, k, plane
        cdef int wrap = self.staged_rows - 1, last = self.needed.shape[0] - 1
        while work.swept < slot + count:
            for r in range(RL_ROWS):
                lines[r] = work.source + self.needed[min(work.swept, last)] * work.ys
                targets[r] = work.staged + (work.swept & wrap) * self.staged_size
                work.swept += 1
            rl_run_across(&self.sweep.data, lines, targets)
        # Planes lie end to end, except in the canvas itself.
        cdef int planes = self.canvas.planes if self.canvas.raw and self.reorder is None else 1
        cdef Py_ssize_t run = self.width if planes > 1 else self.width * self.canvas.channels
        for plane in range(planes):
            for k in range(count):
                work.taps[k] = work.staged + ((slot + k) & wrap) * self.staged_size
                work.taps[k] += 2 * plane * run
            rl_blend_words(self.canvas.avx2, work.taps, &self.rows.weights[y, 0], count,
                           self.rows.shift, out + plane * self.canvas.plane_size, run)
