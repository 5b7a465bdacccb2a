"""Tensors as a local env's values, and Stable-Baselines3's vector envs."""

import pytest
import torch
from rigs import Clock, idle
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

import rlmesh


@pytest.mark.parametrize("count", [1, 3])
def test_a_vec_env_of_stable_baselines_gives_whole_episodes(place, count):
    env = VecMonitor(DummyVecEnv([lambda: Clock(flags=[False, False, True])] * count))
    result = rlmesh.run(idle(), place(env), episodes=7)
    assert [(e.steps, e.reward, e.terminated, e.success) for e in result.episodes] == [
        (3, 1.5, True, True)
    ] * 7
    assert result.advisories == ()


def test_a_vec_env_of_one_lane_takes_the_seed():
    clock = Clock()
    rlmesh.run(idle(), DummyVecEnv([lambda: Monitor(clock)]), seeds=[9])
    assert clock.resets[0][0] == 9


def test_a_tensor_that_the_env_reuses_never_changes_for_the_model():
    class Reusing(Clock):
        buffer = torch.zeros(1)

        def observe(self):
            return self.buffer.fill_(self.t)

        def step(self, action):
            observation, reward, ended, _, _ = super().step(action.detach())
            ended = torch.tensor([ended])
            return observation, reward, ended, torch.tensor(False), {"success": ended}

    kept, action = [], torch.zeros(1, requires_grad=True)
    result = rlmesh.run(rlmesh.Model(lambda seen: kept.append(seen) or action), Reusing())
    assert ([observation[0] for observation in kept], result.success_rate) == ([0, 1, 2], 1)
