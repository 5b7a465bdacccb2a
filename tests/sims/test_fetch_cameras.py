"""`Cameras` on Gymnasium-Robotics' Fetch, whose own `render` changes the simulation."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlmesh._envs.rendering import require_renderer
from rlmesh.wrappers import Cameras

EXAMPLE = Path(__file__).parents[2] / "examples" / "fetch" / "env.py"


@pytest.fixture
def factory():
    require_renderer()
    return runpy.run_path(EXAMPLE)["PickAndPlace"]()


def test_the_example_ends_in_the_same_bits_whether_or_not_it_skips_frames(factory):
    def last_observation(skipped):
        with factory.make(pixels=32) as env:
            env.reset(seed=1)
            for leaves in skipped, skipped, frozenset():
                env.skip_rendering(leaves)
                observation, *_ = env.step(np.float32([1, -1, 1, 1]))
        return {key: value.tobytes() for key, value in observation.items()}

    assert last_observation(frozenset({("camera",)})) == last_observation(frozenset())


@pytest.mark.usefixtures("factory")
def test_a_camera_that_changes_the_simulation_is_refused():
    with gymnasium.make("FetchPickAndPlace-v4", render_mode="rgb_array", width=32) as inner:
        env = Cameras(inner, {"camera": inner.render})

        with pytest.raises(RuntimeError, match="the camera 'camera' changes the simulation"):
            env.reset(seed=1)
