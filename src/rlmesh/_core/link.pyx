# cython: boundscheck=False, wraparound=False
"""Messages between two processes on one host: small ones in packets, large ones in shared memory.

A packet is a zero byte and a message, or a `Notice` that a message lies in one of the sender's
slots. A slot is a sealed anonymous file, whose descriptor goes with its first notice. It begins
with a flag that the sender sets and the receiver clears, once nothing refers to the message.

The peer is not trusted. A slot is mapped only if it can never shrink, every size is checked
against the mapping, and the flag decides nothing but which slot the peer's next message is in.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, getpid

from rlmesh._core.wire cimport Writer

import os
import threading

cdef extern from "link.h" nogil:
    Py_ssize_t send_packet(int fd, void *data, size_t size, int passed, bint wait)
    Py_ssize_t receive_packet(int fd, void *data, size_t room, int *passed)
    int new_sealed_memory(Py_ssize_t size)
    bint cannot_shrink(int fd)
    bint flag_is_set(void *flag)
    void set_flag(void *flag, int value)

cdef extern from "<poll.h>" nogil:
    cdef struct pollfd:
        int fd
        short events, revents
    enum:
        POLLIN
    int poll(pollfd *fds, int count, int milliseconds)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    MOST_INLINE = 16384
    MOST_SLOTS = 256
    HEADER = 64
    SPIN_NS = 300000
    MOST_REST = 256

cdef struct Notice:
    uint32_t kind  # 1, so that the first byte is not zero
    uint32_t slot
    uint64_t size

cdef struct Packet:
    void *data
    size_t room
    Py_ssize_t size  # below zero until one has come, or the link has ended
    int passed


cdef inline bint look(int fd, Packet *packet) noexcept nogil:
    """Whether there is something to read. Given a packet, it is read by the same system call."""
    cdef pollfd watched = pollfd(fd, POLLIN, 0)
    if packet == NULL:
        return poll(&watched, 1, 0) > 0
    packet.size = receive_packet(fd, packet.data, packet.room, &packet.passed)
    if packet.size < 0 and errno != EAGAIN and errno != EINTR:
        packet.size = 0
    return packet.size >= 0


cdef inline int64_t now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


@cython.final
cdef class Waiter:
    """Blocks until a descriptor can be read.

    Waking a sleeping core takes longer than a whole fast step, so it first polls for a moment,
    giving way to any other thread that wants the core. Each time that is in vain it goes without
    for twice as many waits, so a slow or idle peer costs no CPU to speak of. The moment outlasts
    a sleeping peer's waking, or two ends that had once slept would never get back to polling.
    """

    cdef int rest, next_rest
    cdef bint spins

    def __init__(self, bint spins):
        self.spins, self.next_rest = spins, 1

    cpdef bint rests(self) noexcept:
        """Whether this wait is one that goes without polling."""
        if self.rest:
            self.rest -= 1
            return True
        return not self.spins

    cpdef bint spin(self, int fd) noexcept:
        return self.spin_for(fd, NULL)

    cdef bint spin_for(self, int fd, Packet *packet) noexcept:
        cdef int64_t until = now() + SPIN_NS
        cdef int polls = 0
        cdef bint ready
        with nogil:
            ready = look(fd, packet)
            while not ready and now() < until:
                polls += 1
                if polls % 8 == 0:
                    sched_yield()
                ready = look(fd, packet)
        # Giving way to a busy thread can cost a whole time slice, which is no success either.
        cdef bint paid = ready and now() < until
        self.rest = 0 if paid else self.next_rest
        self.next_rest = 1 if paid else min(2 * self.next_rest, <int>MOST_REST)
        return ready

    cpdef int wait(self, int fd) except -1:
        if self.rests() or not self.spin(fd):
            sleep_on(fd)


cdef int sleep_on(int fd) except -1:
    cdef pollfd watched = pollfd(fd, POLLIN, 0)
    cdef int ready
    with nogil:
        ready = poll(&watched, 1, 200)  # not for ever: a signal may go to another thread
    if ready <= 0:
        PyErr_CheckSignals()


@cython.final
cdef class Slot:
    cdef char *memory
    cdef Py_ssize_t size
    cdef int unsent_fd

    def __cinit__(self, int fd, Py_ssize_t size):
        self.unsent_fd = -1
        cdef void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
        if memory == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.memory, self.size = <char *>memory, size

    def __dealloc__(self):
        if self.memory != NULL:
            munmap(self.memory, self.size)
        if self.unsent_fd >= 0:
            close(self.unsent_fd)


cdef int new_memory(Py_ssize_t size) except -1:
    cdef int fd = new_sealed_memory(size), cause = errno
    if fd < 0:
        raise OSError(cause, os.strerror(cause))
    return fd


def has_shared_memory():
    """Whether this system can make slots. Only Linux can, and a sandbox may forbid it."""
    cdef int fd = new_sealed_memory(0)
    return fd >= 0 and close(fd) == 0


cdef Slot new_slot(Py_ssize_t size):
    cdef int fd = new_memory(size)
    try:
        slot = Slot(fd, size)
    except BaseException:
        close(fd)
        raise
    slot.unsent_fd = fd
    return slot


cdef Slot peers_slot(int fd, uint64_t limit):
    # Reading past the end of a file that has shrunk, or a huge page that cannot be had, is SIGBUS.
    status = os.fstat(fd)
    if not cannot_shrink(fd) or status.st_blksize != ordinary_block_size():
        raise ValueError("its shared memory is not sealed against shrinking, or not ordinary memory")
    if not HEADER < status.st_size:
        raise ValueError("its shared memory is too small to hold a message")
    return Slot(fd, min(status.st_size, HEADER + limit))


cdef object ordinary_block_size():
    fd = new_memory(0)
    try:
        return os.fstat(fd).st_blksize
    finally:
        os.close(fd)


@cython.final
@cython.no_gc
cdef class Lease:
    """A message in the peer's slot, which is the peer's again once this is freed."""

    cdef Slot slot
    cdef Py_ssize_t size
    cdef int pid

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.slot.memory + HEADER, self.size, True, flags)

    def __len__(self):
        return self.size

    def __dealloc__(self):
        if self.slot is not None and self.pid == getpid():
            set_flag(self.slot.memory, 0)


@cython.final
@cython.no_gc
cdef class Link:
    """One end of a connected SOCK_SEQPACKET socket. Any thread may send; one at a time receives."""

    cdef object socket, sending
    cdef int fd
    cdef uint64_t limit
    cdef list ours
    cdef dict theirs
    cdef Waiter waiter
    cdef unsigned int evictions
    cdef readonly object fault  # what the peer did wrong, if that is why the link has ended
    cdef char inbox[MOST_INLINE + 2]

    def __init__(self, socket, uint64_t limit, Waiter waiter not None):
        self.socket, self.fd, self.limit, self.waiter = socket, socket.fileno(), limit, waiter
        self.ours, self.theirs, self.sending = [], {}, threading.Lock()

    cdef bint put(self, void *data, size_t size, int passed, bint wait) except -1:
        cdef Py_ssize_t sent = send_packet(self.fd, data, size, passed, False)
        while sent < 0 and errno in (EAGAIN, EINTR):
            if not wait:
                return False
            with nogil:
                sent = send_packet(self.fd, data, size, passed, True)
        return True  # after any other error the peer is gone, which `receive` will say

    def send(self, Writer message not None, bint wait):
        """Returns False, having sent nothing, if the socket is full and it may not wait."""
        cdef char packet[MOST_INLINE + 1]
        cdef Py_ssize_t size = message.used + message.borrowed_size
        if size <= MOST_INLINE:
            packet[0] = 0
            message.copy_to(packet + 1)
            return self.put(packet, size + 1, -1, wait)
        cdef Notice notice
        cdef Slot slot
        with self.sending:
            notice = Notice(1, self.free_slot(HEADER + size), size)
            slot = <Slot>self.ours[notice.slot]
            message.copy_to(slot.memory + HEADER)
            set_flag(slot.memory, 1)
            if not self.put(&notice, sizeof(Notice), slot.unsent_fd, wait):
                set_flag(slot.memory, 0)
                return False
            if slot.unsent_fd >= 0:
                close(slot.unsent_fd)
                slot.unsent_fd = -1
        return True

    cdef int free_slot(self, Py_ssize_t size) except -1:
        cdef int number, spare = len(self.ours)
        cdef Slot slot
        for number in range(len(self.ours)):
            slot = <Slot>self.ours[number]
            if not flag_is_set(slot.memory):
                if slot.size >= size:
                    return number
                spare = number
        if spare == MOST_SLOTS:  # the peer's own mapping keeps the message that was there
            spare, self.evictions = self.evictions % MOST_SLOTS, self.evictions + 1
        self.ours[spare : spare + 1] = [new_slot(size + size // 8)]
        return spare

    def receive(self, bint wait=True):
        """The next message; None once the link has ended; False if there is none yet."""
        cdef Packet packet = Packet(<void *>self.inbox, sizeof(self.inbox), -1, -1)
        if self.fault is not None:
            return None
        if not wait and not look(self.fd, &packet):
            return False
        while packet.size < 0:
            if self.waiter.rests() or not self.waiter.spin_for(self.fd, &packet):
                sleep_on(self.fd)
                look(self.fd, &packet)
        try:
            return self.message_in(packet.size, packet.passed) if packet.size else None
        except (ValueError, OSError) as error:
            self.fault = str(error)
        finally:
            if packet.passed >= 0:
                close(packet.passed)
        return None

    cdef object message_in(self, Py_ssize_t received, int passed):
        cdef Notice notice = Notice(0, 0, received - 1)
        if self.inbox[0]:
            memcpy(&notice, self.inbox, sizeof(Notice))
            if received != sizeof(Notice) or notice.kind != 1 or notice.slot >= MOST_SLOTS:
                raise ValueError("a packet is malformed")
        elif notice.size > MOST_INLINE:
            raise ValueError("a packet is too long")
        if notice.size > self.limit:
            raise ValueError(f"Received message larger than max ({notice.size} vs. {self.limit})")
        if not notice.kind:
            return PyBytes_FromStringAndSize(self.inbox + 1, notice.size)
        if passed >= 0:
            self.theirs[notice.slot] = peers_slot(passed, self.limit)
        cdef Slot slot = self.theirs.get(notice.slot)
        if slot is None or notice.size > <uint64_t>(slot.size - HEADER):
            raise ValueError(f"a message of {notice.size} bytes is not within slot {notice.slot}")
        cdef Lease lease = Lease.__new__(Lease)
        lease.slot, lease.size, lease.pid = slot, notice.size, getpid()
        return lease
