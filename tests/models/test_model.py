"""Models: wrapping, loading, the ways to predict, chunks and prefetch."""

import asyncio
import sys
import threading
import uuid

import gymnasium as gym
import numpy as np
import pytest
from crew import eventually
from rigs import Camera, Clock, Counter, model_with, outcomes, spec_of, still

import rlmesh
import rlmesh.adapters as adapt

STACK = spec_of(cam=adapt.Image(adapt.IMAGE_PRIMARY, stack=2))


def ramp(length, seen=None):
    """Row k of the chunk for the observation t is 10 t + k."""

    def predict_chunk(self, observation):
        if seen is not None:
            seen.append(int(observation[0]))
        return 10 * observation + np.arange(length, dtype=np.float32)[:, None]

    return predict_chunk


def test_a_policy_objects_members_are_picked_up():
    log = []

    class Policy:
        spec, native_chunk = STACK, 2

        def predict_chunk(self, observation):
            return [[1], [2]]

        def reset(self, seed=None):
            log.append(("reset", seed))

        def close(self):
            log.append("close")

    model = rlmesh.Model(Policy, on_close=lambda: log.append("on_close"))
    model.run(env := Camera(3), execution_horizon=2)
    model.close()
    model.close()

    assert (model.spec, model.native_chunk, env.actions) == (STACK, 2, [1, 2, 1])
    assert log == [("reset", None), "on_close", "close"]
    assert rlmesh.Model(Policy(), spec=rlmesh.NO_ADAPTER).spec is rlmesh.NO_ADAPTER


def test_on_close_fires_from_close_only_if_no_run_has_fired_it():
    closes = []
    rlmesh.Model(still, on_close=lambda: closes.append("unused")).close()
    model = rlmesh.Model(still, on_close=lambda: closes.append("used"))
    model.run(Clock())
    model.run(Clock())
    model.close()
    assert closes == ["unused", "used", "used"]


@pytest.mark.parametrize("source", [None, 5, dict, rlmesh.Model(still)])
def test_anything_else_cannot_be_wrapped(source):
    with pytest.raises(TypeError, match="predict callable or a policy object"):
        rlmesh.Model(source)


def test_mistakes_in_a_model_are_named():
    with pytest.raises(TypeError, match="on_episode_end"):
        model_with(predict=still, reset=lambda self: None)
    with pytest.raises(TypeError, match="must take the observation"):
        rlmesh.Model(lambda observation, temperature: 0)
    with pytest.raises(ValueError, match=r"device=\.\.\. requires a torch/jax"):
        model_with(predict=staticmethod(still), load=lambda self: setattr(self, "device", "cpu"))


def test_load_runs_once_with_defaults_or_checked_keywords():
    class Policy(rlmesh.Model):
        params = rlmesh.ParamSpec(rlmesh.Param("gain", float))

        def load(self, gain=1.0):
            self.loads = [*getattr(self, "loads", []), gain]

        def predict(self, observation):
            return observation

    default, configured = Policy(), Policy.from_config(gain=2)
    configured.run(Clock())
    assert (default.loads, configured.loads) == ([1.0], [2.0])
    with pytest.raises(rlmesh.params.UnknownParamError):
        Policy.from_config(gian=2)


@pytest.mark.parametrize("coroutine", [False, True])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "answer"),
    [
        ("predict", (1,), lambda t: t + 1),
        ("predict_batch", (1, 1), lambda t: t + 1),
        ("predict_chunk", (1,), lambda t: [t + 1, t + 9]),
        ("predict_chunk_batch", (1, 1), lambda t: np.stack([t + 1, t + 9], axis=1)),
    ],
)
def test_any_one_way_of_predicting_is_enough(run, host, name, shape, answer, adapted, coroutine):
    def method(self, observation):
        assert observation["t"].shape == shape
        return answer(observation["t"])

    async def awaited(self, observation):
        await asyncio.sleep(0)
        return method(self, observation)

    spec = spec_of(t=adapt.State("x/time")) if adapted else rlmesh.NO_ADAPTER
    model = model_with(spec=spec, **{name: awaited if coroutine else method})
    run(host(model), env := Camera())
    assert env.actions == [1, 2, 3]
    assert coroutine or model.predict({"t": np.zeros(1)}) == 1


def test_a_batch_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="given 1 rows but returned 2"):
        model_with(predict_batch=lambda self, obs: np.zeros((2, 1))).run(Clock())


def test_the_context_follows_the_episode(run, host, place):
    contexts, ended = [], []

    def predict_chunk(self, observation, execution_horizon, context):
        context["state"]["calls"] = context["state"].get("calls", 0) + 1
        contexts.append(context | {"state": dict(context["state"]), "horizon": execution_horizon})
        return np.zeros((2, 1))

    model = model_with(
        predict_chunk=predict_chunk,
        on_episode_end=lambda self, episode_id: ended.append(episode_id),
    )
    run(host(model), place(Clock(4)), seeds=[7, None], execution_horizon=2)

    assert [c.pop("episode_id") for c in contexts] == [ended[0]] * 2 + [ended[1]] * 2
    assert ended[0] != ended[1]
    assert uuid.UUID(ended[0]).version == 7
    second = {"info": {"t": 2}, "predict_index": 1, "state": {"calls": 2}, "horizon": 2}
    assert contexts[1] == second | {"episode_seed": 7, "predict_seed": 1098514101}
    assert contexts[3] == second | {"episode_seed": None, "predict_seed": None}


@pytest.mark.parametrize(
    "method",
    [
        lambda self, obs, horizon: [[horizon]],
        lambda self, obs, *, execution_horizon: [[execution_horizon]],
        lambda self, obs, context, *, execution_horizon: [[execution_horizon + len(context) - 6]],
        lambda self, obs, horizon, *rest: [[horizon + rest[0]["predict_index"]]],
    ],
)
def test_optional_parameters_are_found_by_signature(method):
    model_with(predict_chunk=method).run(env := Clock(1), execution_horizon=5)
    assert env.actions == [5]


def test_predict_seed_is_fnv_1a():
    pairs = [(0, 0), (7, 1), (-1, 0)]
    assert [rlmesh.predict_seed(*pair) for pair in pairs] == [3060724065, 1098514101, 3873212537]


@pytest.mark.parametrize(
    ("length", "horizon", "actions"),
    [(4, 3, [0, 1, 2, 30, 31]), (2, 4, [0, 1, 20, 21, 40]), (4, 1, [0, 10, 20, 30, 40])],
)
def test_a_chunk_is_played_up_to_the_horizon_and_dropped_at_reset(
    run, host, length, horizon, actions
):
    run(
        host(model_with(predict_chunk=ramp(length))),
        env := Clock(5),
        episodes=2,
        execution_horizon=horizon,
    )
    assert env.actions == actions * 2


def test_a_frame_stack_sees_the_steps_of_a_chunk(run, host, place):
    seen = []

    def predict_chunk(self, observation):
        seen.append(observation["cam"][:, 0, 0, 0].tolist())
        return np.zeros((4, 1))

    model = model_with(spec=STACK, predict_chunk=predict_chunk)
    run(host(model), place(Camera(6)), episodes=2, execution_horizon=4)
    assert seen == [[0, 0], [3, 4]] * 2


def test_dict_and_tuple_actions_are_chunked_by_leaf():
    played = []

    class Nested(Clock):
        action_space = gym.spaces.Tuple([gym.spaces.Dict(a=gym.spaces.Discrete(9))] * 2)

        def step(self, action):
            played.append(action)
            return super().step(0)

    chunk = ({"a": np.array([1, 2])}, {"a": np.array([3, 4])})
    model_with(predict_chunk=lambda self, obs: chunk).run(Nested(2), execution_horizon=2)
    assert played == [({"a": 1}, {"a": 3}), ({"a": 2}, {"a": 4})]


@pytest.mark.parametrize(
    ("members", "chunk", "message"),
    [
        ({}, [], "empty chunk"),
        ({}, 0.5, "leading axis"),
        ({}, {"a": np.zeros(2), "b": np.zeros(3)}, "unequal length"),
        ({"native_chunk": 3}, np.zeros((2, 1)), "native_chunk=3"),
        ({"native_chunk": 1}, None, "native_chunk=1"),
        ({"chunk_start": 2}, np.zeros((2, 1)), "chunk_start=2"),
        ({"ensemble_decay": 0.01}, None, "execution_horizon must be 1"),
    ],
)
def test_a_bad_chunk_is_refused(members, chunk, message):
    with pytest.raises(ValueError, match=message):
        model_with(predict_chunk=lambda self, obs: chunk, **members).run(
            Clock(), execution_horizon=2
        )


def test_a_horizon_without_a_chunk_method_warns():
    with pytest.warns(UserWarning, match="running un-chunked"):
        assert rlmesh.Model(still).run(Clock(), execution_horizon=4).total_steps == 3


def test_a_chunk_can_be_played_from_a_later_row(run, host):
    run(
        host(model_with(predict_chunk=ramp(16), chunk_start=1)),
        env := Clock(9),
        execution_horizon=8,
    )
    assert env.actions == [1, 2, 3, 4, 5, 6, 7, 8, 81]


def test_ensembling_weighs_the_oldest_chunk_most_and_forgets_at_reset(run, host):
    model = model_with(predict_chunk=lambda self, obs: np.tile(obs, (3, 1)), ensemble_decay=0.01)
    run(host(model), env := Clock(4), episodes=2)
    assert env.actions == pytest.approx([0, 0.4975, 0.993333, 1.993333] * 2, abs=1e-5)


@pytest.mark.parametrize("coroutine", [False, True])
@pytest.mark.parametrize(
    ("horizon", "lead", "steps"),
    [(3, 1, [0, 1, 4, 7]), (3, 2, [0, 0, 3, 6]), (3, 9, [0, 0, 3, 6]), (1, 2, list(range(9)))],
)
def test_prefetch_asks_early_and_plays_from_the_first_row(
    run, host, horizon, lead, steps, coroutine
):
    method = ramp(3, seen := [])

    async def awaited(self, observation):
        return method(self, observation)

    model = model_with(predict_chunk=awaited if coroutine else method)
    run(host(model), env := Clock(9), episodes=2, execution_horizon=horizon, prefetch_lead=lead)
    assert seen == steps * 2
    assert env.actions == [10 * t + k for t in steps for k in range(horizon)][:9] * 2


def test_prefetch_overlaps_the_env_and_shows_a_stack_each_step_once():
    stacks, asked, stepped = [], threading.Event(), threading.Event()

    def predict_chunk(self, observation):
        stacks.append(observation["cam"][:, 0, 0, 0].tolist())
        if len(stacks) == 2:
            asked.set()
            assert stepped.wait(10)
        return np.zeros((3, 1))

    class Overlapping(Camera):
        def step(self, action):
            assert asked.wait(10)
            stepped.set()
            return super().step(action)

    model = model_with(spec=STACK, predict_chunk=predict_chunk)
    result = model.run(Overlapping(6), execution_horizon=3, prefetch_lead=2)
    assert stacks == [[0, 0], [0, 0], [2, 3]]
    assert [row.count for row in result.telemetry if row.op == "model.predict"] == [2]


async def test_episodes_take_turns_on_a_model_that_keeps_its_own_state():
    model, envs = rlmesh.Model(Counter()), [Clock(5) for _ in range(3)]
    with pytest.warns(UserWarning, match="take turns.*context") as caught:
        results = await asyncio.gather(*(model.run_async(env, episodes=4) for env in envs))
    assert len(caught) == 1
    assert [env.actions for env in envs] == [[1, 2, 3, 4, 5] * 4] * 3
    assert outcomes(results[0]) == outcomes(results[2])


def test_one_caller_cannot_interleave_two_episodes_on_such_a_model():
    model = rlmesh.Model(Counter())
    with model.session(Clock(1)) as first, model.session(Clock()) as second:
        observation, _ = first.reset()
        with pytest.raises(RuntimeError, match="another episode open"):
            second.reset()
        first.step(first.predict(observation))
        assert second.predict(second.reset()[0]) == 1
        first.close()
        assert second.predict(observation) == 2


async def test_a_session_that_rests_after_its_episode_does_not_hold_the_turn():
    model, envs = rlmesh.Model(Counter()), [Clock(), Clock()]

    async def play(session):
        observation, _ = await session.reset_async()
        await asyncio.to_thread(eventually, lambda: len(warned))  # until the other wants the turn
        while not session.done:
            observation = (await session.step_async(await session.predict_async(observation)))[0]

    async with model.session(envs[0]) as first, model.session(envs[1]) as second:
        with pytest.warns(UserWarning, match="take turns") as warned:
            await asyncio.gather(play(first), play(second))
    assert [env.actions for env in envs] == [[1, 2, 3]] * 2


def test_a_subclass_may_use_any_attribute_name():
    class Policy(rlmesh.Model):
        def __init__(self):
            self._config = self._loaded = self._closed = self.ensemble = "mine"
            super().__init__()

        def load(self):
            self._policy = Counter()

        def predict_chunk(self, observation):
            return [[7]]

    Policy().run(env := Clock())
    assert env.actions == [7, 7, 7]


def test_what_would_be_ignored_is_refused():
    async def load(self):
        pass

    with pytest.raises(TypeError, match="reset"):
        type("Mixed", (Counter, rlmesh.Model), {})
    with pytest.raises(TypeError, match="load cannot be async"):
        model_with(load=load)


def test_an_exit_inside_an_async_predict_ends_only_that_run():
    async def predict(observation, context):
        return still(observation) if context["episode_seed"] else sys.exit(3)

    with pytest.raises(SystemExit):
        rlmesh.Model(predict).run(Clock())
    assert rlmesh.Model(predict).run(Clock(), seeds=[1]).total_steps == 3
