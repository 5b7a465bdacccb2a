# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
# cython: initializedcheck=False
"""An image leaf: one camera's frame through a resizer, onto a canvas and into its stack."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from rlmesh._core.across cimport Steps
from rlmesh._core.arrays cimport Block, Pool, dtype_code, numeric
from rlmesh._core.canvas cimport Canvas
from rlmesh._core.leaf cimport BAD_CAST, Episode, Job, Leaf, Operand, fetch
from rlmesh._core.loops cimport RL_U8, Row, rl_first_stray, rl_quantize
from rlmesh._core.resize cimport Resizer, planes_of, resizer
from rlmesh._core.taps cimport Taps

import numpy as np

cnp.import_array()

cdef enum:
    Y, X, C
    MOST_RESIZERS = 8
    STRAYED = 4  # an outcome, beside those that all leaves share


@cython.final
cdef class ImageLeaf(Leaf):
    """Compiled from an `ImagePlan`.

    `decode` turns bytes into an HWC frame. `prepare`, if given, makes the frame from the whole
    observation, in place of looking it up.
    """

    cdef str what
    cdef tuple keys
    cdef object decode, prepare
    cdef int[3] dims
    cdef bint channels_first, flip_rows, flip_columns, swap_channels, black_start, unbounded
    cdef double low, span
    cdef Taps rows, columns
    cdef int top, left, depth
    cdef Canvas canvas
    cdef int[::1] offsets
    cdef dict resizers
    cdef Resizer latest
    cdef Pool packed

    def __init__(self, plan, decode, prepare=None):
        camera = plan.camera
        self.name, self.what, self.keys = plan.name, f"env leaf {camera.name!r}", camera.keys
        self.decode, self.prepare = decode, prepare
        self.dims = [camera.height, camera.width, camera.channels]
        self.channels_first = camera.layout == "chw"
        black, white = camera.black_and_white
        self.low, self.span, self.unbounded = black, white - black, camera.bounds is None
        self.flip_rows, self.flip_columns = plan.flip_rows, plan.flip_columns
        self.swap_channels = plan.swap_channels
        self.top, self.left = plan.rows.before, plan.columns.before
        if min(self.top, self.left, plan.rows.after, plan.columns.after, self.dims[C] - 1) < 0:
            raise ValueError(f"{plan.name} has negative padding or no channels")
        self.rows = Taps(plan.rows, camera.height, plan.resample)
        self.columns = Taps(plan.columns, camera.width, plan.resample)
        self.canvas = Canvas(plan.rows.size, plan.columns.size, camera.channels, plan.tone)
        self.offsets = np.array(plan.offsets, np.intc)
        if max(plan.offsets) > 0:
            raise ValueError(f"{plan.name} cannot stack frames from the future")
        self.depth, self.black_start = 1 - min(plan.offsets), plan.stack_pad == "black"
        self.remembers, self.operands = len(plan.offsets) > 1, 2
        self.resizers, self.packed = {}, Pool()
        self.set_output(plan.shape, plan.tone.dtype)
        if self.size != self.canvas.size * len(plan.offsets):
            raise ValueError(f"{plan.name} has a shape that does not hold its frames")

    cdef bind(self, Job* job, Episode episode, observation, list held):
        cdef Operand* frame = job.operands
        cdef int axis, lead = self.channels_first
        cdef Block block
        if self.prepare is None:
            value = fetch(observation, self.keys, self.what)
        else:
            value = self.prepare(observation)
        if not cnp.PyArray_Check(value) and isinstance(value, (bytes, bytearray)):
            value, lead = self.decode(value), 0
        cdef cnp.ndarray array = numeric(value, self.what)
        for axis in range(3):
            if array.ndim != 3 or array.shape[(axis + lead) % 3] != self.dims[axis]:
                wanted = tuple([self.dims[(i + 3 - lead) % 3] for i in range(3)])
                raise ValueError(
                    f"{self.what} has shape {np.shape(array)}, but its space says {wanted}; "
                    "make the env's frames and its observation space agree"
                )
            frame.strides[axis] = array.strides[(axis + lead) % 3]
        frame.data, frame.dtype = array.data, dtype_code(array.descr)
        held.append(array)

        # The second operand is the uint8 view that gets resized: the frame, or a packed copy.
        cdef Operand* view = frame + 1
        view[0] = frame[0]
        cdef Steps steps = Steps(frame.strides[X], frame.strides[C])
        if frame.dtype != RL_U8 or not planes_of(steps, self.dims[C]):
            block = self.packed.take(cnp.PyArray_SIZE(array))
            held.append(block)
            view.data, view.strides[Y] = block.data, <Py_ssize_t>self.dims[X] * self.dims[C]
            view.strides[X] = self.dims[C] // self.planes_to_pack(frame)
            view.strides[C] = self.dims[X] if view.strides[X] == 1 else 1
        cdef Resizer chosen = self.resizer_for(Steps(
            -view.strides[X] if self.flip_columns else view.strides[X],
            0 if self.dims[C] == 1 else -view.strides[C] if self.swap_channels else view.strides[C],
        ))
        held.append(chosen)
        job.resizer, job.scratch_size, job.window = <void*>chosen, chosen.scratch_size, NULL
        if self.remembers:
            if self not in episode.windows:
                episode.windows[self] = np.empty(self.depth * self.canvas.size, np.uint8)
            job.window, job.step = (<cnp.ndarray>episode.windows[self]).data, episode.steps

    cdef Resizer resizer_for(self, Steps steps):
        cdef Resizer found = self.latest
        if found is None or found.steps.xs != steps.xs or found.steps.cs != steps.cs:
            found = self.resizers.get((steps.xs, steps.cs))
            if found is None:
                if len(self.resizers) >= MOST_RESIZERS:
                    self.resizers.clear()
                found = resizer(self.rows, self.columns, self.canvas, steps)
                self.resizers[steps.xs, steps.cs] = found
            self.latest = found
        return found

    cdef int run(self, Job* job, char* scratch) noexcept nogil:
        if job.operands[0].data != job.operands[1].data:
            job.bad_value = self.pack(job.operands, <uint8_t*>job.operands[1].data)
            if job.bad_value:
                return STRAYED
        # The slot overwritten holds a frame too old to be wanted, so a failed step leaves no trace.
        cdef char* out = self.slot(job, job.step) if job.window else job.out
        if not self.draw(job, out, scratch):
            return BAD_CAST
        if job.window and job.out:
            self.unroll(job, scratch)
        return 0

    cdef inline int planes_to_pack(self, const Operand* frame) noexcept nogil:
        """One if a row is a single evenly spaced run; otherwise each channel is such a run."""
        return 1 if frame.strides[X] == self.dims[C] * frame.strides[C] else self.dims[C]

    cdef double pack(self, const Operand* frame, uint8_t* out) noexcept nogil:
        """Copies a frame of any type and strides to dense uint8 rows.

        Returns 0, or the first float of a camera with no bounds that is outside 0 to 1.
        """
        cdef int planes = self.planes_to_pack(frame), y, plane
        cdef Py_ssize_t run = <Py_ssize_t>self.dims[X] * self.dims[C] // planes
        cdef Py_ssize_t step = frame.strides[X if run == self.dims[X] else C]
        cdef const char* row
        cdef double stray
        for y in range(self.dims[Y]):
            for plane in range(planes):
                row = frame.data + y * frame.strides[Y] + plane * frame.strides[C]
                if rl_quantize(
                    self.canvas.avx2, row, step, out, run, frame.dtype, self.low, self.span
                ) and self.unbounded:
                    stray = rl_first_stray(row, step, run, frame.dtype)
                    if stray:
                        return stray
                out += run
        return 0

    cdef bint draw(self, Job* job, char* out, char* scratch) noexcept nogil:
        cdef Operand* view = job.operands + 1
        cdef int y = self.rows.origin, x = self.columns.origin
        cdef int bottom = self.top + self.rows.size, right = self.left + self.columns.size
        cdef Row source = <Row>view.data + (
            (self.dims[Y] - 1 - y if self.flip_rows else y) * view.strides[Y]
            + (self.dims[X] - 1 - x if self.flip_columns else x) * view.strides[X]
            + (self.dims[C] - 1 if self.swap_channels else 0) * view.strides[C]
        )
        cdef float* floats = <float*>scratch
        self.canvas.blacken(out, 0, self.top, 0, self.canvas.width, floats)
        self.canvas.blacken(out, self.top, bottom, 0, self.left, floats)
        self.canvas.blacken(out, self.top, bottom, right, self.canvas.width, floats)
        self.canvas.blacken(out, bottom, self.canvas.height, 0, self.canvas.width, floats)
        return (<Resizer>job.resizer).resize(
            source, -view.strides[Y] if self.flip_rows else view.strides[Y],
            self.canvas.at(out, self.top, self.left), scratch)

    cdef inline char* slot(self, Job* job, int64_t step) noexcept nogil:
        return job.window + step % self.depth * self.canvas.size

    cdef void unroll(self, Job* job, char* scratch) noexcept nogil:
        cdef char* out = job.out
        cdef int64_t step
        cdef Py_ssize_t i
        for i in range(self.offsets.shape[0]):
            step = job.step + self.offsets[i]
            if step < 0 and self.black_start:
                self.canvas.blacken(out, 0, self.canvas.height, 0, self.canvas.width,
                                    <float*>scratch)
            else:  # until the window fills, the episode's first frame stands in for the past
                memcpy(out, self.slot(job, max(step, 0)), self.canvas.size)
            out += self.canvas.size

    cdef report(self, Job* job, int outcome):
        if outcome == STRAYED:
            raise ValueError(
                f"{self.what} has the pixel value {job.bad_value:g}, but a float frame must be "
                "within 0 to 1 unless its Box has the same finite bounds for all pixels; give it "
                "the bounds of black and white, such as Box(0, 255, ...)"
            )
        raise ValueError(
            f"model input {self.name!r} has a pixel that {cnp.PyArray_DescrFromType(self.typenum)} "
            "cannot hold; ask for a wider dtype"
        )
