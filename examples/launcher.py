"""A launcher of your own. It starts each worker with multiprocessing, pinned to one core.

Run it with `python examples/launcher.py`. Pinning needs Linux.
"""

import contextlib
import multiprocessing
import os
import threading
from multiprocessing.connection import Connection

import rlmesh
from rlmesh import launchers


def worker_main(parent: Connection, core: int) -> None:
    """The worker's program: serve each request, until the run stops it or is gone."""
    os.setsid()  # Ctrl-C is for the run, which then stops its workers
    os.sched_setaffinity(0, {core})
    server = launchers.WorkerServer()
    with contextlib.suppress(EOFError), contextlib.closing(server):
        while (request := parent.recv()) is not None:
            parent.send(server.serve(request))


class PinnedWorker(launchers.WorkerHandle):
    def __init__(self, core: int) -> None:
        context = multiprocessing.get_context("spawn")  # a fork of a process with gRPC may crash
        self.pipe, self.child_end = context.Pipe()
        self.process = context.Process(target=worker_main, args=(self.child_end, core))
        self.lock, self.killed = threading.Lock(), False  # `kill` may come while `serve` starts it

    def serve(
        self, request: launchers.LaunchRequest, timeout: float | None
    ) -> launchers.LaunchResult:
        with self.lock:
            if self.process.pid is None and not self.killed:
                self.process.start()
            self.child_end.close()  # so that the pipe breaks if the worker dies
        try:
            self.pipe.send(request)
            if not self.pipe.poll(timeout):
                raise launchers.RequestTimeoutError(f"a worker did not start in {timeout} s")
            result: launchers.LaunchResult = self.pipe.recv()
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise launchers.LostConnectionError("a worker died as it started") from None
        return result

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(None)

    def wait(self, seconds: float) -> None:
        if self.process.pid is not None:
            self.process.join(seconds)

    def kill(self) -> None:
        with self.lock:
            self.killed = True
            if self.process.pid is not None:
                self.process.kill()


class Pinned(launchers.Launcher):
    shares_files = True

    def create_worker(self, info: launchers.WorkerInfo) -> PinnedWorker:
        cores = sorted(os.sched_getaffinity(0))
        return PinnedWorker(cores[info.index % len(cores)])


if __name__ == "__main__":
    model = rlmesh.Model(lambda observation: int(observation[2] + observation[3] > 0))
    print(rlmesh.run(model, "CartPole-v1", episodes=20, workers=2, launcher=Pinned()))
