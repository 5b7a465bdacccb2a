"""An env and models for runs at scale. Episodes differ by seed, and fail where they are told to."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from faults import HANG_IN_C, misbehave
from gymnasium import spaces

import rlmesh


class Walk(gym.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, goal=0.0, pause=0.0):
        self.goal, self.pause = goal, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.left = seed, int(self.np_random.integers(3, 9))
        self.place = self.np_random.normal(size=2).astype("f4")
        return self.place.copy(), {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.left -= 1
        if self.left == 1:
            fail_if_told(self.seed)
        self.place[0] += action[0]
        threads = os.environ.get("OPENBLAS_NUM_THREADS")
        info = {"is_success": self.place[0] > self.goal, "pid": os.getpid(), "threads": threads}
        return self.place.copy(), float(self.place[0]), not self.left, False, info

    def close(self):
        if folder := os.environ.get("FAULTS"):
            with Path(folder, "closed").open("a") as log:
                log.write(f"{os.getpid()}\n")


def fail_if_told(seed):
    """By a file named for the seed, which holds a line for each time that it is to fail."""
    order = Path(os.environ.get("FAULTS", "/nowhere"), str(seed))
    if order.exists() and (lines := order.read_text().split()):
        order.write_text(" ".join(lines[1:]))
        if lines[0] == "raise":
            raise KeyError("the gripper is missing")
        if lines[0] == "hang":
            misbehave(HANG_IN_C)
        os.kill(os.getpid(), getattr(signal, lines[0]))
        time.sleep(0.5)


class Walks(rlmesh.EnvFactory):
    @classmethod
    def enumerate_variants(cls):
        return [rlmesh.Variant(name, {"goal": goal}) for name, goal in [("near", -1), ("far", 1)]]

    def make(self, goal=0.0, pause=0.0):
        return Walk(goal, pause)


class Stepper(rlmesh.Model):
    def load(self, gain=0.1):
        self.gain, self.batches = gain, []

    def predict_batch(self, observations):
        self.batches.append(len(observations))
        return self.gain * np.abs(observations[:, 1:])


class Seen(rlmesh.RunHooks):
    def __init__(self):
        self.started, self.ended, self.pids, self.threads = [], [], set(), set()

    def on_episode_start(self, *, episode, seed):
        self.started.append(episode)

    def on_step(self, event):
        self.pids.add(event.info["pid"])
        self.threads.add(event.info["threads"])

    def on_episode_end(self, result):
        self.ended.append(result.index)


class StopAfter(rlmesh.RunHooks):
    def __init__(self, episodes):
        self.left = episodes

    def on_episode_end(self, result):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def facts(result):
    """All of each episode that must not depend on how it was run."""
    return [
        (e.index, e.seed, e.trial, e.steps, e.reward, e.success, e.start_digest, e.error)
        for e in result.episodes
    ]


def alone(seeds, **keywords):
    return facts(rlmesh.run(Stepper(), Walk(), seeds=seeds, **keywords))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
