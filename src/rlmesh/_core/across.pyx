# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
"""A horizontal pass, compiled to a list of byte shuffles.

Output bytes are made in groups: 8 when filtering, 32 when pixels are only moved. Each half of a
group is one 128-bit lane. A step loads a 16-byte window of the row for each half, shuffles from it
the taps that each output still lacks, and adds them up. Since the shuffles are data, one loop
serves every scale, channel count, mirror image, channel order and layout.

`code` holds, for each group, its place in the output row and its number of steps, then the two
window offsets of each step; a group of no steps ends it. `tables` holds, for each step, `pairs` of
a shuffle and its weights, or a lone shuffle if `pairs` is 0.
"""

cimport cython
from libc.stdint cimport int16_t
from libc.string cimport memset

from rlmesh._core.arrays cimport Pool
from rlmesh._core.loops cimport RL_MOVES, RL_TRIPLES
from rlmesh._core.taps cimport Taps

import numpy as np

cdef enum:
    WINDOW = 16
    NOTHING = 0x80  # the shuffle index that gives a zero


cdef Across across(taps, int width, int channels, Steps source, Steps out, bint words, bint avx2):
    """A pass that applies `taps`, or with None copies `width` pixels into another order."""
    cdef Across self = Across.__new__(Across)
    cdef Taps known = taps
    self.taps, self.planar, self.data.words = taps, channels > 1 and out.xs == 1, words
    self.data.width, self.data.channels = width, channels
    self.data.xs, self.data.cs = source.xs, source.cs
    self.data.out_xs, self.data.out_cs = out.xs, out.cs
    if taps is None:
        self.identity = np.arange(width, dtype=np.int32)
        self.data.first = &self.identity[0]
    else:
        self.data.first, self.data.count = &known.first[0], &known.count[0]
        if words or not known.moves_only:
            self.data.weights = &known.weights[0, 0]
            self.data.reach, self.data.shift = known.reach, known.shift
    self.span = span_of(source, width if taps is None else known.extent, channels)
    cdef bint dense = abs(source.xs) == 1 or (abs(source.xs) == 3 and abs(source.cs) == 1)
    cdef bint copies = taps is None or (known.copies and not words)
    if avx2 and channels == 3 and dense and copies and width >= 2 * WINDOW:
        self.compile_triples()
    elif avx2:
        self.compile()
    return self


cdef inline Py_ssize_t table_size(int pairs) noexcept:
    return 64 * pairs if pairs else 32


@cython.final
cdef class Across:
    cdef compile_triples(self):
        """`code` holds the offsets of the three vectors that make up the first 16 pixels.

        `tables` holds the shuffle from each of them to each of the three written.
        """
        cdef rl_across* p = &self.data
        cdef Py_ssize_t low = span_of(Steps(p.xs, p.cs), WINDOW, 1 if abs(p.xs) == 1 else 3).low
        cdef int i, j, byte, x, c
        self.code, self.tables = np.zeros(3, np.int32), Pool().take(9 * WINDOW)
        memset(self.tables.data, NOTHING, 9 * WINDOW)
        for i in range(3):
            self.code[i] = low + i * (p.cs if abs(p.xs) == 1 else WINDOW)
        for x in range(WINDOW):
            for c in range(3):
                i = c if abs(p.xs) == 1 else (x * p.xs + c * p.cs - low) // WINDOW
                byte = c * WINDOW + x if self.planar else 3 * x + c
                j, byte = byte // WINDOW, byte % WINDOW
                self.tables.data[(3 * j + i) * WINDOW + byte] = x * p.xs + c * p.cs - self.code[i]
        p.form, p.code, p.tables = RL_TRIPLES, &self.code[0], <uint8_t*>self.tables.data

    cdef compile(self):
        cdef int pairs = 0, planes = self.data.channels if self.planar else 1
        cdef int group = 8 if self.data.weights else 32
        cdef Py_ssize_t run = <Py_ssize_t>self.data.width * self.data.channels // planes
        if run < group or self.span.size < WINDOW:
            return  # too small for a vector; the plain loop does it
        if self.data.weights:
            # A step of two pairs takes about 7 cycles to the 5 of a step of one.
            pairs = 1 if 5 * self.build(1, NULL, NULL) <= 7 * self.build(2, NULL, NULL) else 2
        cdef Py_ssize_t steps = self.build(pairs, NULL, NULL)
        cdef int groups = planes * ((run + group - 1) // group)
        self.code = np.zeros(2 * (groups + steps + 1), np.int32)
        self.tables = Pool().take(steps * table_size(pairs))
        self.build(pairs, &self.code[0], <uint8_t*>self.tables.data)
        self.data.form = RL_MOVES + pairs
        self.data.code, self.data.tables = &self.code[0], <uint8_t*>self.tables.data

    cdef Py_ssize_t build(self, int pairs, int32_t* code, uint8_t* tables) noexcept:
        """Returns the number of steps, and writes them unless `code` is NULL."""
        cdef int planes = self.data.channels if self.planar else 1, group = 8 if pairs else 32
        cdef Py_ssize_t run = <Py_ssize_t>self.data.width * self.data.channels // planes
        cdef Py_ssize_t total = 0, byte, index, size = table_size(pairs)
        cdef int plane, half, steps, step, part
        for plane in range(planes):
            for index in range((run + group - 1) // group):
                byte = min(index * group, run - group)  # the last group overlaps its neighbour
                steps = max(self.build_half(byte, plane, pairs, NULL, NULL),
                            self.build_half(byte + group // 2, plane, pairs, NULL, NULL))
                total += steps
                if code == NULL:
                    continue
                code[0], code[1] = plane * self.data.out_cs + byte, steps
                for step in range(steps):  # a half that ends early idles on a valid window
                    code[2 + 2 * step] = code[3 + 2 * step] = self.span.low
                    for part in range(size // 32):
                        memset(tables + step * size + 32 * part, 0 if part % 2 else NOTHING, 32)
                for half in range(2):
                    self.build_half(byte + half * group // 2, plane, pairs, code + 2 + half,
                                    tables + WINDOW * half)
                code += 2 + 2 * steps
                tables += steps * size
        return total

    cdef int build_half(self, Py_ssize_t byte, int plane, int pairs, int32_t* code,
                        uint8_t* tables) noexcept:
        """Greedy: each window starts at the lowest tap that some output still lacks."""
        cdef rl_across* p = &self.data
        cdef int outputs = 4 if pairs else WINDOW, steps = 0, j, x, c, slot, place
        cdef int forward = 1 if p.xs > 0 else -1
        cdef Py_ssize_t window, last_window = self.span.low + self.span.size - WINDOW
        cdef Py_ssize_t[WINDOW] address, weight
        cdef int[WINDOW] left
        cdef bint more = True
        for j in range(outputs):
            x = byte + j if self.planar else (byte + j) // p.channels
            c = plane if self.planar else (byte + j) % p.channels
            left[j] = p.count[x] if pairs else 1
            slot = 0 if forward > 0 else left[j] - 1
            address[j] = (p.first[x] + slot) * p.xs + c * p.cs
            weight[j] = <Py_ssize_t>x * p.reach + slot
        while more:
            window, more = last_window, False
            for j in range(outputs):
                if left[j]:
                    window = min(window, address[j])
            for j in range(outputs):
                for slot in range(max(2 * pairs, 1)):
                    if not left[j] or address[j] >= window + WINDOW:
                        break
                    if code != NULL:
                        place = 64 * (slot // 2) + 4 * j + 2 * (slot % 2) if pairs else j
                        tables[place] = address[j] - window
                        if pairs:
                            (<int16_t*>(tables + 32 + place))[0] = p.weights[weight[j]]
                    address[j] += forward * p.xs
                    weight[j] += forward
                    left[j] -= 1
                more |= left[j] > 0
            if code != NULL:
                code[2 * steps] = window
                tables += table_size(pairs)
            steps += 1
        return steps
