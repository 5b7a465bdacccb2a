"""A float frame that outgrows 0 to 1 in the middle of an episode, wherever it is converted."""

import gymnasium as gym
import numpy as np
import pytest
from rigs import MOVE, Clock

import rlmesh
import rlmesh.adapters as adapt


class Brightens(Clock):
    """Every pixel is the step number, so its third frame is too bright."""

    observation_space = gym.spaces.Dict(cam=gym.spaces.Box(-np.inf, np.inf, (64, 64, 3)))
    metadata = adapt.EnvTags({"cam": adapt.ImageTag(adapt.IMAGE_PRIMARY)}, MOVE).to_metadata()

    def observe(self):
        return {"cam": np.full((64, 64, 3), self.t, np.float32)}


def looking(seen, **image):
    spec = adapt.ModelSpec(adapt.Image(adapt.IMAGE_PRIMARY, size=8, **image), MOVE)
    return rlmesh.Model(lambda frame: seen.append(frame.max()) or np.zeros(1), spec=spec)


def test_it_is_an_error_locally_and_through_a_served_view(run, place, host):
    seen = []

    with pytest.raises(Exception, match=r"'cam' has the pixel value 2.*bounds"):
        run(host(looking(seen)), place(Brightens(5)))

    assert seen == [0, 255]


@pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="seeds need reset_mask")
def test_it_is_an_error_on_lanes_and_on_workers():
    lanes = gym.vector.SyncVectorEnv([lambda: Brightens(5)] * 2)
    lanes.metadata = lanes.metadata | Brightens.metadata

    class Factory(rlmesh.EnvFactory):
        def make(self):
            return Brightens(5)

    for env, keywords in ((lanes, {}), (Factory, {"workers": 2})):
        result = rlmesh.run(looking([]), env, seeds=[0, 1], on_error="record", **keywords)
        assert ["pixel value 2" in episode.error for episode in result.episodes] == [True] * 2
