"""`run` and `run_async`, on local and served envs."""

import gc
import inspect
import types
import warnings
import weakref

import gymnasium as gym
import numpy as np
import pytest
from rigs import Camera, Clock, Watcher, factory_of, idle, outcomes, spec_of, still

import rlmesh
import rlmesh.adapters as adapt


def test_a_run_equals_a_plain_loop(run, place):
    env, expected = gym.make("CartPole-v1"), []
    for seed in (3, 1, 4):
        (observation, _), steps, done = env.reset(seed=seed), 0, False
        while not done:
            observation, _, terminated, truncated, _ = env.step(int(observation[3] > 0))
            steps, done = steps + 1, terminated or truncated
        expected.append((len(expected), seed, None, steps, steps, True, False, None))

    result = run(rlmesh.Model(lambda obs: int(obs[3] > 0)), place(env), seeds=[3, 1, 4])

    assert outcomes(result) == expected
    assert result.total_steps == 3 * result.mean_reward
    assert result.success_rate is None


@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({}, [None]),
        ({"episodes": 2}, [None, None]),
        ({"episodes": 0}, []),
        ({"seeds": []}, []),
        ({"seeds": iter([5, 6]), "episodes": 2, "base_seed": 1}, [5, 6]),
        ({"seeds": np.array([2**64 - 1, 2**63], np.uint64)}, [2**64 - 1, 2**63]),
    ],
)
def test_each_episode_gets_its_seed(options, seeds, serve):
    env = Clock()
    result = rlmesh.run(idle(), serve(env), **options)
    assert [e.seed for e in result.episodes] == seeds
    assert env.resets == [(seed, None) for seed in seeds]


def test_a_base_seed_gives_fixed_distinct_seeds():
    def seeds(base, count):
        return [
            e.seed for e in rlmesh.run(idle(), Clock(), base_seed=base, episodes=count).episodes
        ]

    assert seeds(7, 50)[:5] == seeds(7, 5)
    assert len({*seeds(7, 50), *seeds(8, 50), *seeds(-1, 50)}) == 150
    assert min(seeds(-1, 50)) >= 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [1], "episodes": 2}, "does not match"),
        ({"episodes": -1}, "episodes"),
        ({"seeds": [1.5]}, "seed must be an integer"),
        ({"seeds": [2**64]}, "below 2"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"max_episode_seconds": 0}, "max_episode_seconds"),
        ({"max_episode_seconds": float("nan")}, "max_episode_seconds"),
        ({"trial_index_base": -1}, "trial_index_base"),
        ({"prefetch_lead": -1}, "prefetch_lead"),
        ({"execution_horizon": 0}, "execution_horizon must be >= 1"),
        ({"execution_horizon": 1025}, "execution_horizon"),
        ({"success": "last"}, "success"),
        ({"request_timeout_seconds": -1}, "request_timeout_seconds"),
        ({"workflow_edition": "1999.01"}, "edition"),
    ],
)
def test_a_bad_argument_is_refused_before_any_reset(run, options, message):
    with pytest.raises(ValueError, match=message):
        run(idle(), env := Clock(), **options)
    assert env.resets == []


@pytest.mark.parametrize(
    ("model", "env", "options", "message"),
    [
        (still, Clock(), {}, r"rlmesh\.numpy\.Model\(fn\)"),
        (idle(), 5555, {}, "env must be"),
        (idle(), Clock, {}, "call it"),
        (idle(), Clock(), {"seeds": 5}, "seeds must be a list"),
        (idle(), Clock(), {"hooks": Watcher}, "RunHooks instance"),
        (idle(), Clock(), {"episode": 5}, "episode"),
    ],
)
def test_the_wrong_kind_of_argument_is_a_type_error(model, env, options, message):
    with pytest.raises(TypeError, match=message):
        rlmesh.run(model, env, **options)


def test_help_shows_every_keyword():
    assert {"model", "seeds", "cancel"} < set(inspect.signature(rlmesh.run).parameters)
    assert "seeds" not in inspect.signature(rlmesh.session).parameters


def test_trials_reach_only_an_env_that_asks_for_them(run, place):
    asking, silent = factory_of(Clock, reset_options=("trial_index",))().make(), Clock()
    for env, trials in ((asking, [100, 101]), (silent, [None, None])):
        result = run(idle(), place(env), episodes=2, trial_index_base=100)
        assert [e.trial for e in result.episodes] == trials
    assert [rlmesh.trial_index(options) for _, options in asking.resets] == [100, 101]
    assert [options for _, options in silent.resets] == [None, None]


@pytest.mark.parametrize(("cap", "ending"), [(2, (2, False, True)), (3, (3, True, False))])
def test_a_step_cap_truncates_unless_that_step_terminates(run, place, cap, ending):
    watcher = Watcher()
    [episode] = run(idle(), place(Clock(3)), max_episode_steps=cap, hooks=watcher).episodes
    assert (episode.steps, episode.terminated, episode.truncated) == ending
    assert (watcher.steps[-1].terminated, watcher.steps[-1].truncated) == ending[1:]


def test_an_endless_episode_ends_at_the_time_cap_or_the_default_step_cap():
    [timed] = rlmesh.run(idle(), Clock(10**9), max_episode_seconds=1e-9).episodes
    [counted] = rlmesh.run(idle(), Clock(10**9)).episodes
    assert (timed.steps, timed.truncated) == (1, True)
    assert (counted.steps, counted.truncated) == (100_000, True)


def test_random_sample_repeats_on_the_same_seeds_local_or_served(run, serve):
    local, served = Camera(), Camera()
    run(rlmesh.RANDOM_SAMPLE, local, seeds=[1, 2, 1])
    run(rlmesh.RANDOM_SAMPLE, serve(served), seeds=[1, 2, 1])
    assert local.actions == served.actions
    assert local.actions[:3] == local.actions[6:] != local.actions[3:6]


def test_what_a_run_made_is_closed_and_what_it_borrowed_is_not(run):
    log = []

    class Built(rlmesh.Model):
        predict = staticmethod(still)

        def close(self):
            log.append("closed")

    factory, env = factory_of(Clock, prepare=lambda self: log.append("prepared")), Clock()
    run(Built, factory, episodes=2, close_env=True)
    run(Built(), env)

    assert log == ["prepared", "closed"]
    assert [made.closes for made in factory.made] == [1]
    assert env.closes == 0
    run(Built(), env, close_env=True)
    assert env.closes == 1


def test_close_env_stops_a_server(run, serve):
    allowing, own = serve(Clock(), allow_remote_shutdown=True), serve(Clock())
    run(idle(), allowing.address, close_env=True)
    run(idle(), own.address, close_env=True)
    assert allowing.wait(10)
    assert not own.wait(0)
    run(idle(), own, close_env=True)
    assert own.wait(0)


def test_a_failure_keeps_the_finished_episodes_and_cleans_up_once(run, place):
    log = []

    def predict(observation, context):
        if context["episode_seed"] == 7 and observation[0] == 1:
            raise KeyError("boom")
        return still(observation)

    model = rlmesh.Model(
        predict, on_episode_end=lambda: log.append("ended"), on_close=lambda: log.append("closed")
    )
    with pytest.raises(KeyError, match="boom") as caught:
        run(model, place(Clock(2)), seeds=[5, 6, 7, 8], hooks=Watcher(log))

    assert [e.seed for e in caught.value.partial_result.episodes] == [5, 6]
    assert log[-5:] == ["start 2 7", "step 0", "ended", "done 2", "closed"]
    assert caught.value.__notes__ == [
        "predict was given obs: float32[1]",
        "in episode 2 (seed 7), at step 1",
    ]


def test_a_failure_in_closing_still_carries_every_episode(run):
    class Brittle(Clock):
        def close(self):
            raise OSError("cannot close")

    with pytest.raises(OSError, match="cannot close") as caught:
        run(idle(), factory_of(Brittle), episodes=3)
    assert caught.value.partial_result.num_episodes == 3


@pytest.mark.parametrize("kind", [StopIteration, KeyboardInterrupt, SystemExit])
def test_even_an_unusual_exception_keeps_its_type(kind):
    def predict(observation, context):
        if context["episode_seed"]:
            raise kind
        return still(observation)

    with pytest.raises(kind) as caught:
        rlmesh.run(rlmesh.Model(predict), Clock(), seeds=[0, 1])
    assert caught.value.partial_result.num_episodes == 1


@pytest.mark.parametrize(
    ("spec", "env", "message"),
    [
        (None, Camera, "has spec=None"),
        (spec_of(t=adapt.State("x/time")), Clock, "env contract carries no adapter tags"),
        (spec_of(p=adapt.State(adapt.EEF_POS)), Camera, "no usable counterpart.*x/time"),
    ],
)
def test_a_mismatch_of_tags_and_spec_fails_before_any_episode(run, place, spec, env, message):
    with pytest.raises(rlmesh.AdapterResolutionError, match=message):
        run(rlmesh.Model(still, spec=spec), place(made := env()))
    assert made.resets == []


def test_an_instruction_replaces_every_text_input(run, place):
    seen = []
    inputs = {"a": adapt.Text(adapt.INSTRUCTION), "b": adapt.Text("text/other", container="list")}
    model = rlmesh.Model(lambda obs: seen.append(obs) or [0], spec=spec_of(**inputs))
    run(model, place(env := Camera(1)), instruction="lift")
    assert seen == [{"a": "lift", "b": ["lift"]}]
    assert env.view["task"] == "wait"
    with pytest.warns(UserWarning, match="instruction= has no effect"):
        run(idle(), Clock(), instruction="lift")


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_an_adapted_action_takes_the_dtype_and_shape_of_the_box(dtype):
    env, watcher = Camera(1), Watcher()
    env.action_space = gym.spaces.Box(-5, 5, (1, 1), dtype)
    rlmesh.run(
        rlmesh.Model(lambda obs: [3], spec=spec_of(t=adapt.State("x/time"))), env, hooks=watcher
    )
    assert (watcher.steps[0].action.dtype, watcher.steps[0].action.tolist()) == (dtype, [[3]])


def test_a_chw_frame_in_an_hwc_space_is_an_error_with_both_shapes(run, place):
    env = Camera()
    env.view["cam"] = np.zeros((3, 4, 6), np.uint8)
    with pytest.raises((ValueError, RuntimeError), match=r"cam.*\(3, 4, 6\).*\(4, 6, 3\)"):
        run(idle(), place(env))


def test_repeating_a_seed_warns_only_if_the_env_ignores_it(place):
    class Unseeded(Clock):
        def reset(self, *, seed=None, options=None):
            return super().reset()[0] + len(self.resets), {}

    with pytest.warns(UserWarning, match="ignores its seed"):
        result = rlmesh.run(idle(), place(Unseeded()), seeds=[1, 2, 1])
    assert "ignores its seed" in result.advisories[0]
    assert rlmesh.run(idle(), place(Clock()), seeds=[1, 2, 1]).advisories == ()


def test_old_gym_envs_work(run, place):
    class Old:
        observation_space = type("Box", (), vars(Clock.observation_space) | {"shape": (1,)})()
        action_space = type("Discrete", (), {"n": 2})()

        def seed(self, seed):
            self.limit = seed

        def reset(self):
            self.t = 0
            return np.zeros(1, "f4")

        def step(self, action):
            self.t += 1
            info = {"TimeLimit.truncated": self.limit == 2}
            return np.zeros(1, "f4"), np.array([1.0]), self.t == self.limit, info

    result = run(rlmesh.RANDOM_SAMPLE, place(Old()), seeds=[2, 3])
    endings = [(e.reward, e.terminated, e.truncated) for e in result.episodes]
    assert endings == [(2, False, True), (3, True, False)]


def test_an_env_needs_no_spaces_here_but_is_told_if_it_cannot_be_seeded():
    env = types.SimpleNamespace(reset=lambda: (0, {}), step=lambda action: (0, 1, 1, 0, {}))
    with pytest.warns(UserWarning, match="cannot be seeded"):
        assert rlmesh.run(idle(), env, seeds=[1]).mean_reward == 1


def test_a_progress_bar_shows_on_request_and_not_in_a_pipe(capsys):
    rlmesh.run(idle(), Clock(flags=[True]), episodes=2)
    assert capsys.readouterr().err == ""
    rlmesh.run(idle(), Clock(flags=[True]), episodes=2, progress=True)
    assert "success 2/2" in capsys.readouterr().err


def test_a_warning_turned_into_an_error_loses_no_episode():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning) as caught:
            rlmesh.run(idle(), Clock(flags=[True, False]), episodes=2)
    assert caught.value.partial_result.num_episodes == 2


def test_a_local_run_imports_nothing_heavy(python):
    python("""
        import sys, rigs, rlmesh
        rlmesh.run(rigs.idle(), rigs.Camera())
        assert not {"grpc", "google.protobuf", "torch", "jax", "scipy", "ray"} & set(sys.modules)
    """)


def test_a_missing_build_says_so(python):
    done = python("""
        import sys
        sys.modules["rlmesh._core.tally"] = None
        try:
            import rlmesh
        except ImportError as error:
            print(error)
    """)
    assert "Failed to import _rlmesh native module" in done.stdout


def test_random_sample_does_not_draw_the_envs_own_numbers():
    class Guess(Clock):
        action_space = gym.spaces.Discrete(100)

        def reset(self, *, seed=None, options=None):
            self.secret = np.random.default_rng(seed).integers(100)
            return super().reset()

        def step(self, action):
            return *super().step(action)[:4], {"success": action == self.secret}

    assert rlmesh.run(rlmesh.RANDOM_SAMPLE, Guess(1), seeds=range(200)).success_rate < 0.1


@pytest.mark.parametrize("served", [False, True])
def test_two_sessions_cannot_scramble_one_env(serve, served):
    env = rlmesh.RemoteEnv(serve(Clock()).address) if served else Clock()
    with idle().session(env) as first, idle().session(env) as second:
        first.reset()
        second.reset()
        with pytest.raises(RuntimeError, match="another session has reset"):
            first.step([0])
        assert second.step([0])[0] == 1


def test_a_model_that_a_run_built_is_freed_without_a_collection():
    class Policy(rlmesh.Model):
        def load(self):
            built.append(weakref.ref(self))

        def predict(self, observation):
            return still(observation)

    built = []
    gc.disable()
    try:
        rlmesh.run(Policy, Clock())
        assert built[0]() is None
    finally:
        gc.enable()
