"""Videos, the Recorder's bundle, and replaying an episode."""

import asyncio
import json
import shutil
import time
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from crew import Stepper, StopAfter, Walk, eventually, fail_if_told
from films import BLUE, RED, Flipped, Set, frames_of, looks, make_env
from marks import needs_modes
from rigs import Clock, Gate, idle, outcomes

import rlmesh
from rlmesh._watch.video_writer import VideoWriter

NAMES = {"model": "pi/0", "env": "set"}


@pytest.fixture
def recorder():
    with rlmesh.Recorder(result_set_id="one", fps=10) as recorder:
        yield recorder


@pytest.mark.parametrize(
    "way", ["local", "served", "lanes", pytest.param("vector", marks=needs_modes), "workers"]
)
def test_each_episode_has_its_own_frames_from_every_camera(way, run, recorder, serve, tmp_path):
    env = {
        "local": Set,
        "served": lambda: serve(Set()),
        "lanes": lambda: serve([Set(), Set()]),
        "vector": lambda: gym.vector.SyncVectorEnv([Set] * 2),
        "workers": lambda: make_env,
    }[way]()

    result = run(
        Flipped,
        env,
        seeds=range(3),
        workers=1 + (way == "workers"),
        hooks=recorder.capture(**NAMES),
    )

    assert outcomes(result) == outcomes(rlmesh.run(Flipped, Set(), seeds=range(3)))
    folder = recorder.export(tmp_path / "bundle")
    for episode in json.loads((folder / "result.json").read_text())["workloads"][0]["episodes"]:
        videos = {media["camera"]: frames_of(folder / media["path"]) for media in episode["media"]}
        render, front, wrist = videos.values()
        assert (
            [media["frameCount"] for media in episode["media"]]
            == [len(v) for v in videos.values()]
            == [5] * 3
        )
        assert looks(render[:, 5, 5], (30, 200 - 20 * episode["seed"], 30))
        assert looks(front[:, 5, 5], RED)
        assert looks(front[:, 40, 5], BLUE)
        assert looks(wrist[:, 31, 33, 0], [0, 51, 102, 153, 204])
    assert episode["media"][1] == {
        "camera": "image/primary",
        "kind": "video",
        "path": "media/w000-pi_0/set/ep00002/image_primary.mp4",
        "format": "mp4",
        "frameCount": 5,
        "width": 64,
        "height": 48,
        "fps": 10,
    }


def test_failures_alone_are_kept_and_episodes_are_numbered_on(recorder, tmp_path):
    hooks = recorder.capture(**NAMES, cameras=["render"], keep="failures")

    for _ in range(2):
        rlmesh.run(Flipped, Set(), seeds=range(2), hooks=hooks)

    (workload,) = recorder.workloads
    assert [(e.index, len(e.media)) for e in workload.episodes] == [(0, 0), (1, 1), (2, 0), (3, 1)]
    with zipfile.ZipFile(recorder.export(tmp_path / "bundle.zip")) as bundle:
        assert [item.compress_type for item in bundle.infolist()[1:]] == [zipfile.ZIP_STORED] * 2


def test_a_finished_run_is_added_without_media(recorder):
    result = rlmesh.run(Flipped, Set(), seeds=range(2))
    recorder.add(result, **NAMES, config={"n": np.int8(1)})
    excluded = recorder.add(result, **NAMES, task="warm-up", included_in_metrics=False)

    document = recorder.to_dict(recorded_at="2020-01-01T00:00:00Z")

    workload = document.pop("workloads")[0]
    assert document == {
        "schema": "rlmesh.result.v1",
        "resultSetId": "one",
        "recordedAt": "2020-01-01T00:00:00Z",
    }
    assert workload.pop("episodes")[0] == {
        "index": 0,
        "seed": 0,
        "steps": 5,
        "reward": 2.5,
        "terminated": True,
        "truncated": False,
        "success": True,
        "durationS": result.episodes[0].duration_s,
        "includedInMetrics": True,
    }
    metrics = {"meanReward": 2.5, "successRate": 0.5, "totalSteps": 10}
    assert workload == NAMES | {
        "task": "set",
        "config": {"n": 1},
        "numEpisodes": 2,
        "metrics": metrics,
    }
    assert (excluded.mean_reward, excluded.success_rate, excluded.total_steps) == (0, None, 10)


def test_a_run_of_errors_has_no_mean_reward(recorder):
    result = rlmesh.run(rlmesh.Model(lambda observation: 1 / 0), Clock(), on_error="record")
    assert recorder.add(result, **NAMES).mean_reward is None


def test_the_hooks_may_be_called_by_hand(recorder):
    with rlmesh.session(Flipped, Set()) as session:
        hooks, (observation, _) = recorder.capture(**NAMES, session=session), session.reset()
        hooks.on_episode_start(episode=0, seed=None)
        read = lambda item: session.read(observation, item)  # noqa: E731
        hooks.on_step(
            rlmesh.StepEvent(0, None, 0, observation, 0, 0.0, True, False, {}, 0, 0, read)
        )
        hooks.on_episode_end(rlmesh.EpisodeResult(0, None, 1, 0.0, True, False))

    assert [media.frame_count for media in recorder.workloads[0].episodes[0].media] == [1] * 3


def test_higher_quality_gives_larger_files(tmp_path):
    def size(quality):
        env, noise = Set(), np.random.default_rng(0)
        env.render = lambda: noise.integers(0, 255, (32, 32, 3), np.uint8)
        with rlmesh.Recorder(quality=quality) as recorder:
            rlmesh.run(Flipped, env, hooks=recorder.capture(**NAMES, cameras=["render"]))
            return recorder.export(tmp_path / "bundle", archive="zip").stat().st_size

    assert size(1) < size(60) < size(100)
    for bad in ({"fps": 0}, {"fps": 1.5}, {"quality": 101}, {"quality": True}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            rlmesh.Recorder(**bad)


async def test_a_slow_encoder_holds_up_its_lane_and_not_the_loop(recorder, monkeypatch):
    gate, add, env = Gate(), VideoWriter.add, Set(steps=500)
    monkeypatch.setattr(VideoWriter, "add", lambda writer, image: (gate.hold(), add(writer, image)))
    hooks = recorder.capture(**NAMES, cameras=["render"])
    playing = asyncio.create_task(rlmesh.run_async(Flipped, env, hooks=hooks))

    await asyncio.to_thread(eventually, lambda: getattr(env, "t", 0) >= 9)
    await asyncio.wait([playing], timeout=0.1)
    assert env.t == 9
    gate.open()

    assert (await playing).total_steps == recorder.workloads[0].episodes[0].media[0].frame_count


def test_a_failed_read_or_encoder_costs_only_its_frames(recorder):
    class Faulty(Set):
        def render(self):
            return 1 / 0 if self.t == 2 else np.zeros((2, 40_000 if self.seed else 8, 3), "u1")

    with pytest.warns(UserWarning, match="skipped|no longer recorded") as warned:
        rlmesh.run(Flipped, Faulty(), seeds=[0, 1, 0], hooks=recorder.capture(**NAMES))

    counts = [[media.frame_count for media in e.media] for e in recorder.workloads[0].episodes]
    assert (counts, len(warned)) == ([[4, 5, 5], [5, 5], [5, 5]], 2)


def test_an_env_with_no_frames_says_so(recorder, cli):
    with pytest.warns(UserWarning, match="the env has no frames"):
        rlmesh.run(idle(), Clock(), hooks=recorder.capture(**NAMES))

    assert recorder.workloads[0].num_episodes == 1
    assert "no frames" in cli("run", "random", "CartPole-v1", "--video", "all", status=1).stderr


def test_a_video_named_in_info_is_copied_only_from_the_working_directory(
    recorder, tmp_path, monkeypatch
):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    (home / "own.webm").write_text("mine")
    (tmp_path / "secret").write_text("hush")
    (home / "link.mp4").symlink_to(tmp_path / "secret")
    named = ["own.webm", "../secret", "link.mp4", "https://example.org/a.mp4", "."]

    class Naming(Clock):
        def step(self, action):
            return *super().step(action)[:4], {"video_url": named[self.seed]}

    with pytest.warns(UserWarning, match="not a readable local file"):
        rlmesh.run(idle(), Naming(), seeds=range(5), hooks=recorder.capture(**NAMES, cameras=[]))

    copied = [path for path in (recorder.export("bundle") / "media").rglob("*") if path.is_file()]
    assert [(path.name, path.read_text()) for path in copied] == [("video_url.webm", "mine")]


def test_an_export_clears_its_own_stale_media_and_nobody_elses(recorder, tmp_path):
    rlmesh.run(Flipped, Set(), hooks=recorder.capture(**NAMES))
    folder = recorder.export(tmp_path / "bundle")
    (tmp_path / "theirs" / "media").mkdir(parents=True)

    for place, message in [
        (folder / "result.json", "not a directory"),
        (tmp_path / "theirs", "not an rlmesh bundle"),
    ]:
        with pytest.raises(FileExistsError, match=message):
            recorder.export(place)
    with pytest.raises(ValueError, match="archive"):
        recorder.export(folder, archive="tar")
    assert [path.name for path in rlmesh.Recorder().export(folder).iterdir()] == ["result.json"]
    recorder.close()
    with pytest.raises(RuntimeError, match="closed"):
        recorder.export(folder)


def test_a_retried_episode_has_the_video_of_its_last_attempt(tmp_path, faults):
    class Crashing(Set):
        def step(self, action):
            fail_if_told(self.seed) if self.t == 3 else None
            return super().step(action)

    (faults / "1").write_text("SIGKILL")

    suite = rlmesh.run_suite(
        Flipped,
        {"set": lambda: Crashing()},
        seeds=range(4),
        workers=2,
        retries=1,
        video="failures",
        out=tmp_path / "out",
    )

    assert suite["set"].episodes[1].attempts == 2
    videos = sorted((tmp_path / "out" / "set" / "videos").glob("*/render*"))
    assert [(path.parent.name, len(frames_of(path))) for path in videos] == [
        ("ep00001", 5),
        ("ep00003", 5),
    ]


def test_replay_says_whether_an_episode_reproduces(cli, write, tmp_path):
    model = write(
        "import numpy as np\ndef policy(observation): return observation[1:]", "policy.py"
    )
    flags = "--env-kwargs", '{"goal": 1}', "--max-episode-steps", 4, "--success", "any"
    cli("run", "policy.py", "crew:Walks", "--seeds", "5..9", *flags, "--out", "out")

    assert "Episode 3 reproduced" in cli("replay", "out", "--episode", 3).stdout
    assert "no episode 5" in cli("replay", "out", "--episode", 5, status=2).stderr
    shutil.copytree(tmp_path / "out", tmp_path / "from a colleague")
    assert "--model and --env" in cli("replay", "from a colleague", "--episode", 3, status=2).stderr
    model.write_text(model.read_text() + " * 2")
    said = cli("replay", "out", "--episode", 3, status=1).stdout
    assert "did not reproduce: reward was" in said
    assert "model.source_digest" in said


def test_replay_finds_a_suites_task_and_takes_targets_for_a_run_from_python(cli, tmp_path):
    cli("suite", "crew:Stepper", "crew:Walks", "--seeds", "0..9", "--out", "suite")
    rlmesh.run(Stepper, Walk(), seeds=[3], out=tmp_path / "run")

    assert "success False" in cli("replay", "suite", "--task", "far", "--episode", 0).stdout
    assert "success True" in cli("replay", "suite/near", "--episode", 0).stdout
    cli("replay", "run", "--episode", 0, "--model", "crew:Stepper", "--env", "crew:Walks")


def test_the_metrics_are_those_of_the_whole_run_when_it_is_resumed(recorder, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rlmesh.run(Flipped, Set(), seeds=range(5), out=tmp_path, hooks=StopAfter(3))

    result = rlmesh.run(
        Flipped, Set(), seeds=range(5), out=tmp_path, hooks=recorder.capture(**NAMES)
    )

    assert [len(episode.media) for episode in recorder.workloads[0].episodes] == [0, 0, 0, 3, 3]
    assert recorder.workloads[0].success_rate == result.success_rate


def test_watching_and_filming_do_not_use_up_an_episodes_time(recorder):
    env = Set()
    env.render = lambda: time.sleep(0.3) or np.zeros((8, 8, 3), "u1")
    keywords = {"hooks": recorder.capture(**NAMES), "view": "http:0", "max_episode_seconds": 0.5}

    assert rlmesh.run(Flipped, env, **keywords).total_steps == 5
