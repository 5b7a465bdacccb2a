"""Small envs, models and hooks that the tests share."""

import asyncio
import hashlib
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rlmesh
import rlmesh.adapters as adapt

ROOT = Path(__file__).parents[1]
RLMESH = [sys.executable, "-m", "rlmesh"]
MOVE = adapt.Action(adapt.Actuator("x/move", dim=1))
TAGS = adapt.EnvTags(
    {
        "cam": adapt.ImageTag(adapt.IMAGE_PRIMARY),
        "t": adapt.StateTag("x/time"),
        "task": adapt.TextTag(adapt.INSTRUCTION),
    },
    MOVE,
)


class Clock(gym.Env):
    """Observes its step number. `flags[i]` is step i's success flag, and the last step ends it."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, steps=3, flags=None):
        self.steps, self.flags = len(flags) if flags else steps, flags
        self.resets, self.actions, self.threads, self.closes = [], [], set(), 0

    def observe(self):
        self.threads.add(threading.get_ident())
        return np.array([self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        self.resets.append((seed, options))
        self.t, self.seed = 0, seed
        return self.observe(), {"t": 0}

    def step(self, action):
        self.actions.append(np.asarray(action).item())
        self.t += 1
        info = {"t": self.t} | ({"is_success": self.flags[self.t - 1]} if self.flags else {})
        return self.observe(), 0.5, self.t >= self.steps, False, info

    def close(self):
        self.threads.add(threading.get_ident())
        self.closes += 1


class Camera(Clock):
    """Tagged, with a frame full of the step number. Like MuJoCo, it overwrites its arrays."""

    observation_space = spaces.Dict(
        cam=spaces.Box(0, 255, (4, 6, 3), np.uint8),
        t=spaces.Box(0, np.inf, (1,)),
        task=spaces.Text(20),
    )

    def __init__(self, steps=3, flags=None, render_mode=None):
        super().__init__(steps, flags)
        self.render_mode, self.metadata = render_mode, TAGS.to_metadata()
        self.view = {"cam": np.zeros((4, 6, 3), np.uint8), "t": np.zeros(1, "f4"), "task": "wait"}

    def observe(self):
        self.view["cam"][...] = self.view["t"][...] = super().observe()
        return self.view

    def render(self):
        return self.observe()["cam"] + 100


class Gate:
    """Holds a call, on whichever thread, until it is opened."""

    def __init__(self):
        self.entered, self._opened = threading.Event(), threading.Event()

    def hold(self):
        self.entered.set()
        assert self._opened.wait(20), "the gate was never opened"

    def open(self):
        self._opened.set()

    async def reached(self):
        assert await asyncio.to_thread(self.entered.wait, 20), "nothing came to the gate"


class Gated(Clock):
    """Every step of the episode with this seed waits at the gate."""

    def __init__(self, gate, seed=0, steps=3):
        super().__init__(steps)
        self.gate, self.held_seed = gate, seed

    def step(self, action):
        if self.seed == self.held_seed:
            self.gate.hold()
        return super().step(action)


class Watcher(rlmesh.RunHooks):
    def __init__(self, log=None):
        self.log, self.steps, self.results = [] if log is None else log, [], []

    def on_run_start(self, context):
        self.context = context
        self.log.append("run")

    def on_episode_start(self, *, episode, seed):
        self.log.append(f"start {episode} {seed}")

    def on_step(self, event):
        self.steps.append(event)
        self.log.append(f"step {event.step}")

    def on_episode_end(self, result):
        self.log.append(f"end {result.index}")

    def on_run_end(self, result):
        self.results.append(result)
        self.log.append(f"done {result.num_episodes}")


def still(observation):
    return np.zeros(1, np.float32)


def idle(**keywords):
    return rlmesh.Model(still, **{"spec": rlmesh.NO_ADAPTER} | keywords)


def spec_of(**inputs):
    return adapt.ModelSpec(inputs, MOVE)


def factory_of(make, **attributes):
    """An EnvFactory that keeps the envs that it has made in `made`."""
    made = []

    def build(self):
        made.append(make())
        return made[-1]

    return type("Factory", (rlmesh.EnvFactory,), {"make": build, "made": made, **attributes})


def outcomes(result):
    return [
        (e.index, e.seed, e.trial, e.steps, e.reward, e.terminated, e.truncated, e.success)
        for e in result.episodes
    ]


def same(a, b):
    """Equal in type, dtype, key order and value, NaN included."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) or getattr(a, "dtype", None) == np.dtype(object):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return a == b or (a != a and b != b)


def fingerprint(value):
    if isinstance(value, dict):
        return tuple((key, fingerprint(item)) for key, item in value.items())
    array = np.asarray(value)
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()


class Counter:
    """Keeps one episode's state on itself."""

    count = 0

    def predict(self, observation):
        self.count += 1
        return np.array([self.count], np.float32)

    def reset(self):
        self.count = 0


def model_with(**members):
    return type("Policy", (rlmesh.Model,), members)()


class Varied(Camera):
    """Its length follows from its seed, and its reward from the actions. Long episodes succeed."""

    def __init__(self, pause=0.0):
        super().__init__()
        self.pause = pause

    def reset(self, *, seed=None, options=None):
        self.steps = 1 + (seed or 0) % 5
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        observation, _, ended, _, _ = super().step(action)
        return observation, float(action[0]), ended, False, {"is_success": self.t > 3}


def remembering(batched, **members):
    """Its actions depend on the frame stack, the previous action, the seed and its own state."""

    def chunk(observation, context):
        calls = context["state"]["calls"] = context["state"].get("calls", 0) + 1
        base = observation["cam"][0].mean() + observation["last"][0] / 2 + calls
        return base + context["predict_seed"] % 7 + np.arange(3, dtype="f4")[:, None]

    def chunks(self, batch, context):
        rows = [{key: batch[key][i] for key in batch} for i in range(len(context))]
        return np.stack([chunk(*pair) for pair in zip(rows, context, strict=True)])

    members["spec"] = spec_of(
        cam=adapt.Image(adapt.IMAGE_PRIMARY, stack=2), last=adapt.Previous("x/move")
    )
    if batched:
        return model_with(predict_chunk_batch=chunks, **members)
    return model_with(predict_chunk=lambda self, obs, context: chunk(obs, context), **members)


class Studio(Clock):
    """Three noisy cameras, overwritten in place, and leaves that no model reads."""

    observation_space = gym.spaces.Dict(
        cameras=gym.spaces.Dict(
            front=gym.spaces.Box(0, 255, (96, 128, 3), np.uint8),
            wrist=gym.spaces.Box(0, 1, (3, 64, 64)),
            unused=gym.spaces.Box(0, 255, (96, 128, 3), np.uint8),
        ),
        t=gym.spaces.Box(0, np.inf, (1,)),
        task=gym.spaces.Text(9),
    )
    cameras = {  # noqa: RUF012
        "front": adapt.ImageTag(adapt.IMAGE_PRIMARY, upside_down=True),
        "wrist": adapt.ImageTag(adapt.IMAGE_WRIST, layout="chw"),
    }
    leaves = {"t": adapt.StateTag("x/time"), "task": adapt.TextTag(adapt.INSTRUCTION)}  # noqa: RUF012
    metadata = adapt.EnvTags({"cameras": cameras, **leaves}, MOVE).to_metadata()

    def __init__(self):
        super().__init__()
        self.frames, self.trace = self.observation_space["cameras"].sample(), np.zeros(3000)

    def reset(self, *, seed=None, options=None):
        self.steps = 3 + (seed or 0) % 9
        return super().reset(seed=seed)

    def observe(self):
        noise = np.random.default_rng([self.seed or 0, self.t])
        self.frames["front"][...] = noise.integers(0, 256, (96, 128, 3))
        self.frames["wrist"][...] = noise.random((3, 64, 64))
        return {"cameras": self.frames, "t": super().observe(), "task": f"task{self.t}"}

    def step(self, action):
        if (self.seed, self.t) == (17, 6):
            raise KeyError("boom")
        observation, _, ended, _, _ = super().step(action)
        self.trace[:] = self.t
        info = {"success": self.t == 5, "trace": self.trace}
        return observation, float(action[0]), ended, False, info
