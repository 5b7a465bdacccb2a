"""A local env's values are checked as a served one's are, and are never shared with the model."""

import collections
import dataclasses
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from rigs import Camera, Clock, factory_of, idle

import rlmesh
from rlmesh._envs.env import Env
from rlmesh._remote.wire.space_codec import write_contract

REFUSED = (ValueError, rlmesh.EnvironmentException)


def playing(action):
    return rlmesh.Model(lambda observation: action, spec=rlmesh.NO_ADAPTER)


def ending_with(**changes):
    """A Clock whose steps have these items replaced."""

    class Changed(Clock):
        def step(self, action):
            names = ("observation", "reward", "terminated", "truncated", "info")
            return tuple((dict(zip(names, super().step(action), strict=True)) | changes).values())

    return Changed()


def pair_of(make):
    return gym.vector.SyncVectorEnv([make] * 2, copy=False)


class Bounded(Clock):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("arrange", [lambda make: make(), pair_of], ids=["single", "vector"])
@pytest.mark.parametrize(
    ("action", "fault"),
    [(np.zeros((1, 1), "f4"), "has shape"), ([np.nan], "holds NaN"), (["a"], "must hold numbers")],
)
def test_a_malformed_action_is_refused(run, place, arrange, action, fault):
    with pytest.raises(ValueError, match=f"action {fault}"):
        run(playing(action), place(arrange(Clock)))


@pytest.mark.parametrize("action", [2, np.int64(-1), 0.5, np.array([1])])
def test_a_choice_that_the_space_lacks_is_refused(place, action):
    with pytest.raises(ValueError, match="action"):
        rlmesh.run(playing(action), place(gym.make("CartPole-v1")))


@pytest.mark.parametrize("observation", [np.zeros(2, "f4"), {"t": 0}])
def test_an_observation_that_goes_wrong_after_the_reset_is_refused(run, place, observation):
    with pytest.raises(REFUSED, match="observation"):
        run(idle(), place(ending_with(observation=observation)))


@pytest.mark.parametrize("arrange", [lambda make: make(), pair_of], ids=["single", "vector"])
def test_values_out_of_bounds_give_the_advisories_of_a_served_env(run, serve, arrange):
    with pytest.warns(UserWarning, match="out of bounds"):
        local, served = (
            run(playing(np.float64([3])), env, episodes=2).advisories
            for env in (arrange(Bounded), serve(arrange(Bounded)).address)
        )
    assert local == served
    assert [advisory.split()[0] for advisory in local] == ["action", "observation"]


def test_a_nan_action_is_refused_after_one_that_was_only_out_of_bounds():
    actions = iter(np.float32([[3], [np.nan]]))
    with pytest.warns(UserWarning, match="bounds"), pytest.raises(ValueError, match="NaN"):
        rlmesh.run(rlmesh.Model(lambda observation: next(actions)), Bounded())


@pytest.mark.parametrize("env", [Bounded, lambda: ending_with(reward=np.nan)])
def test_the_strict_policy_refuses_a_local_envs_lesser_faults(monkeypatch, env):
    monkeypatch.setenv("RLMESH_VALIDATION_POLICY", "strict")
    with pytest.raises(ValueError, match="RLMESH_VALIDATION_POLICY=strict"):
        rlmesh.run(idle(), env())


def test_the_policy_off_is_silent(monkeypatch):
    monkeypatch.setenv("RLMESH_VALIDATION_POLICY", "off")
    assert rlmesh.run(idle(), Bounded()).advisories == ()


def test_a_session_goes_on_after_a_refused_action(place):
    with idle().session(place(Clock())) as session:
        session.reset()
        with pytest.raises(ValueError, match="shape"):
            session.step(np.zeros(3))
        assert session.step(np.zeros(1))[0] == 1


@dataclasses.dataclass(frozen=True)
class Holder:
    item: object


SHAPES = {
    "itself": (lambda buffer: buffer, lambda seen: seen),
    "view": (lambda buffer: buffer[::-1][:1], lambda seen: seen),
    "memoryview": (lambda buffer: np.asarray(memoryview(buffer)), lambda seen: seen),
    "nested": (lambda buffer: {"a": ([buffer],)}, lambda seen: seen["a"][0][0]),
    "ordered": (lambda buffer: collections.OrderedDict(a=buffer), lambda seen: seen["a"]),
    "objects": (lambda buffer: np.array([buffer, None], object), lambda seen: seen[0]),
    "dataclass": (Holder, lambda seen: seen.item),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_never_sees_an_observation_or_an_info_change(run, shape):
    (wrap, unwrap), buffer, info, kept = SHAPES[shape], np.zeros(1), {}, []

    def step(action):
        buffer[0] += 1
        info["t"] = wrap(buffer)
        return wrap(buffer), 0, buffer[0] == 3, False, info

    def predict(observation, context):
        kept.append((observation, context["info"]))

    env = types.SimpleNamespace(reset=lambda: (wrap(buffer), {"t": wrap(buffer)}), step=step)
    run(rlmesh.Model(predict), env)
    assert [(unwrap(a)[0], unwrap(b["t"])[0]) for a, b in kept] == [(0, 0), (1, 1), (2, 2)]


def test_nor_does_it_when_a_dict_or_a_batch_is_reused(run):
    kept = []
    model = rlmesh.Model(lambda seen: kept.append(seen) or [0], spec=rlmesh.NO_ADAPTER)
    run(model, Camera())
    assert [observation["cam"].max() for observation in kept] == [0, 1, 2]
    kept.clear()
    run(model, pair_of(Clock), episodes=2)
    assert [observation[0] for observation in kept] == [0, 0, 1, 1, 2, 2]


def test_a_frame_that_the_env_does_not_keep_is_not_copied():
    made, seen = [], []

    class Fresh(Camera):
        def observe(self):
            frame = np.zeros((4, 6, 3), np.uint8)[::-1]
            made.append(frame.ctypes.data)
            return self.view | {"cam": frame}

    def predict(observation):
        seen.append(observation["cam"].ctypes.data)
        return [0]

    rlmesh.run(rlmesh.Model(predict, spec=rlmesh.NO_ADAPTER), Fresh())
    assert seen == made[:3]


def test_an_env_that_writes_to_its_action_leaves_the_models_array_alone(run):
    class Scaling(Clock):
        def step(self, action):
            action *= 2
            return super().step(action)

    run(playing(np.float32([1])), env := Scaling())
    assert env.actions == [2, 2, 2]


@pytest.mark.parametrize("name", ["terminated", "truncated"])
@pytest.mark.parametrize("flag", [{"left": False}, [False, False], np.zeros(2), "False", 0.5, None])
def test_an_ending_must_be_one_truth_value(place, name, flag):
    with pytest.raises(REFUSED, match=f"{name} must be one truth value"):
        rlmesh.run(idle(), place(ending_with(**{name: flag})))


@pytest.mark.parametrize("flag", [0, np.False_, np.zeros((1, 1)), [False]])
def test_any_spelling_of_false_lets_the_episode_go_on(place, flag):
    assert rlmesh.run(idle(), place(ending_with(truncated=flag))).total_steps == 3


def test_old_gyms_done_must_be_one_truth_value():
    env = types.SimpleNamespace(reset=lambda: 0, step=lambda action: (0, 1, {"left": False}, {}))
    with pytest.raises(ValueError, match="one truth value"):
        rlmesh.run(idle(), env)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("flags", [{"left": False}, np.zeros((2, 2), bool), [0.5, 0.5]])
def test_a_vector_env_needs_one_truth_value_for_each_lane(place, count, flags):
    class Changed(gym.vector.VectorWrapper):
        def step(self, actions):
            batch, rewards, _, truncated, infos = self.env.step(actions)
            return batch, rewards, flags, truncated, infos

    with pytest.raises(REFUSED, match="terminated must hold one truth value"):
        rlmesh.run(idle(), place(Changed(gym.vector.SyncVectorEnv([Clock] * count))))


def recorded():
    return gym.wrappers.RecordEpisodeStatistics(Clock(4))


@pytest.mark.parametrize("arrange", [lambda make: make(), pair_of], ids=["single", "vector"])
@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda env: gym.wrappers.ClipReward(env, 0, 0.25), "a reward of 2 where 1 was counted"),
        (lambda env: gym.wrappers.MaxAndSkipObservation(env, 2), "4 steps where 2 were counted"),
    ],
)
def test_the_envs_own_account_of_an_episode_is_compared_with_ours(place, arrange, wrap, words):
    with pytest.warns(UserWarning, match=words):
        result = rlmesh.run(idle(), place(arrange(lambda: wrap(recorded()))), episodes=3)
    assert len(result.advisories) == 1
    assert rlmesh.run(idle(), place(arrange(recorded)), episodes=3).advisories == ()


def test_an_episode_number_in_the_info_is_no_account():
    assert rlmesh.run(idle(), ending_with(info={"episode": 7})).advisories == ()


@pytest.mark.parametrize("flag", [0.25, 2, -1, np.nan, "yes", {"a": True}, np.ones(2, bool)])
def test_a_success_flag_that_is_neither_true_nor_false_is_an_error(run, place, flag):
    with pytest.raises(ValueError, match=r"info\['is_success'\].*success=lambda"):
        run(idle(), place(Clock(flags=[flag, True])))


@pytest.mark.parametrize("kind", [bool, int, float, np.bool_, np.uint8, np.atleast_2d])
def test_any_spelling_of_a_verdict_counts(place, kind):
    for flag in (False, True):
        assert rlmesh.run(idle(), place(Clock(flags=[kind(flag)]))).success_rate == flag
        answered = rlmesh.run(idle(), Clock(), success=lambda info, result, f=flag: kind(f))
        assert answered.episodes[0].success is flag


def test_a_partial_score_can_be_judged_by_a_function(run, place):
    result = run(
        idle(),
        place(Clock(flags=[0.25, 0.75])),
        success=lambda info, result: info["is_success"] > 0.5,
        stop_on_success=True,
    )
    assert (result.success_rate, result.total_steps) == (1, 2)


async def later(info, result):
    return False


@pytest.mark.parametrize(
    ("rule", "fix"), [(lambda info, result: result.reward, "threshold"), (later, "async")]
)
def test_a_success_function_must_answer_true_or_false(run, rule, fix):
    with pytest.raises(ValueError, match=f"success function.*{fix}"):
        run(idle(), Clock(), success=rule)


def test_none_is_no_verdict():
    assert rlmesh.run(idle(), Clock(flags=[None])).success_rate is None
    assert rlmesh.run(idle(), Clock(), success=lambda info, result: None).success_rate is None


def test_a_bad_flag_can_be_recorded_as_its_episodes_error():
    result = rlmesh.run(idle(), Clock(flags=[np.nan]), episodes=2, on_error="record")
    assert (result.num_errors, result.success_rate) == (2, None)


class Unseedable(Clock):
    def reset(self):
        return super().reset()


def test_a_result_lists_no_seed_or_trial_that_the_env_did_not_get(run, place):
    with pytest.warns(UserWarning, match="cannot be seeded"):
        result = run(idle(), place(Unseedable()), seeds=[5, 6])
    assert [(episode.seed, episode.trial) for episode in result.episodes] == [(None, None)] * 2
    assert "cannot be seeded" in result.advisories[0]


@pytest.mark.parametrize("through", ["workers", "lanes", "wrapper"])
def test_nor_does_it_from_further_away(serve, write, through):
    source = (
        "from rigs import Clock\nclass make_env(Clock):\n  def reset(self): return super().reset()"
    )
    if through == "workers":
        env = str(write(source))
    elif through == "lanes":
        env = serve([Unseedable(), Unseedable()]).address
    else:
        env = gym.Wrapper(rlmesh.RemoteEnv(serve(factory_of(Unseedable)).address))
    with pytest.warns(UserWarning, match="cannot be seeded"):
        result = rlmesh.run(idle(), env, seeds=[5, 6], workers=1 + (through == "workers"))
    assert [episode.seed for episode in result.episodes] == [None, None]


def test_other_implementations_get_the_same_contract_for_an_unseedable_env():
    one, other = (write_contract(Env(env()).contract, exact=False) for env in (Clock, Unseedable))
    assert one.SerializeToString() == other.SerializeToString()
