"""Our clients, with the servers of rlmesh 0.1.0."""

import numpy as np
import pytest
from portable import (
    ENVS,
    EVERY_SPACE,
    MODELS,
    Echo,
    drive,
    evaluate,
    plain,
    render,
    samples,
    scores,
    transcript,
)

import rlmesh

SEEDS = list(range(7))


def test_every_kind_of_space_value_and_info_arrives(their_env):
    actions, reset = samples(3), {"seed": 5, "options": {"level": [1, "two"]}}
    with rlmesh.RemoteEnv(their_env("echo")) as env:
        assert env.observation_space == env.action_space == EVERY_SPACE
        served = transcript(env, actions, **reset)
    assert plain(served) == plain(transcript(Echo(), actions, **reset))


def test_a_frame_arrives(their_env):
    assert plain(render(their_env("echo"))) == plain(Echo().render())


@pytest.mark.parametrize("env", ["walk", "success", "task_success", "no flag"])
def test_a_run_equals_a_local_one_with_any_success_flag(their_env, env):
    served = evaluate("plain", their_env(env), seeds=SEEDS)
    assert served == evaluate("plain", env, seeds=SEEDS)
    flags = [None, None] if env == "no flag" else [True, False]
    assert [episode[-1] for episode in served[:2]] == flags


def test_a_run_on_lanes_equals_one_on_a_single_env(run, their_env):
    served = run(MODELS["plain"], their_env("lanes"), seeds=SEEDS)
    assert scores(served) == evaluate("plain", "walk", seeds=SEEDS)


@pytest.mark.parametrize("env", ["tagged", "tagged lanes"])
def test_their_tags_feed_our_adapter(their_env, env):
    keywords = {"seeds": SEEDS, "execution_horizon": 3}
    served = evaluate("stacker", their_env(env), **keywords)
    assert served == evaluate("stacker", "tagged", **keywords)


def test_a_run_on_a_vector_env_scores_each_lanes_episodes(run, their_env):
    served = scores(run(MODELS["plain"], their_env("vector"), episodes=6))
    local = evaluate("plain", "walk", seeds=[0, 1, 2] * 2)
    assert served == [(None, *rest) for _, *rest in local]


def test_a_vector_handle_equals_the_vector_env_across_autoresets(their_env):
    local = ENVS["echoes"]()
    actions = samples(5, space=local.action_space)
    served = drive(their_env("echoes"), actions, "RemoteVectorEnv", seed=5)
    expected = transcript(local, actions, seed=5)
    assert plain([step[:-1] for step in served]) == plain([step[:-1] for step in expected])
    assert list(served[1][-1]["x"]) == [0.25] * 3


def test_a_vector_handle_steps_lanes_together_and_resets_them_apart(their_env):
    actions, local = [np.float32([[1], [2], [3]])] * 4, ENVS["vector"]()
    with rlmesh.RemoteVectorEnv(their_env("lanes")) as env:
        served, expected = (
            transcript(one, actions, seed=4)
            + transcript(one, actions[:1], options={"reset_mask": np.array([True, False, False])})
            for one in (env, local)
        )
    assert plain([step[:-1] for step in served]) == plain([step[:-1] for step in expected])
    assert served[4][-1]["is_success"].tolist() == [True, False, False]


def test_an_env_that_raises_is_reported_and_a_reset_goes_on(their_env):
    with rlmesh.RemoteEnv(their_env("faulty")) as env:
        env.reset(seed=0)
        with pytest.raises(rlmesh.EnvironmentException, match="the arm fell off"):
            env.step([1])
        env.reset(seed=0)
        assert env.step([3])[1] == 3


def test_their_note_on_a_value_out_of_bounds_becomes_an_advisory(their_env):
    with pytest.warns(UserWarning, match="out of bounds"):
        result = rlmesh.run(MODELS["plain"], their_env("stray"), seeds=[0])
    assert (len(result.advisories), result.total_steps) == (1, 4)


def test_a_second_client_is_told_that_the_env_is_taken(their_env):
    with rlmesh.RemoteEnv(address := their_env("walk")) as env:
        env.reset(seed=0)
        with pytest.raises(ConnectionError, match="refused"):
            drive(address, [])
        assert env.step([3])[1] == 3


def test_a_stuck_env_times_out(their_env):
    with rlmesh.RemoteEnv(their_env("faulty"), request_timeout_seconds=2) as env:
        env.reset(seed=0)
        with pytest.raises(TimeoutError):
            env.step([2])


@pytest.mark.parametrize(
    ("model", "env", "horizon"),
    [("plain", "walk", 1), ("seeded", "walk", 1), ("chunker", "tagged", 3)]
    + [("stacker", "tagged", horizon) for horizon in (1, 3)],
)
def test_their_model_gives_a_local_ones_results(run, their_model, model, env, horizon):
    keywords = {"seeds": SEEDS, "execution_horizon": horizon}
    served = run(rlmesh.RemoteModel(their_model(model)), ENVS[env](), **keywords)
    assert scores(served) == evaluate(model, env, **keywords)


def test_their_model_takes_and_returns_every_kind_of_value(their_model):
    with rlmesh.RemoteModel(their_model("mirror")).session(Echo()) as session:
        observation, _ = session.reset(seed=5)
        assert plain(session.predict(observation)) == plain(observation)


def test_we_drive_their_model_on_their_lanes(their_model, their_env):
    keywords = {"seeds": SEEDS, "execution_horizon": 3}
    served = evaluate(their_model("stacker"), their_env("tagged lanes"), **keywords)
    assert served == evaluate("stacker", "tagged", **keywords)


def test_a_model_that_raises_fails_only_that_run(their_model):
    with pytest.raises(RuntimeError, match="the weights are gone"):
        evaluate(address := their_model("brittle"), "walk", seeds=[99])
    assert evaluate(address, "walk", seeds=[1]) == evaluate("plain", "walk", seeds=[1])


def test_what_their_model_cannot_do_is_refused_up_front(their_model):
    address = their_model("chunker")
    with pytest.raises(rlmesh.AdapterResolutionError, match="tags"):
        evaluate(address, "walk")
    with pytest.raises(rlmesh.AdapterResolutionError, match="native_chunk"):
        evaluate(address, "tagged", execution_horizon=5)
    with pytest.raises(ValueError, match="instruction= cannot reach"):
        evaluate(address, "tagged", instruction="lift")
