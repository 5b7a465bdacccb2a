"""Envs, models and clients that run on this package and on rlmesh 0.1.0 alike."""

import contextlib
import copy
import pickle
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlmesh
import rlmesh.adapters as adapt
import rlmesh.numpy as rnp

MOVE = adapt.Action(adapt.Actuator("x/move", dim=1))
NUMBERS = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
EVERY_SPACE = spaces.Dict(
    {
        "binary": spaces.MultiBinary((2, 3)),
        "boxes": spaces.Dict(
            {kind: spaces.Box(0, 100, (2, 2), np.dtype(kind)) for kind in NUMBERS}
        ),
        "choice": spaces.Discrete(5, start=-2),
        "choices": spaces.MultiDiscrete([[2, 3], [4, 5]]),
        "flags": spaces.Box(0, 1, (3,), np.bool_),
        "free": spaces.Box(-np.inf, np.inf, (2,)),
        "pair": spaces.Tuple([spaces.Discrete(3), spaces.Text(6, charset="abé日")]),
        "uneven": spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 2])),
    }
)
INFO = {"none": None, "yes": True, "n": -3, "x": 0.25, "s": "é", "b": b"\0", "l": [1, {"k": "v"}]}


class Echo(gym.Env):
    """Observes its last action, in every kind of space."""

    observation_space = action_space = EVERY_SPACE
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return samples(1, seed or 0)[0], {"options": options}

    def step(self, action):
        self.t += 1
        return action, 0.1, False, self.t >= 3, INFO

    def render(self):
        return np.arange(72, dtype=np.uint8).reshape(4, 6, 3)


class Walk(gym.Env):
    """Lasts 4 to 7 steps, by its seed, and succeeds on an even one. A reward tells its action."""

    observation_space = spaces.Dict(
        cam=spaces.Box(0, 255, (4, 4, 3), np.uint8), t=spaces.Box(0, np.inf, (1,))
    )
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, seed=0, flag="is_success"):
        self.seed, self.flag = seed, flag

    def observe(self):
        return {"cam": np.full((4, 4, 3), self.seed + self.t, np.uint8), "t": np.float32([self.t])}

    def reset(self, *, seed=None, options=None):
        self.t, self.seed = 0, self.seed if seed is None else seed
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over, won = self.t >= 4 + self.seed % 4, self.seed % 2 == 0
        info = {self.flag: over and won}
        return self.observe(), float(action[0]) * self.t, over and won, over and not won, info


class Faulty(Walk):
    """Raises on an action of 1, and never comes back from a 2."""

    def step(self, action):
        if action[0] == 1:
            raise RuntimeError("the arm fell off")
        if action[0] == 2:
            threading.Event().wait()
        return super().step(action)


class Stray(Walk):
    """Leaves its bounds on the first step."""

    def observe(self):
        return super().observe() | {"t": np.float32([-self.t])}


def tagged():
    tags = {"cam": adapt.ImageTag(adapt.IMAGE_PRIMARY), "t": adapt.StateTag("x/time")}
    adapt.tag(env := Walk(), adapt.EnvTags(tags, MOVE))
    return env


def vector():
    return gym.vector.SyncVectorEnv([lambda lane=lane: Walk(lane) for lane in range(3)])


class Plain(rnp.Model):
    def predict(self, observation):
        return observation["t"] + observation["cam"][0, 0, 0]


class Batched(Plain):
    def predict_batch(self, observation):
        return observation["t"] + observation["cam"][:, 0, 0, :1]


class Mirror(rnp.Model):
    def predict(self, observation):
        return observation


class Right(rnp.Model):
    def predict(self, observation):
        return 1


class Seeded(rnp.Model):
    def predict(self, observation, context):
        return np.float32([context["episode_seed"] + context["predict_seed"] % 100])


class Chunker(rnp.Model):
    """Each action tells what was seen, and its own place in the chunk."""

    spec = adapt.ModelSpec({"frames": adapt.Image(adapt.IMAGE_PRIMARY, size=2)}, MOVE)
    native_chunk = 4

    def predict_chunk(self, observation):
        frames = observation["frames"].reshape(-1, 12)[:, 0]
        seen = sum(float(level) * 16**age for age, level in enumerate(frames))
        return np.float32([[seen + place / 4] for place in range(4)])


class Stacker(Chunker):
    spec = adapt.ModelSpec({"frames": adapt.Image(adapt.IMAGE_PRIMARY, size=2, stack=3)}, MOVE)


class Brittle(Plain):
    def predict(self, observation):
        if observation["cam"][0, 0, 0] == 99:
            raise RuntimeError("the weights are gone")
        return super().predict(observation)


ENVS = {
    "echo": Echo,
    "echoes": lambda: gym.vector.SyncVectorEnv([Echo] * 3),
    "walk": Walk,
    "success": lambda: Walk(flag="success"),
    "task_success": lambda: Walk(flag="task_success"),
    "no flag": lambda: Walk(flag="other"),
    "tagged": tagged,
    "faulty": Faulty,
    "lanes": lambda: [Walk() for _ in range(3)],
    "tagged lanes": lambda: [tagged() for _ in range(3)],
    "vector": vector,
    "stray": Stray,
}
MODELS = {
    kind.__name__.lower(): kind
    for kind in (Plain, Batched, Mirror, Right, Seeded, Chunker, Stacker, Brittle)
}


def samples(count, seed=0, space=EVERY_SPACE):
    (space := copy.deepcopy(space)).seed(seed)
    return [space.sample() for _ in range(count)]


def plain(value):
    """Comparable with ==. Arrays keep their dtype and shape."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.ndim:
        return value.dtype.name, value.shape, value.tolist()
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def transcript(env, actions, **reset):
    """What a reset and these steps return."""
    return [env.reset(**reset), *(env.step(action) for action in actions)]


def drive(address, actions, handle="RemoteEnv", seconds=60, **reset):
    with contextlib.closing(getattr(rnp, handle)(address, request_timeout_seconds=seconds)) as env:
        return transcript(env, actions, **reset)


def render(address):
    with contextlib.closing(rnp.RemoteEnv(address)) as env:
        env.reset(seed=0)
        return np.asarray(env.render())


def evaluate(model, env, **keywords):
    """Each of the two is an address, or a name in MODELS or ENVS."""
    model = MODELS[model]() if model in MODELS else rnp.RemoteModel(model)
    result = rlmesh.run(model, ENVS[env]() if env in ENVS else env, **keywords)
    return scores(result)


def scores(result):
    return [
        (e.seed, e.steps, e.reward, e.terminated, e.truncated, e.success) for e in result.episodes
    ]


def failure(function, *arguments, **keywords):
    """The exception that the function of that name raises, as text."""
    try:
        globals()[function](*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


if __name__ == "__main__":
    assert rlmesh.__version__ == "0.1.0", rlmesh.__file__
    match sys.argv[1:]:
        case ["env", name]:
            server = rlmesh.EnvServer(ENVS[name](), "127.0.0.1:0")
            print(server.address, flush=True)
            server.serve()
        case ["model", name, address]:
            model = MODELS[name]()
            print(address, flush=True)
            model.serve(address)
        case ["call", name, file]:
            arguments, keywords = pickle.loads(Path(file).read_bytes())
            Path(file).write_bytes(pickle.dumps(globals()[name](*arguments, **keywords)))
