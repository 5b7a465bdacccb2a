"""examples/node, which knows nothing of us but proto/."""

import json

import gymnasium as gym
import pytest
from portable import evaluate, scores

import rlmesh


def by_hand(seed):
    env = gym.make("CartPole-v1")
    (observation, _), rewards, terminated, truncated = env.reset(seed=seed), [], False, False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, _ = env.step(int(observation[2] > 0))
        rewards.append(reward)
    ending = {"terminated": terminated, "truncated": truncated, "observation": observation.tolist()}
    return {"steps": len(rewards), "reward": sum(rewards)} | ending


def test_the_node_clients_episodes_equal_a_plain_loops(spawn, node_client):
    seeds = [0, 1, 2, 2**62 + 1]
    lines = node_client(spawn("CartPole-v1").address, *seeds).splitlines()
    assert list(map(json.loads, lines)) == list(map(by_hand, seeds))


def test_the_node_client_gets_in_only_with_the_token(serve, node_client):
    address = serve(gym.make("CartPole-v1"), token="sesame").address
    assert "UNAUTHENTICATED" in node_client(address, 0, succeeds=False)
    assert json.loads(node_client(address, 0, RLMESH_TOKEN="sesame")) == by_hand(0)


def test_a_run_on_the_node_env_gives_the_known_results(run, node_env):
    walker = rlmesh.Model(lambda observation: int(observation[0] < observation[1]))
    result = run(walker, node_env, seeds=[0, 3, 7, 8, 2**62 + 1])
    assert scores(result) == [
        (0, 1, 10, True, False, True),
        (3, 4, 7, True, False, True),
        (7, 8, 3, True, False, True),
        (8, 8, -8, False, True, False),
        (2**62 + 1, 6, 5, True, False, True),
    ]
    assert result.advisories == ()


def test_the_node_env_is_a_gymnasium_env(node_env):
    with rlmesh.RemoteEnv(node_env) as env:
        assert env.action_space == gym.spaces.Discrete(3, start=-1)
        assert env.reset(seed=4)[0].tolist() == [0, 5]
        observation, *rest = env.step(-1)
        assert (observation.tolist(), *rest) == ([-1, 5], -1, False, False, {"is_success": False})
        assert env.render() is None
        assert env.shutdown() is False


def test_the_node_envs_refusal_reaches_the_caller_and_the_session_goes_on(node_env):
    with rlmesh.RemoteEnv(node_env) as env:
        env.reset(seed=0)
        env.step(1)
        with pytest.raises(rlmesh.EnvironmentException, match="reset before stepping"):
            env.step(1)
        assert env.reset(seed=1)[0].tolist() == [0, 2]


def test_the_reference_release_evaluates_the_node_env_too(they, node_env):
    assert they(evaluate, "right", node_env, seeds=[3, 8]) == [
        (3, 4, 7, True, False, True),
        (8, 8, -8, False, True, False),
    ]
