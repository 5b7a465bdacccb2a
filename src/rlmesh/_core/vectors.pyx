# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""The two uses of a program: a state leaf of the payload, and the action."""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from rlmesh._core.arrays cimport Block, Pool, dtype_code
from rlmesh._core.leaf cimport BAD_CAST, DEGENERATE, Episode, Job, Leaf, Operand, fetch
from rlmesh._core.loops cimport RL_F32, rl_cast
from rlmesh._core.program cimport Program, bind_vector, read_floats

import math
import warnings
from collections.abc import Mapping

import numpy as np

cnp.import_array()


cdef warn_of_degenerate(str what):
    warnings.warn(
        f"{what} holds a 6D rotation whose two vectors are zero or parallel, so what it converts "
        "to is not a rotation; check its encoding and its place in the vector",
        RuntimeWarning, stacklevel=2,
    )


@cython.final
cdef class StateLeaf(Leaf):
    """`sources` has the (keys, name) of each operand, or None for the previous action.

    `finish`, if given, makes the leaf from each lane's array.
    """

    cdef Program program
    cdef tuple sources
    cdef int dtype
    cdef bint warned

    def __init__(self, str name, Program program not None, sources, tuple shape, dtype, finish):
        self.name, self.program, self.finish = name, program, finish
        self.sources = tuple([s and (tuple(s[0]), f"env leaf {s[1]!r}") for s in sources])
        self.operands, self.dtype = len(self.sources), dtype_code(np.dtype(dtype))
        if (self.operands != len(program.widths) or math.prod(shape) != program.width
                or self.dtype < 0):
            raise ValueError(f"the program of {name!r} does not fit its sources, shape or dtype")
        self.set_output(shape, dtype)

    cdef bind(self, Job* job, Episode episode, observation, list held):
        cdef Py_ssize_t i
        cdef tuple source
        job.scratch_size = self.program.room * sizeof(float)
        for i in range(self.operands):
            source = <tuple>self.sources[i]
            if source is not None:
                value, what = fetch(observation, <tuple>source[0], <str>source[1]), source[1]
            elif not episode.predicted:
                job.operands[i].data = NULL
                continue
            elif episode.acted:
                value, what = episode.action, "the previous action"
            else:
                raise ValueError(
                    f"model input {self.name!r} reads the previous action, but the last step "
                    "recorded none; call transform_action on every step"
                )
            held.append(bind_vector(job.operands + i, value, self.program.widths[i], <str>what))

    cdef int run(self, Job* job, char* scratch) noexcept nogil:
        cdef float* work = <float*>scratch
        cdef int outcome = self.program.run(job.operands, work)
        cdef Py_ssize_t bad = rl_cast(False, work, job.out, self.program.width, self.dtype)
        if bad < 0:
            return outcome
        job.bad_value = work[bad]
        return outcome | BAD_CAST

    cdef report(self, Job* job, int outcome):
        if outcome & BAD_CAST:
            raise ValueError(
                f"model input {self.name!r} holds {job.bad_value:g}, which "
                f"{cnp.PyArray_DescrFromType(self.typenum)} cannot hold; ask for a float dtype"
            )
        if not self.warned:
            self.warned = True
            warn_of_degenerate(f"model input {self.name!r}")


cdef inline Py_ssize_t first_nan(const float* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if values[i] != values[i]:
            return i
    return -1


@cython.final
cdef class ActionKernel:
    """Maps model outputs to env actions.

    `prepare`, if given, first rewrites a float64 copy of each output in place. With `records`, each
    episode keeps its output for the next step's payload.
    """

    cdef Program program
    cdef object prepare
    cdef Py_ssize_t width
    cdef bint records, warned
    cdef Pool pool

    def __init__(self, Program program not None, prepare, bint records):
        self.program, self.prepare, self.records, self.pool = program, prepare, records, Pool()
        (self.width,) = program.widths

    def transform(self, Episode episode not None, raw):
        return self.run((episode,), raw, False)

    def transform_batch(self, episodes, raw):
        return self.run(tuple(episodes), raw, True)

    cdef run(self, tuple episodes, raw, bint batched):
        cdef Py_ssize_t lanes = len(episodes), width = self.width, lane, bad = -1
        cdef Operand given, row
        if not cnp.PyArray_Check(raw):
            if isinstance(raw, Mapping) and "data" in raw:
                raw = raw["data"]
        held = bind_vector(&given, raw, lanes * width, "the model's action")
        if batched and held.shape[:1] != (lanes,):
            raise ValueError(f"a batch of actions needs shape ({lanes}, {width}), got {held.shape}")
        if self.prepare is not None:
            rows = held.astype(np.float64).reshape(lanes, width)
            for values in rows:
                self.prepare(values)
            held = bind_vector(&given, rows, lanes * width, "the model's action")
        cdef cnp.npy_intp[2] shape = [lanes, self.program.width]
        cdef cnp.ndarray result = cnp.PyArray_EMPTY(
            1 + batched, &shape[1 - batched], cnp.NPY_FLOAT32, 0)
        cdef Block block = self.pool.take((lanes * width + self.program.room) * sizeof(float))
        cdef float* outputs = <float*>block.data
        cdef float* work = outputs + lanes * width
        cdef float* out = <float*>result.data
        cdef int outcome = 0
        with nogil:
            read_floats(&given, 0, lanes * width, outputs)
            for lane in range(lanes):
                row.data, row.dtype = <char*>(outputs + lane * width), RL_F32
                outcome |= self.program.run(&row, work)
                memcpy(out + lane * shape[1], work, shape[1] * sizeof(float))
        bad = first_nan(outputs, lanes * width)
        if bad >= 0 or first_nan(out, lanes * shape[1]) >= 0:
            if bad < 0:
                raise ValueError("the model's action is infinite or so large that it maps to NaN")
            where = f" of lane {bad // width}" if batched else ""
            raise ValueError(f"the model's action is NaN at element {bad % width}{where}")
        if outcome & DEGENERATE and not self.warned:
            self.warned = True
            warn_of_degenerate("the model's action")
        for lane in range(lanes if self.records else 0):
            self.record(episodes[lane], outputs + lane * width)
        return result

    cdef record(self, Episode episode, const float* output):
        cdef cnp.npy_intp width = self.width
        if episode is None:
            raise TypeError("a lane must be an Episode")
        episode.action, episode.acted = cnp.PyArray_EMPTY(1, &width, cnp.NPY_FLOAT32, 0), True
        memcpy(episode.action.data, output, width * sizeof(float))
