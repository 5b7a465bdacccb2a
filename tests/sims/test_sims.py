"""Real simulators: every way of running one equals a plain loop, bit for bit."""

import asyncio
import gc
import runpy
from pathlib import Path

import numpy as np
import pytest
from films import frames_of
from rigs import Watcher, fingerprint

import rlmesh
from rlmesh.adapters import IMAGE_PRIMARY

pytestmark = pytest.mark.filterwarnings("ignore:.*out of bounds", "ignore::DeprecationWarning")

HERE = Path(__file__).parent
FETCH = HERE.parents[1] / "examples" / "fetch"
SEEDS = [11, 0, 7]


def gymnasium_loop(env, policy):
    for seed in SEEDS:
        observation, _ = env.reset(seed=seed)
        steps, total, done = 0, 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            steps, total, done = steps + 1, total + float(reward), terminated or truncated
        yield steps, total, terminated


def dm_loop(env, policy):
    for seed in SEEDS:
        env.task.random.seed(seed)
        timestep, steps, total = env.reset(), 0, 0.0
        while not timestep.last():
            timestep = env.step(policy(timestep.observation))
            steps, total = steps + 1, total + timestep.reward
        yield steps, total, timestep.discount == 0


@pytest.mark.parametrize(
    ("name", "loop"),
    [("pong", gymnasium_loop), ("minigrid_task", gymnasium_loop), ("dm_reacher", dm_loop)],
)
def test_every_way_of_running_equals_a_plain_loop(name, loop, spawn):
    module = runpy.run_path(str(HERE / f"{name}.py"))
    address = spawn(HERE / f"{name}.py").address

    def outcome(play):
        seen = []

        def policy(observation):
            seen.append(fingerprint(observation))
            return module["policy"](observation)

        return list(play(policy)), seen

    def rows(result):
        return [(e.steps, e.reward, e.terminated) for e in result.episodes]

    def by_run(env):
        return lambda policy: rows(rlmesh.Model(policy).run(env, seeds=SEEDS))

    def by_run_async(env):
        return lambda policy: rows(asyncio.run(rlmesh.Model(policy).run_async(env, seeds=SEEDS)))

    expected = outcome(lambda policy: loop(module["make_env"](), policy))
    assert len(set(expected[1])) > 3
    for way in (by_run, by_run_async):
        assert outcome(way(module["make_env"]())) == expected
        assert outcome(way(address)) == expected
    with rlmesh.RemoteEnv(address) as env:
        assert outcome(lambda policy: gymnasium_loop(env, policy)) == expected


def test_the_door_open_expert_scores_about_92_percent_under_meta_worlds_own_rule(spawn):
    module = runpy.run_path(str(HERE / "door_open.py"))
    model = rlmesh.Model(module["policy"])

    local = model.run(module["DoorOpen"], episodes=50, max_episode_steps=200)
    served = model.run(spawn(HERE / "door_open.py").address, episodes=5, max_episode_steps=200)

    assert local.success_rule == served.success_rule == "any"
    assert local.success_rate >= 0.88
    assert [e.reward for e in served.episodes] == [e.reward for e in local.episodes[:5]]


@pytest.fixture(scope="module")
def fetch():
    return runpy.run_path(str(FETCH / "env.py"))["PickAndPlace"]


@pytest.fixture(scope="module")
def picker():
    return runpy.run_path(str(FETCH / "policy.py"))["Picker"]


@pytest.fixture
def built(fetch):
    """An env that the caller has built, and already rendered, on this thread."""
    gc.collect()
    env = fetch().make()
    env.reset(seed=0)
    yield env
    env.close()
    del env
    gc.collect()


def frames(run, model, env):
    watcher = Watcher()
    run(model, env, seeds=[3], max_episode_steps=3, hooks=watcher)
    return np.stack([event.read(IMAGE_PRIMARY) for event in watcher.steps])


def test_frames_equal_a_plain_loops_wherever_the_env_lives(run, fetch, picker, built, spawn, serve):
    watcher = Watcher()
    rlmesh.run(picker, built, seeds=[3], max_episode_steps=2, hooks=watcher)
    expected = [built.reset(seed=3)[0]["camera"]]
    expected += [built.step(event.action)[0]["camera"] for event in watcher.steps]
    assert 100 < np.mean(expected) < 200

    for env in (built, spawn(FETCH / "env.py").address, serve(fetch).address):
        for _ in range(2):
            np.testing.assert_array_equal(frames(run, picker, env), expected)


def test_a_factorys_frames_are_right_run_after_run(run, fetch, picker):
    class Collector(Watcher):
        def on_step(self, event):
            gc.collect()  # an earlier run's renderer must not take this one's buffers with it
            super().on_step(event)

    means = []
    for _ in range(3):
        run(picker, fetch, seeds=[3], max_episode_steps=3, hooks=(watcher := Collector()))
        means.append([event.observation["camera"].mean() for event in watcher.steps])
    assert means[0] == means[1] == means[2]
    assert min(means[0]) > 100


def test_start_refuses_an_env_whose_opengl_context_is_on_this_thread(built):
    server = rlmesh.EnvServer(built, close_env_on_shutdown=False)
    with server, pytest.raises(RuntimeError, match=r"serve\(\).*EnvFactory"):
        server.start()


def test_the_fetch_example_solves_its_task(spawn, cli):
    address = spawn(FETCH / "env.py").address
    done = cli("run", FETCH / "policy.py", address, "--seeds", "0..4")
    assert "100.0% (5/5, rule: final)" in done.stdout


def test_a_factorys_run_does_not_blind_an_env_that_the_caller_holds(fetch, picker, built):
    before = frames(rlmesh.run, picker, built)
    np.testing.assert_array_equal(frames(rlmesh.run, picker, fetch), before)
    np.testing.assert_array_equal(frames(rlmesh.run, picker, built), before)


async def test_black_frames_from_the_wrong_thread_are_an_error(picker, built):
    with pytest.raises(RuntimeError, match="frames are black"):
        await asyncio.to_thread(rlmesh.run, picker, built)


@pytest.mark.parametrize("way", ["local", "served", "workers"])
def test_a_recorded_mujoco_video_has_no_black_frame(way, run, spawn, tmp_path):
    env = spawn(FETCH / "env.py").address if way == "served" else str(FETCH / "env.py")
    model, workers = runpy.run_path(str(FETCH / "policy.py"))["Picker"], 1 + (way == "workers")

    run(
        model,
        env,
        seeds=[0, 1],
        max_episode_steps=8,
        workers=workers,
        video="all",
        out=tmp_path / "out",
    )

    videos = [frames_of(path) for path in tmp_path.glob("out/videos/*/*.mp4")]
    assert [len(video) for video in videos] == [8] * 4
    assert min(frame.mean() for video in videos for frame in video) > 50
