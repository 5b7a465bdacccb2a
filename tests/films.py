"""An env whose pictures say which seed and step they are of, and a reader of videos."""

import time

import av
import gymnasium as gym
import numpy as np
from rigs import MOVE, spec_of

import rlmesh
import rlmesh.adapters as adapt

RED, BLUE, GREEN = (200, 30, 30), (30, 30, 200), (30, 200, 30)


class Set(gym.Env):
    """`primary` is red above blue. The wrist is grey by step, and the render green by seed."""

    render_mode = "rgb_array"
    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(
        front=gym.spaces.Box(0, 255, (48, 64, 3), np.uint8), wrist=gym.spaces.Box(0, 1, (1, 31, 33))
    )
    metadata = adapt.EnvTags(
        {
            "front": adapt.ImageTag(adapt.IMAGE_PRIMARY),
            "wrist": adapt.ImageTag(adapt.IMAGE_WRIST, layout="chw"),
        },
        MOVE,
    ).to_metadata()

    def __init__(self, steps=5, pause=0.0):
        self.steps, self.pause = steps, pause
        self.view = {"front": np.empty((48, 64, 3), "u1"), "wrist": np.empty((1, 31, 33), "f4")}
        self.view["front"][:24], self.view["front"][24:] = RED, BLUE

    def reset(self, *, seed=None, options=None):
        self.seed, self.t = seed or 0, 0
        self.view["wrist"][...] = 0
        return self.view, {}

    def step(self, action):
        time.sleep(self.pause)
        self.t += 1
        self.view["wrist"][...] = self.t % 5 / 5
        return self.view, 0.5, self.t >= self.steps, False, {"is_success": self.seed % 2 == 0}

    def render(self):
        return np.full((32, 32, 3), (30, 200 - 20 * self.seed % 200, 30), np.uint8)


class Flipped(rlmesh.Model):
    spec = spec_of(
        pixels=adapt.Image(
            adapt.IMAGE_PRIMARY,
            24,
            32,
            "chw",
            dtype="float32",
            normalize=True,
            stack=2,
            upside_down=True,
        )
    )

    def predict(self, observation):
        return np.zeros(1, "f4")


def make_env(steps=5, pause=0.0):
    return Set(steps, pause)


def frames_of(path):
    with av.open(str(path)) as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()])


def looks(pixel, colour):
    return np.abs(np.subtract(pixel, colour, dtype=float)).max() < 10
