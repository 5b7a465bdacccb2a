"""The vector envs of Meta-World and ale-py need no declarations from their users."""

import contextlib

import ale_py
import gymnasium as gym
import metaworld  # noqa: F401
import numpy as np
import pytest

import rlmesh

gym.register_envs(ale_py)


@pytest.mark.filterwarnings("ignore:observation is out of bounds")
@pytest.mark.parametrize("strategy", ["sync", "async"])
def test_metaworlds_rule_holds_under_its_own_vector_envs(strategy):
    env = gym.make_vec(
        "Meta-World/custom-mt-envs",
        envs_list=["reach-v3", "push-v3"],
        vector_strategy=strategy,
        max_episode_steps=5,
        seed=0,
    )
    with contextlib.closing(env):
        model = rlmesh.Model(lambda observation: np.zeros(4, np.float32))
        result = rlmesh.run(model, gym.wrappers.vector.ClipAction(env), episodes=4)
    assert (result.success_rule, result.total_steps) == ("any", 20)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_pys_vector_env_gives_episodes_of_one_length(mode):
    env = ale_py.AtariVectorEnv(
        "pong", 2, autoreset_mode=mode, max_num_frames_per_episode=40, noop_max=0
    )
    result = rlmesh.run(rlmesh.Model(lambda observation: 0), env, episodes=6)
    assert len({episode.steps for episode in result.episodes}) == 1
