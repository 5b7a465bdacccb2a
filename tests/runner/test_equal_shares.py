import time

import gymnasium as gym
import numpy as np
import pytest
from crew import StopAfter
from habits import Counting, Late, Queue, Stateless, played
from rigs import Clock, idle

import rlmesh

pytestmark = pytest.mark.filterwarnings("ignore:episodes take turns")
LENGTHS = (3, 11, 5)


class Ticks(Clock):
    observation_space = gym.spaces.Box(0, np.inf, (2,))

    def observe(self):
        return np.float32([self.t, self.steps])

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


class OwnReset(gym.vector.VectorWrapper):
    """It hides `reset_mask`, so the env must be left to restart its lanes."""

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


def vector(**keywords):
    return gym.vector.SyncVectorEnv([lambda n=n: Ticks(n) for n in LENGTHS], **keywords)


@pytest.fixture(params=["masks", "next step", "same step", "served vector", "list", "addresses"])
def tasks(request, serve):
    if request.param == "list":
        return serve([Ticks(n) for n in LENGTHS]).address
    if request.param == "addresses":
        return [serve(Ticks(n)).address for n in LENGTHS]
    if request.param == "same step":
        if not hasattr(gym.vector, "AutoresetMode"):
            pytest.skip("Gymnasium 1.0 has one mode")
        return OwnReset(vector(autoreset_mode=gym.vector.AutoresetMode.SAME_STEP))
    if request.param == "served vector":
        return serve(vector()).address
    return vector() if request.param == "masks" else OwnReset(vector())


@pytest.mark.filterwarnings("ignore:the servers' results are pooled")
@pytest.mark.parametrize("policy", [Stateless, Queue, Counting, Late])
def test_episode_i_plays_on_lane_i_mod_n(tasks, policy):
    alone = [played(rlmesh.run(rlmesh.Model(policy()), Ticks(n)))[0] for n in LENGTHS]
    assert played(rlmesh.run(rlmesh.Model(policy()), tasks, episodes=11)) == (alone * 4)[:11]


def test_a_resumed_run_keeps_the_shares(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rlmesh.run(idle(), vector(), episodes=12, out=tmp_path, hooks=StopAfter(5))
    result = rlmesh.run(idle(), vector(), episodes=12, out=tmp_path)
    assert [episode.steps for episode in result.episodes] == [*LENGTHS] * 4


@pytest.fixture
def clock(monkeypatch):
    """Only what is added to it takes any time."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


@pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="caps need reset_mask")
@pytest.mark.parametrize("method", ["predict", "predict_batch"])
@pytest.mark.parametrize(("cap", "steps"), [(9.0, 4), (5.0, 3)])
def test_an_episodes_time_is_that_spent_on_it_alone(clock, method, cap, steps):
    class Slow(Clock):
        def step(self, action):
            clock[0] += 1
            return super().step(action)

    def think(self, observation):
        clock[0] += len(observation)
        return observation

    model = type("Policy", (rlmesh.Model,), {method: think})
    env = gym.vector.SyncVectorEnv([lambda: Slow(4)] * 8)
    result = rlmesh.run(model, env, episodes=8, max_episode_seconds=cap)
    assert [episode.steps for episode in result.episodes] == [steps] * 8
