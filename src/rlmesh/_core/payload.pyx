# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""One step of any number of lanes: bind every leaf, run them all without the GIL, build the tree.

An episode moves on only once the whole step has succeeded.
"""

cimport cython
cimport numpy as cnp

from rlmesh._core.arrays cimport Block, Pool
from rlmesh._core.leaf cimport Episode, Job, Leaf, Operand

cnp.import_array()

ABSENT = object()  # what a host leaf returns to leave its entry out
cdef object absent = ABSENT


cdef enum Mode:
    SINGLE, BATCH, RECORD


@cython.final
cdef class PayloadKernel:
    """`tree` is made of dicts and lists, with an index into `leaves` at each tip."""

    cdef tuple leaves
    cdef object tree
    cdef Py_ssize_t operands
    cdef Pool job_pool, scratch_pool

    def __init__(self, leaves, tree):
        self.leaves, self.tree = tuple(leaves), tree
        self.job_pool, self.scratch_pool = Pool(), Pool()
        self.operands = sum([(<Leaf?>leaf).operands for leaf in self.leaves])

    def transform(self, Episode episode not None, observation, bridge=None):
        """`bridge` is handed on to the host leaves."""
        return self.step((episode,), (observation,), SINGLE, bridge)

    def transform_batch(self, episodes, observations):
        episodes, observations = tuple(episodes), tuple(observations)
        if not 0 < len(episodes) == len(observations):
            raise ValueError(f"got {len(observations)} observations for {len(episodes)} lanes")
        if not all([isinstance(episode, Episode) for episode in episodes]):
            raise TypeError("a lane must be an Episode")
        return self.step(episodes, observations, BATCH, None)

    def observe(self, Episode episode not None, observation):
        """Adds a frame to each stack and makes no payload."""
        self.step((episode,), (observation,), RECORD, None)

    cdef step(self, tuple episodes, tuple observations, Mode mode, bridge):
        cdef Py_ssize_t lanes = len(episodes), count = len(self.leaves), i, lane, jobs = 0, need = 0
        cdef Block memory = self.job_pool.take(
            lanes * (count * (sizeof(Job) + sizeof(int)) + self.operands * sizeof(Operand)))
        cdef Job* first = <Job*>memory.data
        cdef Job* job
        cdef Operand* operands = <Operand*>(first + lanes * count)
        cdef int* outcomes = <int*>(operands + lanes * self.operands)
        cdef list values = [None] * count, held = []
        cdef Leaf leaf
        cdef char* out
        for i in range(count):
            leaf, out = <Leaf>self.leaves[i], NULL
            if leaf.on_host or (mode == RECORD and not leaf.remembers):
                continue
            if mode != RECORD:
                values[i] = leaf.allocate(lanes, mode == BATCH)
                out = (<cnp.ndarray>values[i]).data
            for lane in range(lanes):
                job = first + jobs
                job.leaf, job.operands, job.out = <void*>leaf, operands, out + lane * leaf.size
                leaf.bind(job, <Episode>episodes[lane], observations[lane], held)
                operands += leaf.operands
                jobs, need = jobs + 1, max(need, job.scratch_size)

        cdef Block scratch = self.scratch_pool.take(need)
        with nogil:
            for i in range(jobs):
                outcomes[i] = (<Leaf>first[i].leaf).run(first + i, scratch.data)
        for i in range(jobs):
            if outcomes[i]:
                (<Leaf>first[i].leaf).report(first + i, outcomes[i])

        for i in range(0 if mode == RECORD else count):
            leaf = <Leaf>self.leaves[i]
            if leaf.on_host:
                values[i] = (leaf.finish(observations[0], bridge) if mode == SINGLE
                             else make_lanes(leaf, observations))
            elif leaf.finish is not None:
                values[i] = (leaf.finish(values[i]) if mode == SINGLE
                             else finish_lanes(leaf, values[i]))
        cdef Episode episode
        for episode in episodes:
            episode.steps += 1
            episode.acted = False
            episode.predicted |= mode != RECORD
        if mode != RECORD:
            payload = assemble(self.tree, values)
            return {} if payload is absent else payload


cdef finish_lanes(Leaf leaf, rows):
    cdef list results = [leaf.finish(row) for row in rows]
    return rows if cnp.PyArray_Check(results[0]) else results  # an array is rewritten in place


cdef make_lanes(Leaf leaf, tuple observations):
    cdef list results = [leaf.finish(observation, None) for observation in observations]
    missing = [lane for lane, result in enumerate(results) if result is absent]
    if 0 < len(missing) < len(results):
        raise ValueError(
            f"model input {leaf.name!r} has no text in lanes {missing} but has in the others; "
            "give it a fill"
        )
    return absent if missing else results


@cython.boundscheck(True)
cdef assemble(node, list values):
    """Absent entries vanish, and so do the containers that they leave empty."""
    cdef dict entries
    cdef list items
    if type(node) is dict:
        entries = {}
        for key, child in (<dict>node).items():
            value = assemble(child, values)
            if value is not absent:
                entries[key] = value
        return entries or absent
    if type(node) is list:
        items = [assemble(child, values) for child in <list>node]
        while items and items[len(items) - 1] is absent:
            items.pop()
        # A gap keeps its place, so that the items after it keep theirs.
        return [{} if item is absent else item for item in items] or absent
    return values[<Py_ssize_t>node]
