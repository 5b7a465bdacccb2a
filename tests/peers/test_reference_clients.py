"""The clients of rlmesh 0.1.0, with our servers."""

import numpy as np
import pytest
from portable import (
    ENVS,
    MODELS,
    Echo,
    drive,
    evaluate,
    failure,
    plain,
    render,
    samples,
    transcript,
)
from rigs import Gated

SEEDS = list(range(7))


def unsigned(value):
    """In their clients, a MultiBinary value is uint8 and not Gymnasium's int8."""
    return value | {"binary": value["binary"].astype(np.uint8)}


def unsigned_batch(value):
    """And a batch of Discrete values is a list."""
    (picks, texts), choices = value["pair"], value["choice"]
    return unsigned(value) | {"choice": choices.tolist(), "pair": (picks.tolist(), texts)}


@pytest.fixture
def our_env(serve):
    return lambda name: serve(ENVS[name]()).address


@pytest.fixture
def our_model(serve):
    return lambda name: serve(MODELS[name]()).address


def test_every_kind_of_space_value_and_info_arrives(they, our_env):
    actions, reset = samples(3), {"seed": 5, "options": {"level": [1, "two"]}}
    served = they(drive, our_env("echo"), list(map(unsigned, actions)), **reset)
    expected = [(unsigned(first), *rest) for first, *rest in transcript(Echo(), actions, **reset)]
    for *_, info in served:  # their client adds these
        info.pop("episode_ids")
        info.pop("completed_episodes", None)
    assert plain(served) == plain(expected)


def test_a_frame_arrives(they, our_env):
    assert plain(they(render, our_env("echo"))) == plain(Echo().render())


def test_a_unix_socket_works(they, serve, tmp_path_factory):
    address = serve(ENVS["walk"](), f"unix://{tmp_path_factory.mktemp('socket') / 'env'}").address
    assert they(evaluate, "plain", address, seeds=[1]) == evaluate("plain", "walk", seeds=[1])


@pytest.mark.parametrize("env", ["walk", "success", "task_success", "no flag"])
def test_a_run_equals_a_local_one_with_any_success_flag(they, our_env, env):
    assert they(evaluate, "plain", our_env(env), seeds=SEEDS) == evaluate("plain", env, seeds=SEEDS)


def test_a_capped_run_equals_a_local_one(they, our_env):
    keywords = {"seeds": SEEDS, "max_episode_steps": 3}
    served = they(evaluate, "plain", our_env("walk"), **keywords)
    assert [e[:5] for e in served] == [e[:5] for e in evaluate("plain", "walk", **keywords)]


def test_a_run_on_lanes_equals_one_on_a_single_env(they, our_env):
    served = they(evaluate, "plain", our_env("lanes"), seeds=SEEDS)
    assert sorted(served) == evaluate("plain", "walk", seeds=SEEDS)


@pytest.mark.parametrize("env", ["tagged", "tagged lanes"])
def test_our_tags_feed_their_adapter(they, our_env, env):
    keywords = {"seeds": SEEDS, "execution_horizon": 3}
    served = they(evaluate, "stacker", our_env(env), **keywords)
    assert sorted(served) == evaluate("stacker", "tagged", **keywords)


def test_a_run_on_a_vector_env_scores_each_lanes_episodes(they, our_env):
    served = they(evaluate, "batched", our_env("vector"), episodes=6)
    local = evaluate("plain", "walk", seeds=[0, 1, 2] * 2)
    assert served == [(None, *rest) for _, *rest in local]


def test_a_vector_handle_equals_the_vector_env_across_autoresets(they, our_env):
    local = ENVS["echoes"]()
    actions = samples(5, space=local.action_space)
    served = they(drive, our_env("echoes"), list(map(unsigned, actions)), "RemoteVectorEnv", seed=5)
    expected = [
        (unsigned_batch(first), *rest) for first, *rest in transcript(local, actions, seed=5)
    ]
    assert plain([step[:-1] for step in served]) == plain([step[:-1] for step in expected])
    assert list(served[1][-1]["x"]) == [0.25] * 3


def test_a_vector_handles_one_seed_counts_up_over_lanes(they, our_env):
    actions = [np.float32([[1], [2], [3]])] * 4
    served = they(drive, our_env("lanes"), actions, "RemoteVectorEnv", seed=4)
    expected = transcript(ENVS["vector"](), actions, seed=4)
    assert plain([step[:-1] for step in served]) == plain([step[:-1] for step in expected])
    assert list(served[4][-1]["is_success"]) == [True, False, False]


def test_an_env_that_raises_is_reported_and_serves_the_next_client(they, our_env):
    address = our_env("faulty")
    error = they(failure, "drive", address, [np.float32([1])])
    assert error.startswith("EnvironmentException")
    assert "the arm fell off" in error
    assert they(drive, address, [np.float32([3])])[1][1] == 3


def test_a_nan_action_is_a_value_error(they, our_env):
    error = they(failure, "drive", our_env("walk"), [np.float32([np.nan])])
    assert error.startswith("ValueError")
    assert "NaN" in error


def test_a_value_out_of_bounds_is_noted_once_in_the_info(they, our_env):
    _, first, second = they(drive, our_env("stray"), [np.float32([0])] * 2)
    [note] = first[-1]["rlmesh.conformance.warning"]
    assert set(note) == {"kind", "path", "detail"}
    assert "rlmesh.conformance.warning" not in second[-1]


def test_a_stuck_env_times_out(they, serve, gate):
    address = serve(Gated(gate)).address
    error = they(failure, "drive", address, [np.float32([0])], seconds=2, seed=0)
    assert error.startswith("TimeoutError")
    assert gate.entered.is_set()


def test_a_server_with_a_token_keeps_them_out(they, serve):
    assert "needs a token" in they(failure, "drive", serve(Echo(), token="sesame").address, [])


@pytest.mark.parametrize(
    ("model", "env", "horizon"),
    [("plain", "walk", 1), ("seeded", "walk", 1), ("chunker", "tagged", 3)]
    + [("stacker", "tagged", horizon) for horizon in (1, 3)],
)
def test_our_model_gives_a_local_ones_results(they, our_model, our_env, model, env, horizon):
    keywords = {"seeds": SEEDS, "execution_horizon": horizon}
    served = they(evaluate, our_model(model), our_env(env), **keywords)
    assert served == evaluate(model, env, **keywords)


def test_our_model_takes_and_returns_every_kind_of_value(they, our_model, serve):
    seen = []

    class Witness(Echo):
        def step(self, action):
            seen.append(action)
            return super().step(action)

    they(evaluate, our_model("mirror"), serve(Witness()).address, seeds=[5])
    assert plain(seen) == plain(samples(1, seed=5) * 3)


def test_a_model_that_raises_fails_only_that_run(they, our_model, our_env):
    model, env = our_model("brittle"), our_env("walk")
    assert "the weights are gone" in they(failure, "evaluate", model, env, seeds=[99])
    assert they(evaluate, model, env, seeds=[1]) == evaluate("plain", "walk", seeds=[1])


def test_a_horizon_beyond_the_models_chunk_is_refused(they, our_model, our_env):
    pair = our_model("chunker"), our_env("tagged")
    assert "native_chunk=4" in they(failure, "evaluate", *pair, execution_horizon=5)
