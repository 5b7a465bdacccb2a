"""Many envs in one run: served lanes, and Gymnasium's vector envs."""

import asyncio
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from marks import HAS_MODES, needs_modes
from rigs import (
    TAGS,
    Camera,
    Clock,
    Counter,
    Gated,
    Varied,
    Watcher,
    factory_of,
    idle,
    model_with,
    outcomes,
    remembering,
    same,
)

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._envs.builder import EnvBuilder

MODES = [pytest.param(mode, marks=needs_modes) for mode in ("NextStep", "SameStep", "Disabled")]


class Rolling(gym.vector.VectorEnv):
    """Restarts its lanes by itself, and knows no masks. Lane i's episodes last lengths[i]."""

    single_observation_space, single_action_space = Clock.observation_space, Clock.action_space

    def __init__(self, lengths, mode="NextStep"):
        self.lengths, self.num_envs, self.resets = np.array(lengths), len(lengths), 0
        self.metadata = {"autoreset_mode": mode}

    def reset(self, *, seed=None, options=None):
        self.t, self.resets = np.zeros(self.num_envs), self.resets + 1
        return self.t[:, None].astype("f4"), {}

    def step(self, actions):
        rolling = self.t == self.lengths
        self.t = np.where(rolling, 0, self.t + 1)
        ended = self.t == self.lengths
        infos = {"success": self.lengths > 2, "_success": ended}
        if self.metadata["autoreset_mode"] == "SameStep":
            infos = {"final_info": infos, "_final_info": ended}
            self.t[ended] = 0
        return self.t[:, None].astype("f4"), 0.5 * ~rolling, ended, np.zeros_like(ended), infos


def vector_of(make, count, mode="NextStep"):
    return SyncVectorEnv([make] * count, **({"autoreset_mode": mode} if HAS_MODES else {}))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seeds=st.lists(st.integers(0, 99), max_size=7, unique=True),
    pauses=st.lists(st.sampled_from([0, 0.0002, 0.002]), min_size=1, max_size=4),
    envs=st.sampled_from(["lanes", *["NextStep", "SameStep", "Disabled"] * HAS_MODES]),
    rules=st.fixed_dictionaries(
        {
            "execution_horizon": st.integers(1, 3),
            "prefetch_lead": st.integers(0, 2),
            "max_episode_steps": st.integers(2, 5),
        }
    ),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_episodes_do_not_depend_on_lanes_timing_or_placement(
    serve, seeds, pauses, envs, rules, flags
):
    batched, serve_env, serve_model, use_async = flags
    expected = remembering(False).run(Varied(), seeds=seeds, **rules)
    env = (
        [Varied(pause) for pause in pauses]
        if envs == "lanes"
        else vector_of(Varied, len(pauses), envs)
    )
    servers = [serve(env)] if serve_env or envs == "lanes" else []
    env, model = servers[0] if servers else env, remembering(batched)
    if serve_model:
        servers.append(serve(model))
        model = rlmesh.RemoteModel(servers[-1].address)

    if use_async:
        result = asyncio.run(model.run_async(env, seeds=seeds, **rules))
    else:
        result = model.run(env, seeds=seeds, **rules)

    assert outcomes(result) == outcomes(expected)
    for server in servers:
        server.shutdown()


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_each_trial_is_played_once_with_its_own_seed(run, serve, lanes):
    factory = factory_of(Varied, reset_options=("trial_index",))
    result = run(idle(), serve([factory().make() for _ in range(lanes)]), seeds=range(10, 16))
    resets = sorted(reset for env in factory.made for reset in env.resets)
    assert resets == [(10 + trial, {"trial_index": trial}) for trial in range(6)]
    assert [(e.index, e.seed, e.trial) for e in result.episodes] == [
        (i, 10 + i, i) for i in range(6)
    ]


@pytest.mark.parametrize("mode", MODES)
def test_trials_reach_the_lanes_of_a_vector_env(place, mode):
    factory = factory_of(Varied, reset_options=("trial_index",))
    rlmesh.run(idle(), place(vector_of(factory().make, 2, mode)), seeds=range(10, 15))
    resets = sorted(reset for env in factory.made for reset in env.resets if reset[0])
    assert resets == [(10 + trial, {"trial_index": trial}) for trial in range(5)]


def test_a_long_episode_is_waited_for_and_short_ones_are_not_favoured(run, serve):
    result = run(idle(), serve([Varied(), Varied()]), seeds=[0, 4, 5, 10])
    assert ([e.steps for e in result.episodes], result.success_rate) == ([1, 5, 1, 1], 0.25)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_every_autoreset_mode_gives_whole_episodes(run, place, mode, count):
    env, watcher = vector_of(lambda: Clock(flags=[False] * 3 + [True]), count, mode), Watcher()
    result = run(idle(), place(env), episodes=7, hooks=watcher)
    assert [(e.steps, e.reward, e.success) for e in result.episodes] == [(4, 2.0, True)] * 7
    assert {(e.step, e.observation.item(), e.info["t"]) for e in watcher.steps} == {
        (t, t, t + 1) for t in range(4)
    }


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_env_that_rolls_its_own_lanes_is_scored_by_starts(run, place, mode):
    env, watcher = Rolling([1, 9], mode), Watcher()
    result = run(idle(), place(env), episodes=4, hooks=watcher)

    assert outcomes(result) == [
        (i, None, None, steps, steps / 2, True, False, steps > 2)
        for i, steps in enumerate([1, 9, 1, 9])
    ]
    assert (len(watcher.steps), env.resets) == (20, 1)


@pytest.mark.parametrize(
    "option", [{"seeds": [1]}, {"max_episode_steps": 5}, {"trial_index_base": 1}, {"base_seed": 0}]
)
def test_such_an_env_cannot_take_seeds_or_caps(place, option):
    with pytest.raises(ValueError, match="need the runtime to own resets"):
        rlmesh.run(idle(), place(Rolling([1, 2])), **option)


def test_gymnasiums_own_numpy_vector_env_rolls():
    result = rlmesh.run(rlmesh.Model(lambda obs: 0), gym.make_vec("CartPole-v1", 4), episodes=20)
    assert all(8 <= e.steps == e.reward <= 12 for e in result.episodes)


def test_a_session_drives_one_env(place):
    with pytest.raises(ValueError, match="reports num_envs=2"):
        idle().session(place(vector_of(Clock, 2))).reset()
    with idle().session(place(vector_of(Clock, 1))) as session:
        assert same(session.reset()[0], np.zeros(1, "f4"))


def test_a_batch_method_gets_the_waiting_lanes_at_once(run):
    sizes = []

    def predict_batch(self, batch):
        sizes.append(len(batch))
        return batch

    run(model_with(predict_batch=predict_batch), vector_of(Clock, 4), episodes=6)
    assert sizes == [4, 4, 4, 2, 2, 2]


def test_a_stalled_lane_holds_no_other_up(run, serve, gate):
    class Opener(Watcher):
        def on_episode_end(self, result):
            if result.index == 5:
                gate.open()

    model = model_with(predict_batch=lambda self, batch: batch)
    assert (
        run(model, serve([Gated(gate), Gated(gate)]), seeds=range(6), hooks=Opener()).num_episodes
        == 6
    )


def test_lanes_overlap_each_on_a_thread_of_its_own(run, serve):
    meeting = threading.Barrier(3, timeout=20)

    class Meeting(Clock):
        def step(self, action):
            meeting.wait()
            return super().step(action)

    envs = [Meeting() for _ in range(3)]
    run(idle(), server := serve(envs), episodes=3)
    server.shutdown()
    assert sorted(len(env.threads) for env in envs) == [1, 1, 1]
    assert len(set.union(*(env.threads for env in envs))) == 3


def test_rendering_lanes_stay_on_the_thread_that_serves():
    envs = [Camera(), Camera()]
    server = rlmesh.EnvServer(envs, options=rlmesh.ServeOptions(allow_remote_shutdown=True))
    threading.Thread(target=lambda: idle().run(server.address, episodes=2, close_env=True)).start()
    server.serve()
    assert [(env.threads, len(env.actions)) for env in envs] == [({threading.get_ident()}, 3)] * 2


def test_a_policy_with_reset_gives_the_same_episodes_on_three_lanes(run, serve, host):
    expected = rlmesh.Model(Counter, spec=rlmesh.NO_ADAPTER).run(Varied(), seeds=range(6))
    model, lanes = (
        host(rlmesh.Model(Counter, spec=rlmesh.NO_ADAPTER)),
        serve([Varied() for _ in range(3)]),
    )
    with pytest.warns(UserWarning, match="context.*replicas=N") as caught:
        assert outcomes(run(model, lanes, seeds=range(6))) == outcomes(expected)
    assert len(caught) == 1


def test_replicas_let_such_a_policy_use_every_lane(run, serve):
    model, envs = rlmesh.Model(Counter, spec=rlmesh.NO_ADAPTER), [Varied() for _ in range(3)]
    expected, lanes = outcomes(model.run(Varied(), seeds=range(6))), serve(envs)
    assert outcomes(run(model, lanes, seeds=range(6), replicas=3)) == expected
    assert all(env.resets for env in envs)
    assert (
        outcomes(run(rlmesh.RemoteModel(serve(model, replicas=3).address), lanes, seeds=range(6)))
        == expected
    )
    with pytest.raises(ValueError, match="plain function"):
        run(idle(), lanes, replicas=3)


def test_one_lanes_failure_ends_the_run_and_every_open_episode(run, serve, gate):
    class Failing(Gated):
        def step(self, action):
            if self.seed == 3:
                raise KeyError("boom")
            return super().step(action)

    ended = []
    model = model_with(
        predict=lambda self, obs, context: obs,
        on_episode_end=lambda self, id: ended.append(id),
        stateless=True,
    )
    lanes = serve(EnvBuilder(factory_of(lambda: Failing(gate)), num_envs=2))
    with pytest.raises(rlmesh.EnvironmentException, match="boom") as caught:
        run(model, lanes, seeds=range(9))
    assert [e.seed for e in caught.value.partial_result.episodes] == [1, 2]
    assert caught.value.__notes__ == ["in episode 3 (seed 3), at step 0"]
    assert len(set(ended)) == len(ended) == 4


async def test_cancelling_stops_every_lane(serve, gate):
    server = serve([Gated(gate), Gated(gate)])
    task = asyncio.create_task(idle().run_async(server, seeds=[0, 0], hooks=(watcher := Watcher())))
    await gate.reached()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert watcher.log[-1] == "done 0"


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_remote_vector_env_equals_the_one_that_it_serves(serve, mode):
    local = vector_of(Varied, 3, mode)
    with rlmesh.RemoteVectorEnv(serve(vector_of(Varied, 3, mode)).address) as remote:
        assert isinstance(remote, gym.vector.VectorEnv)
        assert remote.metadata["autoreset_mode"] is gym.vector.AutoresetMode(mode)
        assert remote.action_space == local.action_space
        assert same(remote.reset(seed=1), local.reset(seed=1))
        for _ in range(5):
            actions = np.arange(3.0)[:, None]
            assert same(remote.step(actions), local.step(actions))


def test_served_lanes_as_a_vector_env(serve):
    envs = [Camera(steps, render_mode="rgb_array") for steps in (1, 3, 3)]
    with rlmesh.RemoteVectorEnv(serve(envs).address) as remote:
        remote.reset(seed=[5, None, 2**63])
        observation, rewards, terminated, _, infos = remote.step(np.zeros((3, 1)))
        assert (observation["task"], rewards.tolist()) == (("wait",) * 3, [0.5] * 3)
        assert same(infos, {"t": np.array([1, 1, 1]), "_t": np.ones(3, bool)})

        observation, infos = remote.reset(options={"reset_mask": terminated})
        assert (observation["t"].ravel().tolist(), infos["_t"].tolist()) == ([0, 1, 1], [1, 0, 0])
        assert [remote.render(env_index=lane).max() for lane in (0, 2)] == [100, 101]
    assert [env.resets[0][0] for env in envs] == [5, None, 2**63]


def test_the_wrong_kind_of_handle_or_list_is_refused(serve):
    with pytest.raises(ValueError, match=r"Endpoint .* serves 2 environments"):
        rlmesh.RemoteEnv(serve([Clock(), Clock()]).address)
    with pytest.raises(ValueError, match="use RemoteEnv"):
        rlmesh.RemoteVectorEnv(serve(Clock()).address)
    for lanes in ([], [Clock()] * 2, [Clock(), Camera()]):
        with pytest.raises(ValueError, match=r"non-empty|alike"):
            rlmesh.EnvServer(lanes)


@pytest.mark.parametrize("mode", [None, "sync", "async"])
def test_a_factory_serves_lanes_or_an_untagged_vector_env(spawn, mode):
    server = spawn(
        "rigs:Camera", "--num-envs", 2, *(["--vectorization-mode", mode] if mode else [])
    )
    with (
        rlmesh.RemoteVectorEnv(server.address) as first,
        rlmesh.RemoteVectorEnv(server.address) as second,
    ):
        first.reset()
        assert adapt.EnvTags.from_metadata(first.metadata) == (None if mode else TAGS)
        assert idle().run(second, episodes=3).total_steps == 9
        assert first.step(np.zeros((2, 1)))[0]["t"].tolist() == [[1], [1]]


@needs_modes
@pytest.mark.parametrize("count", [1, 2])
def test_an_async_vector_env_without_shared_memory_gives_whole_episodes(count):
    env = gym.vector.AsyncVectorEnv([Clock] * count, shared_memory=False, context="spawn")
    result = idle().run(env, episodes=4, close_env=True)
    assert [(e.steps, e.reward) for e in result.episodes] == [(3, 1.5)] * 4


@needs_modes
def test_a_wrapper_with_a_reset_of_its_own_is_not_trusted_with_a_mask():
    watcher, env = Watcher(), gym.wrappers.vector.RecordEpisodeStatistics(vector_of(Clock, 2))
    idle().run(env, episodes=5, hooks=watcher)
    assert [e.info["episode"]["l"] for e in watcher.steps if e.terminated] == [3] * 5
    with pytest.raises(ValueError, match="wrap its envs instead"):
        idle().run(env, seeds=[1])


def test_an_env_that_restarts_within_the_step_without_saying_so_loses_no_step():
    class Undeclared(Rolling):
        def step(self, actions):
            self.metadata = {"autoreset_mode": "SameStep"}
            *outcome, infos = super().step(actions)
            return *outcome, infos | {"final_observation": outcome[0]}

    assert [e.steps for e in idle().run(Undeclared([4, 4]), episodes=5).episodes] == [4] * 5


@needs_modes
def test_a_policy_may_answer_every_lane_in_one_buffer(run, host):
    buffer = np.zeros(1, np.float32)

    def predict(observation, context):
        buffer[0] = context["episode_seed"]
        return buffer

    result = run(
        host(rlmesh.Model(predict, spec=rlmesh.NO_ADAPTER)), vector_of(Varied, 3), seeds=[1, 2, 3]
    )
    assert [e.reward for e in result.episodes] == [2, 6, 12]


def test_a_partial_reset_does_not_return_the_callers_own_edits(serve):
    with rlmesh.RemoteVectorEnv(serve([Clock(), Clock()]).address) as remote:
        remote.reset()
        remote.step(np.zeros((2, 1)))[0][...] = 99
        assert remote.reset(options={"reset_mask": [True, False]})[0].tolist() == [[0], [1]]
