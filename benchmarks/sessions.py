"""One model server under 256 async sessions at once: throughput, latency and memory. Linux only.

    python benchmarks/sessions.py

The model takes 10 ms for a batch of any size, as an accelerator would.
"""

import asyncio
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import rigs

import rlmesh

SESSIONS, ROUNDS, STEPS = 256, 5, 48


class Policy(rlmesh.Model):
    spec = rigs.arm_spec("state")

    def predict_batch(self, observation):
        time.sleep(0.010)
        return np.tile(rigs.ACTION, (len(observation["state"]), 1))


def resident_megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


async def play(session, latencies):
    observation, _ = await session.reset_async()
    for _ in range(STEPS):
        began = time.perf_counter()
        action = await session.predict_async(observation)
        latencies.append(time.perf_counter() - began)
        observation = (await session.step_async(action))[0]


async def measure(address, pid):
    sessions = [rlmesh.RemoteModel(address).session(rigs.Arm("state")) for _ in range(SESSIONS)]
    await asyncio.gather(*(play(session, []) for session in sessions))
    memory, latencies, began = [resident_megabytes(pid)], [], time.perf_counter()
    for _ in range(ROUNDS):
        await asyncio.gather(*(play(session, latencies) for session in sessions))
        memory.append(resident_megabytes(pid))
    rate = len(latencies) / (time.perf_counter() - began)
    await asyncio.gather(*(session.close_async() for session in sessions))
    p50, p99 = np.percentile(latencies, [50, 99]) * 1e3
    return f"{rate:,.0f} | {p50:.0f} | {p99:.0f} | {', '.join(f'{size:.0f}' for size in memory)}"


def main():
    print("| link | predictions/s | p50 ms | p99 ms | server MB after each round |")
    print("|---|--:|--:|--:|---|")
    for name, os.environ["RLMESH_SAME_HOST"] in (("same host", "on"), ("gRPC", "off")):
        with rigs.server() as address:
            pid = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()[0]
            print(f"| {name} | {asyncio.run(measure(address, pid))} |", flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    match sys.argv[1:]:
        case ["--serve", address]:
            Policy().serve(address)
        case _:
            main()
