"""Things that go wrong on purpose: a proxy that breaks connections, and an env and a model that
hang, stall or die when a seed says so."""

import contextlib
import ctypes
import os
import signal
import socket
import threading
import time

import numpy as np
from rigs import Clock

import rlmesh

KILL, FREEZE, HANG, HANG_IN_C, HOG_GIL = range(1001, 1006)
HOG_SECONDS = int(os.environ.get("HOG_SECONDS", 16))  # longer than it takes to give up on pings


def misbehave(seed):
    if seed in (KILL, FREEZE):
        os.kill(os.getpid(), signal.SIGKILL if seed == KILL else signal.SIGSTOP)
        time.sleep(1)  # the signal may take effect on another thread first
    elif seed == HANG:
        print("hanging", flush=True)
        time.sleep(1000)
    elif seed == HANG_IN_C:
        print("hanging", flush=True)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
    elif seed == HOG_GIL:
        ctypes.PyDLL(None).sleep(HOG_SECONDS)


class Treacherous(Clock):
    def step(self, action):
        if self.t == 1:
            misbehave(self.seed)
        return super().step(action)

    def close(self):
        print("closed", flush=True)


class Unreliable(rlmesh.Model):
    def predict(self, observation, context):
        if observation[0] == 1:
            misbehave(context["episode_seed"])
        return np.zeros(1, np.float32)

    def on_episode_end(self):
        print("ended", flush=True)


env = Treacherous()


class Proxy:
    """Forwards loopback connections. `fault(sent)` is asked before each piece, and may answer
    "cut", "drop" (from then on, silently), or a number of seconds to wait."""

    def __init__(self, address, fault=lambda sent: None):
        self.fault, self.sent = fault, 0
        self._upstream = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._door = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._door]
        self.address = f"tcp://127.0.0.1:{self._door.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._door.accept()[0])
                self._sockets.append(far := socket.create_connection(self._upstream))
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()
        self.close()

    def _carry(self, source, sink):
        dropping = False
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.sent += 1
                fault = self.fault(self.sent)
                if fault == "cut":
                    sink.sendall(data[: len(data) // 2])
                    break
                if not (dropping := dropping or fault == "drop"):
                    time.sleep(fault or 0)
                    sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
