# cython: boundscheck=False, wraparound=False, cdivision=True
"""The bookkeeping of every step: clocks, reward, success flags and latency histograms."""

from libc.math cimport INFINITY, ceil, frexp, ldexp
from libc.stdint cimport int64_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

import numpy as np

cdef enum:
    STEPS_PER_OCTAVE = 32  # so a bucket's middle is within 1.6% of any value in it
    OCTAVES = 48

cdef tuple SUCCESS_KEYS = ("is_success", "success", "task_success")
cdef tuple NUMBERS = (int, float, np.bool_, np.integer, np.floating)
cdef type BOOL = np.bool_


cdef inline int64_t now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef class Series:
    """The count, mean and quantiles of non-negative samples, in constant memory."""

    cdef readonly uint64_t count
    cdef readonly double total
    cdef double least, most
    cdef uint64_t buckets[OCTAVES * STEPS_PER_OCTAVE]

    def __cinit__(self):
        self.least, self.most = INFINITY, 0

    cpdef void add(self, double value) noexcept:
        cdef int octave
        cdef double fraction = frexp(value if value > 1 else 1, &octave)
        cdef int bucket = (octave - 1) * STEPS_PER_OCTAVE + <int>((2 * fraction - 1) * STEPS_PER_OCTAVE)
        self.buckets[min(bucket, OCTAVES * STEPS_PER_OCTAVE - 1)] += 1
        self.count += 1
        self.total += value
        self.least, self.most = min(self.least, value), max(self.most, value)

    def quantile(self, double q):
        cdef uint64_t rank = <uint64_t>max(ceil(q * self.count), 1.0), seen = 0
        cdef int bucket
        for bucket in range(OCTAVES * STEPS_PER_OCTAVE):
            seen += self.buckets[bucket]
            if seen >= rank:
                middle = ldexp(
                    1 + (bucket % STEPS_PER_OCTAVE + 0.5) / STEPS_PER_OCTAVE,
                    bucket // STEPS_PER_OCTAVE,
                )
                return min(max(middle, self.least), self.most)
        return 0.0


cpdef double as_reward(value) except? -1:
    """A reward as a float. Envs also return arrays and tensors of one element."""
    if isinstance(value, float) or isinstance(value, NUMBERS):
        return value
    try:
        return value.item() if hasattr(value, "item") else value
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the env's reward must be one number, got {value!r}") from None


cpdef int truth(value) except -2:
    """1 or 0 for true, false, 1 or 0, alone or as the one element of an array. Else -1."""
    if value is True or value is False:
        return value is True
    if type(value) is list and len(value) == 1:  # an array, as other servers send it
        value = value[0]
    if not isinstance(value, NUMBERS):
        if not (hasattr(value, "shape") and hasattr(value, "item") and np.prod(value.shape) == 1):
            return -1
        value = value.item()
        if not isinstance(value, NUMBERS):
            return -1
    if not value:
        return 0
    return 1 if isinstance(value, BOOL) or value == 1 else -1


cdef object success_key(info):
    """The first success key that has a value, or None."""
    if info:
        for key in SUCCESS_KEYS:
            if info.get(key) is not None:
                return key
    return None


def succeeded(info):
    """Whether the info holds a success flag that is true."""
    key = success_key(info)
    return key is not None and truth(info[key]) == 1


cdef class Meter:
    """The sizes of one kind of request and of its reply, and the server's account of its time."""

    cdef Series sent, received, total, decode, user, encode

    def __init__(self, series):
        """`series(metric)` gives the Series to add to."""
        self.sent, self.received = series("request.bytes"), series("response.bytes")
        self.total, self.decode = series("endpoint.total"), series("endpoint.decode")
        self.user, self.encode = series("endpoint.user"), series("endpoint.encode")

    def record(self, double sent, double received, response):
        self.sent.add(sent)
        self.received.add(received)
        add_if_given(self.total, response.endpoint_total_ns)
        add_if_given(self.decode, response.decode_ns)
        add_if_given(self.user, response.user_ns)
        add_if_given(self.encode, response.encode_ns)


cdef inline int add_if_given(Series series, value) except -1:
    if value is not None:
        series.add(value)


cdef class Tally:
    """The running totals of one episode.

    Call `start`, then `predicted` or `stepped`, around each piece of work. Durations also go,
    in nanoseconds, into the three series, which outlive the episode.
    """

    cdef readonly int64_t steps
    cdef readonly double reward, last_reward
    cdef readonly object success_final, success_any, first_success_step
    cdef readonly tuple bad_flag  # the first success key whose value was no flag, and that value
    cdef int64_t began, mark, round_began, predict_ns, step_ns, last_predict_ns, last_step_ns
    cdef readonly int64_t max_steps
    cdef double max_ns
    cdef bint stop_on_success
    cdef Series predict_series, step_series, round_series

    def __init__(
        self,
        Series predict_series not None,
        Series step_series not None,
        Series round_series not None,
        int64_t max_steps,
        double max_seconds,
        bint stop_on_success,
    ):
        self.predict_series, self.step_series = predict_series, step_series
        self.round_series = round_series
        self.max_steps, self.max_ns = max_steps, max_seconds * 1e9
        self.stop_on_success = stop_on_success
        self.began = self.round_began = now()

    def start(self):
        self.mark = now()

    def excuse(self):
        """The time since `start` was spent watching, so does not count towards the cap."""
        self.max_ns += now() - self.mark

    def predicted(self, bint replayed):
        self.last_predict_ns = now() - self.mark
        self.predict_ns += self.last_predict_ns
        if not replayed:
            self.predict_series.add(self.last_predict_ns)

    def stepped(self, reward, info):
        """Record a step. Returns whether the episode has reached a limit and must end."""
        cdef int64_t time = now()
        self.last_reward = as_reward(reward)
        key = success_key(info)
        cdef int flag = -1 if key is None else truth(info[key])
        if flag < 0 and key is not None and self.bad_flag is None:
            self.bad_flag = key, info[key]
        if flag >= 0:
            self.success_final = flag == 1
            if not self.success_any:
                self.success_any = flag == 1
                if flag:
                    self.first_success_step = self.steps
        self.steps += 1
        self.reward += self.last_reward
        self.last_step_ns = time - self.mark
        self.step_ns += self.last_step_ns
        self.step_series.add(self.last_step_ns)
        self.round_series.add(time - self.round_began)
        self.round_began = time
        return (
            self.steps >= self.max_steps
            or time - self.began >= self.max_ns
            or (self.stop_on_success and flag == 1)
        )

    @property
    def seconds(self):
        """From the end of the reset to the end of the latest step."""
        return (self.round_began - self.began) / 1e9

    @property
    def last_ms(self):
        """How long the latest prediction and the latest step took."""
        return self.last_predict_ns / 1e6, self.last_step_ns / 1e6

    @property
    def mean_ms(self):
        """The time spent predicting and stepping, per step."""
        if not self.steps:
            return None, None
        return self.predict_ns / 1e6 / self.steps, self.step_ns / 1e6 / self.steps
