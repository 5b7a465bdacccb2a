"""Long use leaves memory, threads and descriptors flat. Linux only."""

import asyncio
import collections
import gc
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from rigs import Camera, remembering

import rlmesh

pytestmark = pytest.mark.timeout(900)
MB = 1 << 20


def figure(pid, name):
    line = next(
        x for x in Path(f"/proc/{pid}/status").read_text().splitlines() if x.startswith(name)
    )
    return int(line.split()[1])


def holdings(*pids):
    """For each process: kilobytes resident, threads, and descriptors."""
    time.sleep(0.5)  # threads that were told to stop may not have yet
    gc.collect()
    return np.array(
        [
            (figure(pid, "VmRSS"), figure(pid, "Threads"), len(os.listdir(f"/proc/{pid}/fd")))
            for pid in pids
        ]
    )


def assert_flat(before, after):
    # gRPC's own pool of threads comes and goes by a few.
    assert (after - before <= (6000, 4, 4)).all(), (before, after)


class Forgetful(Camera):
    def __init__(self):
        super().__init__(50)
        self.resets = self.actions = collections.deque(maxlen=1)


@pytest.fixture
def servers(spawn):
    return spawn("soak.test_soak:Forgetful"), spawn("runner.test_chaos:model")


def test_two_hundred_thousand_steps(servers):
    env, model = servers
    pids = os.getpid(), env.pid, model.pid
    with rlmesh.RemoteModel(model.address).session(env.address) as session:
        session.run(seeds=range(200))
        before = holdings(*pids)
        for _ in range(10):
            session.run(seeds=range(200))
            asyncio.run(session.run_async(seeds=range(200)))
        assert_flat(before, holdings(*pids))


def test_five_hundred_connections(servers):
    env, model = servers
    pids, remote = (os.getpid(), env.pid, model.pid), rlmesh.RemoteModel(model.address)

    def cycle(count):
        for _ in range(count):
            remote.run(env.address, seeds=[0], max_episode_steps=2)
            asyncio.run(remote.run_async(env.address, seeds=[0], max_episode_steps=2))
            rlmesh.RemoteEnv(env.address).reset()  # and dropped without a close
            asyncio.run(remembering(batched=True).run_async(Camera(1), seeds=[0]))

    cycle(50)
    before = holdings(*pids)
    cycle(500)
    assert_flat(before, holdings(*pids))


class Huge(Camera):
    metadata = property(lambda self: {}, lambda self, value: None)

    def __init__(self, size=64 * MB):
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 255, (size,), np.uint8)
        self.frame = np.ones(size, np.uint8)

    def observe(self):
        return self.frame


def test_a_64_mb_observation_takes_under_six_times_its_size(spawn, python):
    def peaks(size):
        server = spawn("soak.test_soak:Huge", "--kwargs-json", f'{{"size": {size}}}')
        own = figure(server.pid, "VmHWM")  # with the env itself, whose Box alone is four times that
        done = python(f"""
            import os, rigs, soak.test_soak
            rigs.idle().run("{server.address}", episodes=2)
            print(soak.test_soak.figure(os.getpid(), "VmHWM"))
        """)
        return np.array([int(done.stdout), figure(server.pid, "VmHWM") - own]) * 1024

    assert (peaks(64 * MB) - peaks(64) < 6 * 64 * MB).all()
