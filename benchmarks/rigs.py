"""The envs and models that are timed. They cost next to nothing, so only the framework shows.

This file runs on this package and on rlmesh 0.1.0, so it keeps to what both have.
"""

import contextlib
import socket
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlmesh.adapters as adapt
import rlmesh.numpy as rnp

# cameras, height, width
CAMERAS = {"state": (0, 0, 0), "2x256": (2, 256, 256), "3xVGA": (3, 480, 640)}
ROLES = (adapt.IMAGE_PRIMARY, adapt.IMAGE_WRIST, adapt.IMAGE_SECONDARY)
ACTION = np.array([0.1, 0, 0, 1, 0, 0, 0, 1, 0, 1], np.float32)


def arm_action(dim, encoding):
    return adapt.Action(
        adapt.Actuator(adapt.ACTION_DELTA_POS, dim=3),
        adapt.Actuator(adapt.ACTION_DELTA_ROT, dim=dim, encoding=encoding),
        adapt.Actuator(adapt.ACTION_GRIPPER, dim=1),
    )


class Arm(gym.Env):
    """Episodes of 96 steps, with joints and some cameras full of noise."""

    action_space = spaces.Box(-1, 1, (7,))

    def __init__(self, rig, step_seconds=0.0):
        count, height, width = CAMERAS[rig]
        self.step_seconds = step_seconds
        self.frames = np.random.default_rng(0).integers(0, 256, (5, height, width, 3), np.uint8)
        self.cameras = [f"camera{i}" for i in range(count)]
        self.joints = {"pos": np.zeros(3, "f4"), "quat": np.array([0.5, 0.5, 0.5, 0.5], "f4")}
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, 255, (height, width, 3), np.uint8) for name in self.cameras}
            | {name: spaces.Box(-1, 1, value.shape) for name, value in self.joints.items()}
        )
        tags = {name: adapt.ImageTag(ROLES[i]) for i, name in enumerate(self.cameras)}
        tags["pos"] = adapt.StateTag(adapt.EEF_POS)
        tags["quat"] = adapt.StateTag(adapt.EEF_ROT, encoding="quat_xyzw")
        adapt.tag(self, adapt.EnvTags(tags, arm_action(3, "axis_angle")))

    def observe(self):
        views = {name: self.frames[(self.t + i) % 5] for i, name in enumerate(self.cameras)}
        return views | self.joints

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        self.t += 1
        return self.observe(), 1.0, False, self.t >= 96, {"is_success": False}


def balance(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def make_env(rig):
    return gym.make("CartPole-v1") if rig == "cartpole" else Arm(rig)


def arm_spec(rig):
    inputs = {
        role: adapt.Image(role, size=224, resample="bilinear_aa", fit="pad")
        for role in ROLES[: CAMERAS[rig][0]]
    }
    inputs["state"] = adapt.Concat(adapt.EEF_POS, adapt.State(adapt.EEF_ROT, encoding="rot6d"))
    return adapt.ModelSpec(inputs, arm_action(6, "rot6d"))


def make_model(rig):
    if rig == "cartpole":
        return rnp.Model(balance)

    class Policy(rnp.Model):
        spec = arm_spec(rig)

        def predict(self, observation):
            return ACTION

        def predict_chunk(self, observation):
            return np.tile(ACTION, (8, 1))

    return Policy()


@contextlib.contextmanager
def server(*arguments):
    """Runs this program again as `--serve ARGUMENTS ADDRESS`, and gives the address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, sys.argv[0], "--serve", *arguments, f"127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        try:
            while child.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.02)
            yield f"tcp://127.0.0.1:{port}"
        finally:
            child.kill()


def microseconds_per_step(play, episodes=1):
    """`play(episodes)` returns its steps. Runs are made long enough to hide their set-up."""
    began, steps, samples = time.perf_counter(), play(episodes), []
    if (seconds := time.perf_counter() - began) > 3:  # too slow to need warming up, or repeating
        return seconds / steps * 1e6
    while len(samples) < 3:
        began = time.perf_counter()
        steps = play(episodes)
        if (seconds := time.perf_counter() - began) < 0.25:
            episodes *= 2
        else:
            samples.append(seconds / steps * 1e6)
    return float(np.median(samples))
