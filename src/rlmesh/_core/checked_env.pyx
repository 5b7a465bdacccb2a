# cython: boundscheck=False, wraparound=False
"""Does for an env in this process what the wire does for a served one: checks and copies values.

An array is copied only if somebody else could still write to it. Reference counts tell: what the
env built for this one step, and did not keep, is referred to by its container alone.
"""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport isnan

from rlmesh._core.streams cimport Stream

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject *value)

cdef enum:
    MOST_DEPTH = 32
    SHALLOW = 4


cdef class EnvStepper:
    """The `step` of an `Env`, which is compiled so that the usual step runs none of our Python."""

    cdef public object _step, _caller
    cdef public bint _steps_plainly

    cpdef step(self, action):
        """Its flags are bools or, with many lanes, arrays of them."""
        try:
            if type(self._caller) is Stream:
                result = (<Stream>self._caller).call_with(self._step, action)
            elif self._caller is None:
                result = self._step(action)
            else:
                result = self._caller.call(self._step, action)
        except Exception as error:
            self._explain_failed_step(error)
            raise
        if (
            self._steps_plainly
            and type(result) is tuple
            and len(<tuple>result) == 5
            and type((<tuple>result)[2]) is bool
            and type((<tuple>result)[3]) is bool
        ):
            return result
        return self._unusual_step(result)


cdef bint has_private_memory(PyObject *array) noexcept:
    """Whether nothing but this array leads to its memory, which it may be a view of."""
    cdef PyObject *base = cnp.PyArray_BASE(<cnp.ndarray>array)
    if base == NULL:
        return cnp.PyArray_CHKFLAGS(<cnp.ndarray>array, cnp.NPY_ARRAY_OWNDATA)
    if type(<object>base) is bytes:
        return True
    return references(base) == 1 and type(<object>base) is cnp.ndarray and has_private_memory(base)


@cython.final
cdef class CheckedEnv:
    """An `Env` whose values are checked, and are never shared between it and its caller.

    Each check takes a value, and raises or reports what is wrong with it. `snapshot` copies any
    value in full.
    """

    cdef public bint copies_observations
    cdef EnvStepper env
    cdef object reset_env, check_observation, check_action, check_reward, snapshot

    def __init__(self, env, check_observation, check_action, check_reward, snapshot):
        self.env, self.reset_env = env, env.reset
        self.snapshot, self.copies_observations = snapshot, True
        self.check_observation, self.check_action = check_observation, check_action
        self.check_reward = check_reward

    def reset(self, seed, options):
        cdef tuple start = self.reset_env(seed, options)
        cdef bint private = references(<PyObject *>start) == 1
        observation = self.observed(PyTuple_GET_ITEM(start, 0), private)
        return observation, self.isolated(PyTuple_GET_ITEM(start, 1), private, 0)

    def step(self, action):
        if self.check_action is not None:
            self.check_action(action)
        cdef tuple step = self.env.step(self.isolated(<PyObject *>action, False, 0))
        cdef bint private = references(<PyObject *>step) == 1
        observation = self.observed(PyTuple_GET_ITEM(step, 0), private)
        info = self.isolated(PyTuple_GET_ITEM(step, 4), private, 0)
        reward = step[1]
        if type(reward) is not int and not (isinstance(reward, float) and not isnan(reward)):
            self.check_reward(reward)
        return observation, reward, step[2], step[3], info

    cdef object observed(self, PyObject *observation, bint private):
        if self.check_observation is not None:
            self.check_observation(<object>observation)
        if not self.copies_observations:
            return <object>observation
        return self.isolated(observation, private, 0)

    cdef object isolated(self, PyObject *pointer, bint private, int depth):
        """The value, with a copy in place of each part that others can reach.

        `private` says that the container which holds it is ours alone.
        """
        cdef Py_ssize_t position = 0
        cdef PyObject *key
        cdef PyObject *item
        private = private and references(pointer) == 1 and depth < MOST_DEPTH
        value = <object>pointer
        if type(value) is cnp.ndarray and not cnp.PyArray_ISOBJECT(<cnp.ndarray>value):
            if private and has_private_memory(pointer):
                return value
            return cnp.PyArray_NewCopy(<cnp.ndarray>value, cnp.NPY_CORDER)
        if private and isinstance(value, dict):
            while PyDict_Next(value, &position, &key, &item):
                own = self.isolated(item, True, depth + 1)
                if <PyObject *>own != item:
                    value[<object>key] = own
            return value
        if value is None or isinstance(value, (int, str, float, cnp.generic)):
            return value
        shallow = depth < SHALLOW  # below that, it may be a value that holds itself
        if shallow and type(value) is dict:
            copy = {}
            while PyDict_Next(value, &position, &key, &item):
                copy[<object>key] = self.isolated(item, False, depth + 1)
            return copy
        if (private or shallow) and type(value) is tuple:
            return tuple([
                self.isolated(PyTuple_GET_ITEM(value, position), private, depth + 1)
                for position in range(len(value))
            ])
        if (private or shallow) and type(value) is list:
            return [
                self.isolated(PyList_GET_ITEM(value, position), private, depth + 1)
                for position in range(len(value))
            ]
        return self.snapshot(value)
