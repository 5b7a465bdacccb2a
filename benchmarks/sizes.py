"""The cost of a served step against the size of its observation, beside AsyncVectorEnv.

    python benchmarks/sizes.py

The last row is a real env, and needs ale-py.
"""

import contextlib
import os
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import rigs

import rlmesh

SIZES = {"64 B": 1 << 6, "4 KB": 1 << 12, "256 KB": 1 << 18, "4 MB": 1 << 22, "64 MB": 1 << 26}


class Blob(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gym.spaces.Box(0, 255, (size,), np.uint8)
        self.blob = np.ones(size, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.blob, {}

    def step(self, action):
        return self.blob, 0.0, False, False, {}


def make_env(name):
    return (
        gym.wrappers.Autoreset(gym.make("ale_py:ALE/Pong-v5"))
        if name == "Pong"
        else Blob(SIZES[name])
    )


def microseconds(env, action):
    def play(steps):
        for _ in range(steps):
            env.step(action)
        return steps

    with contextlib.closing(env):
        env.reset(seed=0)
        return rigs.microseconds_per_step(play)


def main():
    print("| observation | in process | same host | gRPC | AsyncVectorEnv |\n|---|--:|--:|--:|--:|")
    for name in (*SIZES, "Pong"):
        cells = [microseconds(make_env(name), 0)]
        with rigs.server(name) as address:
            for os.environ["RLMESH_SAME_HOST"] in ("off", "on"):
                cells.insert(1, microseconds(rlmesh.RemoteEnv(address), 0))
        vector = gym.vector.AsyncVectorEnv([partial(make_env, name)], context="spawn")
        cells.append(microseconds(vector, [0]))
        print(f"| {name} | " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |", flush=True)

    with rlmesh.EnvServer(Blob(64)) as server:
        server.start()
        with rlmesh.RemoteEnv(server.address) as env:
            env.reset()
            began = time.process_time()
            time.sleep(3)
            share = (time.process_time() - began) / 3
            print(f"\nIdle, a server and its client use {share:.2%} of a core.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", name, address]:
            rlmesh.EnvServer(make_env(name), address).serve()
        case _:
            main()
