"""An env that logs each frame that it draws, and a model that logs each frame that it is shown.

A frame holds its step's number plus one, so a blank shows as zero. The logs are files, which
workers and servers can write too.
"""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from rigs import MOVE

import rlmesh
import rlmesh.adapters as adapt

FRAME = gym.spaces.Box(0, 255, (24, 24, 3), np.uint8)
CAMERAS = {("pixels", "front"): adapt.IMAGE_PRIMARY, ("wrist",): adapt.IMAGE_WRIST}


def note(log, *entry):
    with open(log, "a") as file:
        file.write(json.dumps(entry) + "\n")


def entries(log, kind):
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [entry[1:] for entry in map(json.loads, lines) if entry[0] == kind]


class Studio(gym.Env):
    """An episode lasts as many steps as its seed says, and succeeds if that is even."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Dict(front=FRAME), wrist=FRAME, t=gym.spaces.Box(0, np.inf, (1,))
    )
    metadata = adapt.EnvTags(
        {
            "pixels": {"front": adapt.ImageTag(adapt.IMAGE_PRIMARY)},
            "wrist": adapt.ImageTag(adapt.IMAGE_WRIST),
            "t": adapt.StateTag("x/time"),
        },
        MOVE,
    ).to_metadata()

    def __init__(self, log):
        self.log, self.unread = log, frozenset()

    def skip_rendering(self, leaves):
        self.unread = leaves

    def draw(self, camera):
        if camera in self.unread:
            return None
        note(self.log, "drawn", self.seed, CAMERAS[camera], self.t)
        return np.full(FRAME.shape, self.t + 1, np.uint8)

    def observe(self):
        front, wrist = map(self.draw, CAMERAS)
        return {"pixels": {"front": front}, "wrist": wrist, "t": np.float32([self.t])}

    def reset(self, *, seed=None, options=None):
        self.seed, self.t = seed, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        ended = self.t == self.seed
        info = {"is_success": ended and self.seed % 2 == 0}
        return self.observe(), float(action[0]), ended, False, info


class Studios(rlmesh.EnvFactory):
    repeatable = True

    def make(self, log):
        return Studio(log)


class AlwaysDrawn(gym.Wrapper):
    """A wrapper might read any frame, so its env draws them all."""


def viewer_of(log, offsets=None, lengths=(8,), **attributes):
    """A model that reads each role at its `offsets`, or with None takes the observation as it is.

    Its chunks have each of the `lengths` in turn.
    """

    def predict_chunk(self, observation, context):
        if offsets is None:
            frames = observation["pixels"]["front"], observation["wrist"]
            observation = dict(zip(CAMERAS.values(), frames, strict=True))
        steps = {
            role: [int(level) - 1 for level in np.ravel(observation[role][..., 0, 0, 0])]
            for role in sorted(CAMERAS.values() if offsets is None else offsets)
        }
        note(log, "shown", context["episode_seed"], context["predict_index"], steps)
        length = lengths[context["predict_index"] % len(lengths)]
        return np.full((length, 1), np.sin(sum(map(sum, steps.values()))), "f4")

    inputs = {
        role: adapt.Image(role, 8, 8, **{"stack": len(own), "offsets": own} if len(own) > 1 else {})
        for role, own in (offsets or {}).items()
    }
    spec = adapt.ModelSpec(inputs | {"t": adapt.State("x/time")}, MOVE)
    members = {"spec": rlmesh.NO_ADAPTER if offsets is None else spec, "stateless": True}
    return type("Viewer", (rlmesh.Model,), {"predict_chunk": predict_chunk} | members | attributes)
