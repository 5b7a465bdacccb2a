"""`rlmesh.wrappers.Cameras`, and what `Robosuite` does without a simulator."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import rlmesh
import rlmesh.adapters as adapt
from rlmesh import spaces
from rlmesh.wrappers import Cameras, Robosuite


class Counter(gymnasium.Env):
    """Counts its steps, and draws that count into one buffer."""

    observation_space = spaces.Dict({"count": spaces.Box(0, 99, (1,), np.float32)})
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        self.drawn, self.buffer = [], np.zeros((16, 24, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"count": np.float32([0])}, {}

    def step(self, action):
        self.count += 1
        return {"count": np.float32([self.count])}, 0.0, self.count == 10, False, {}

    def colour(self):
        self.drawn.append(self.count)
        self.buffer[:] = self.count
        return self.buffer

    def depth(self):
        return np.full((16, 24), self.count, np.float32)


def test_the_spaces_are_those_of_the_frames():
    inner = Counter()
    env = Cameras(inner, {"colour": inner.colour, "depth": inner.depth})

    assert dict(env.observation_space) == {
        "count": inner.observation_space["count"],
        "colour": spaces.Box(0, 255, (16, 24, 3), np.uint8),
        "depth": spaces.Box(-np.inf, np.inf, (16, 24), np.float32),
    }
    assert env.reset()[0] in env.observation_space


def test_a_skipped_camera_is_not_called_and_gives_none_except_in_a_reset():
    inner = Counter()
    env = Cameras(inner, {"colour": inner.colour, "depth": inner.depth})
    inner.drawn.clear()

    env.skip_rendering(frozenset({("colour",)}))
    first, second = env.reset()[0], env.step([0])[0]
    env.skip_rendering(frozenset())
    third = env.step([0])[0]

    assert inner.drawn == [0, 2]
    assert (second["colour"], second["depth"].max()) == (None, 1)
    assert (first["colour"].max(), third["colour"].max()) == (0, 2)


def test_a_run_draws_only_the_frames_that_its_model_is_shown():
    inner, shown = Counter(), []
    action = adapt.Action(adapt.Actuator("x/push", 1))
    tags = adapt.EnvTags(observation={"colour": adapt.ImageTag(adapt.IMAGE_PRIMARY)}, action=action)
    inner.metadata = tags.to_metadata()
    env = Cameras(inner, {"colour": inner.colour})
    inner.drawn.clear()

    class Chunked(rlmesh.Model):
        spec = adapt.ModelSpec(input={"frame": adapt.Image(adapt.IMAGE_PRIMARY)}, output=action)

        def predict_chunk(self, observation):
            shown.append(observation["frame"].max())
            return np.zeros((4, 1), np.float32)

    rlmesh.run(Chunked, env, episodes=1, execution_horizon=4)

    assert inner.drawn == shown == [0, 4, 8]


def test_an_observation_that_is_not_a_dict_goes_under_state():
    env = Cameras(gymnasium.make("CartPole-v1"), {"camera": lambda: np.ones((16, 16), bool)})

    observation, _ = env.reset(seed=3)

    assert observation in env.observation_space
    assert np.array_equal(observation["state"], gymnasium.make("CartPole-v1").reset(seed=3)[0])


@pytest.mark.parametrize(
    ("cameras", "error", "message"),
    [
        (print, TypeError, "cameras must map names to functions"),
        ({"camera": np.zeros((16, 16))}, TypeError, "cameras must map names to functions"),
        ({"count": print}, ValueError, "has 'count' already; rename that camera"),
        ({"camera": lambda: None}, TypeError, "'camera' gave NoneType.*render_mode='rgb_array'"),
    ],
)
def test_bad_cameras_are_refused(cameras, error, message):
    with pytest.raises(error, match=message):
        Cameras(Counter(), cameras)


def test_robosuite_refuses_any_other_env():
    with pytest.raises(TypeError, match=r"takes what robosuite\.make returns.*got Counter"):
        Robosuite(Counter())


def test_importing_the_wrappers_imports_no_simulator():
    program = "import sys, rlmesh; rlmesh.wrappers.Robosuite; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert {"mujoco", "robosuite", "OpenGL"}.isdisjoint(modules)
