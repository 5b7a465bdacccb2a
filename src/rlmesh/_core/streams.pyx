"""Makes the global generators of `random` and NumPy draw from the calling thread's stream.

Entering a stream only sets a thread-local pointer. The generators look at that pointer when they
are used, so code that draws nothing pays nothing, and threads need not take turns. Outside any
stream they give exactly the numbers that they would have given.
"""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

import _random
import random
import threading

import numpy as np

cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void *state

cdef extern from *:
    """
    static _Thread_local PyObject *current_stream;

    /* Sends the calls of one bound C method to `call`, also through references made earlier.
       Its C function stays, as its hash depends on that. The extra flag means nothing here, but
       keeps the interpreter from calling that function directly. */
    static void redirect(PyObject *method, PyMethodDef *spare, void *call) {
        PyCFunctionObject *function = (PyCFunctionObject *)method;
        if (PyCFunction_Check(method)) {
            *spare = *function->m_ml;
            spare->ml_flags |= METH_COEXIST;
            function->m_ml = spare;
            function->vectorcall = (vectorcallfunc)call;
        }
    }
    """
    PyObject *current_stream
    ctypedef struct PyMethodDef:
        pass
    void redirect(object method, PyMethodDef *spare, void *call)

cdef extern from "Python.h":
    Py_ssize_t PyVectorcall_NARGS(size_t count)

cdef enum:
    MT19937_BYTES = 624 * sizeof(uint32_t) + sizeof(int)  # its key and its position

cdef object hooking = threading.Lock()


cdef class Stream:
    """One sequence of random numbers for each global generator.

    It begins as if each had been given `seed` or, with None, as a copy of the caller's own.
    """

    def __init__(self, seed):
        self.seed = seed
        hook_generators()

    def call(self, function, *arguments):
        global current_stream
        cdef PyObject *outer = current_stream
        current_stream = <PyObject *>self
        try:
            if self.wrapper is not None:
                return self.wrapper(function, *arguments)
            return function(*arguments)
        finally:
            current_stream = outer

    cpdef call_with(self, function, argument):
        """`call` with one argument, which is quicker. It is made twice on every step."""
        global current_stream
        if self.wrapper is not None:
            return self.call(function, argument)
        cdef PyObject *outer = current_stream
        current_stream = <PyObject *>self
        try:
            return function(argument)
        finally:
            current_stream = outer


cpdef hook_generators():
    """Does nothing if they are hooked already. A bit generator of the user's own is left alone."""
    if type(python_global) is PlainRandom or type(numpy_bit_generator()) is PlainMT19937:
        with hooking:
            if type(python_global) is PlainRandom:
                hook_python()
            if type(numpy_bit_generator()) is PlainMT19937:
                hook_numpy()


cdef object PlainRandom = random.Random, python_global = random._inst
cdef object next_float = _random.Random.random, next_bits = _random.Random.getrandbits


cdef object python_generator(own):
    """The generator that stands in for `own`, the global one, on this thread."""
    if current_stream == NULL:
        return own
    cdef Stream stream = <Stream>current_stream
    if stream.python is None:
        stream.python = PlainRandom(stream.seed)
        if stream.seed is None:
            _random.Random.setstate(stream.python, _random.Random.getstate(own))
    stream.used = True
    return stream.python


cdef object call_redirected(method, PyObject **arguments, size_t count, PyObject *keywords):
    generator = python_generator(python_global)
    if keywords != NULL:
        raise TypeError(f"{method.__name__}() takes no keyword arguments")
    if method is bound_float and not PyVectorcall_NARGS(count):
        return next_float(generator)
    given = [<object>arguments[place] for place in range(PyVectorcall_NARGS(count))]
    return (next_float if method is bound_float else next_bits)(generator, *given)


class _Delegating(_random.Random):
    """The methods through which all the others of `random.Random` reach its state."""

    __slots__ = ()

    def random(self):
        return next_float(python_generator(self))

    def getrandbits(self, count):
        return next_bits(python_generator(self), count)

    def seed(self, value=None):
        _random.Random.seed(python_generator(self), value)

    def getstate(self):
        return _random.Random.getstate(python_generator(self))

    def setstate(self, state):
        _random.Random.setstate(python_generator(self), state)


class Random(PlainRandom, _Delegating):
    """The class of `random`'s global generator."""

    @property
    def gauss_next(self):
        return vars(python_generator(self))["gauss_next"]

    @gauss_next.setter
    def gauss_next(self, value):
        vars(python_generator(self))["gauss_next"] = value

    def __reduce__(self):
        return PlainRandom, (), self.getstate()


cdef PyMethodDef float_method, bits_method
cdef object bound_float = random.random, bound_bits = random.getrandbits


cdef hook_python():
    python_global.__class__ = Random
    # These two were bound straight to C, so the new class does not reach them.
    redirect(bound_float, &float_method, <void *>call_redirected)
    redirect(bound_bits, &bits_method, <void *>call_redirected)


cdef class SwitchingLock:
    """NumPy takes a generator's lock for every draw. This one also loads the right state.

    The generator is not merely replaced, as NumPy keeps a spare normal deviate outside it.
    """

    cdef object lock, callers_state
    cdef Stream loaded  # None for the caller's own
    cdef readonly bint switching

    def __init__(self):
        self.lock = threading.RLock()

    def acquire(self, *arguments, **keywords):
        if not self.lock.acquire(*arguments, **keywords):
            return False
        cdef Stream wanted = None if current_stream == NULL else <Stream>current_stream
        if wanted is not None:
            wanted.used = True
        if wanted is not self.loaded and not self.switching:
            self.switching = True
            try:
                self.switch(wanted)
            finally:
                self.switching = False
        return True

    def release(self):
        self.lock.release()

    def __enter__(self):
        return self.acquire()

    def __exit__(self, kind, error, trace):
        self.lock.release()

    cdef switch(self, Stream wanted):
        generator = np.random.mtrand._rand
        if self.loaded is None:
            self.callers_state = generator.get_state(legacy=False)
        else:
            self.loaded.numpy = generator.get_state(legacy=False)
        if wanted is not None and wanted.numpy is not None:
            generator.set_state(wanted.numpy)
        elif wanted is None or wanted.seed is None:
            generator.set_state(self.callers_state)
        else:
            generator.seed(numpy_seed(wanted.seed))
        self.loaded = wanted


def numpy_seed(seed):
    """NumPy's global generator takes 32 bits, or a list of such."""
    return seed if 0 <= seed < 2**32 else divmod(seed % 2**64, 2**32)


cdef char *memory_of(generator) except NULL:
    return <char *>(<bitgen_t *>PyCapsule_GetPointer(generator.capsule, "BitGenerator")).state


cdef object PlainMT19937 = np.random.MT19937, numpy_bit_generator = np.random.get_bit_generator
cdef object plain_state = PlainMT19937.state


class MT19937(PlainMT19937):
    """The bit generator of NumPy's global generator. A state must carry this class's name."""

    def __new__(cls, seed=None, *, hooked=False):
        """NumPy and others make more generators from an instance's class. Those are plain ones."""
        return PlainMT19937.__new__(cls) if hooked else PlainMT19937(seed)

    def __init__(self, *, hooked):
        self._lock = SwitchingLock()
        super().__init__(0)

    @property
    def lock(self):
        return self._lock

    @property
    def state(self):
        with self._lock:
            if self._lock.switching:  # as bytes, which is many times faster
                return {"bit_generator": "MT19937", "state": memory_of(self)[:MT19937_BYTES]}
            return plain_state.__get__(self)

    @state.setter
    def state(self, value):
        with self._lock:
            if self._lock.switching:
                memcpy(memory_of(self), <char *>value["state"], MT19937_BYTES)
            else:
                plain_state.__set__(self, value)

    def _legacy_seeding(self, seed):
        with self._lock:
            super()._legacy_seeding(seed)

    def __reduce__(self):
        plain = PlainMT19937(0)
        plain.state = self.state
        return plain.__reduce__()


cdef object plain_set_state = np.random.set_state


def set_state(state):
    """Before 2.4, NumPy sets the spare normal deviate without the lock, so in the wrong stream."""
    with numpy_bit_generator().lock:
        plain_set_state(state)


cdef hook_numpy():
    global current_stream
    cdef PyObject *outer = current_stream
    current_stream = NULL  # it is the caller's own state that is carried over
    try:
        generator = MT19937(hooked=True)
        state = np.random.get_state(legacy=False)
        np.random.set_bit_generator(generator)
        np.random.set_state(state)
        np.random.set_state = set_state
    finally:
        current_stream = outer
