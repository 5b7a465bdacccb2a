"""A benchmark's name as an env target: its official settings, its suite, and its one record."""

import asyncio
import json
import os

import gymnasium as gym
import pytest
from crew import Stepper, StopAfter, Walk, facts
from rigs import ROOT

import rlmesh
from rlmesh.bench import evaluate, summarize, verify

PACKAGE = ROOT / "tests" / "fakes" / "walks"
OFFICIAL = {"near": (-1, 4), "level": (0, 5), "far": (1, 6)}


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{PACKAGE}")


def by_hand(task, **changes):
    goal, cap = OFFICIAL[task]
    rules = {"max_episode_steps": cap, "success": "any", "stop_on_success": True}
    return facts(rlmesh.run(Stepper, Walk(goal), **{"seeds": range(100, 106)} | rules | changes))


@pytest.mark.parametrize("word", ["walks/far", "walks/2", "Walks@short/far"])
def test_a_task_is_played_with_its_official_settings(run, word):
    assert facts(run(Stepper, word)) == by_hand("far")


@pytest.mark.parametrize(
    ("keywords", "same_as", "reason"),
    [
        ({"episodes": 2}, {"seeds": [100, 101]}, "smoke run of 2"),
        ({"seeds": range(6)}, None, "seeds: official from 100, actual 0..5"),
        ({"seeds": [None] * 6}, "unseeded", "seeds: official from 100, actual None"),
        ({"trial_index_base": 2}, {"seeds": range(102, 108)}, "trial_index_base"),
        ({"max_episode_steps": 50}, None, "max_episode_steps: official 6, actual 50"),
        ({"stop_on_success": False}, None, "stop_on_success: official True, actual False"),
        ({"success": "final"}, None, "success: official 'any', actual 'final'"),
    ],
)
def test_the_users_own_settings_win_and_earn_no_record(keywords, same_as, reason, tmp_path):
    result = rlmesh.run(Stepper, "walks/far", out=tmp_path, **keywords)

    assert same_as == "unseeded" or facts(result) == by_hand("far", **same_as or keywords)
    assert reason in summarize(result)["no_record_reason"]
    assert not (tmp_path / "record.json").exists()


def test_a_convention_has_settings_of_its_own_and_its_name_in_the_record():
    result = rlmesh.run(Stepper, "walks@long/far")

    assert facts(result) == by_hand("far", seeds=[7, 8, 9], max_episode_steps=None)
    assert summarize(result)["record"]["convention"] == "long"


def test_a_session_takes_the_official_settings():
    with rlmesh.session(Stepper, "walks/level") as session:
        played = session.run()
        assert facts(played) == by_hand("level")
        for episode in played.episodes:
            (observation, _), steps = session.reset(seed=episode.seed), 0
            while not session.done:
                observation, steps = session.step(session.predict(observation))[0], steps + 1
            assert steps == episode.steps


def test_a_record_holds_no_secret_and_goes_once_the_run_has_lost_it(tmp_path):
    rlmesh.run(Stepper, "walks/far", out=tmp_path, checkpoint="https://me:hunter2222@example.com")
    assert "hunter2222" not in (tmp_path / "record.json").read_text()

    rlmesh.run(Stepper, "walks/far", out=tmp_path, episodes=7, force_resume=True)

    assert list(tmp_path.glob("record*")) == []


def test_a_wrapper_around_a_served_benchmark_is_a_violation(spawn):
    with rlmesh.RemoteEnv(f"{spawn('walks').address}#far") as env:
        assert "record" in summarize(rlmesh.run(Stepper, env))
        wrapped = summarize(rlmesh.run(Stepper, gym.wrappers.TransformReward(env, abs)))

    assert wrapped["protocol_violations"] == ["wrappers: official none, actual TransformReward"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("walks", "has 3 tasks; play them all with"),
        ("walks/3", "has tasks 0 to 2"),
        ("walks/fra", "did you mean 'far'"),
        ("walks@lnog/0", "no convention of walks; did you mean 'long'"),
        ("metaworld-mt10@openpi", "has no conventions"),
        ("libero_spatial", "did you mean 'libero-spatial'"),
        ("bigym2", "as bigym2/TASK"),
    ],
)
def test_a_wrong_name_says_what_there_is(word, message):
    with pytest.raises(ValueError, match=message):
        rlmesh.run(Stepper, word)


def test_a_suite_gets_the_same_record_however_it_is_played(tmp_path):
    whole = rlmesh.run_suite(Stepper, "walks", out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        rlmesh.run_suite(Stepper, "walks", out=tmp_path / "resumed", hooks=StopAfter(8))
    assert not (tmp_path / "resumed" / "record.json").exists()
    rlmesh.run_suite(Stepper, "walks", out=tmp_path / "resumed", workers=2)

    record = verify(tmp_path / "whole" / "record.json")
    assert {task: facts(run) for task, run in whole.items()} == {t: by_hand(t) for t in OFFICIAL}
    assert record["tasks"] == {task: run.success_rate for task, run in whole.items()}
    assert (record["success_rate"], record["convention"]) == (whole.success_rate, "short")
    assert record["success_interval"] == pytest.approx(whole.success_interval())
    others = [
        verify(tmp_path / "resumed" / "record.json"),
        summarize(rlmesh.SuiteResult.load(tmp_path / "whole"))["record"],
        summarize(asyncio.run(rlmesh.run_suite_async(Stepper, "walks")))["record"],
        evaluate(Stepper, protocol="walks", method="mine", verbose=False)["record"],
    ]
    assert {other["episodes_sha256"] for other in others} == {record["episodes_sha256"]}


@pytest.mark.parametrize(
    ("tasks", "reason"),
    [
        (["walks/0", "walks/1"], "not exactly the 3 of walks"),
        (["walks/0", "walks/1", "walks/1"], "not exactly the 3 of walks"),
        (["walks/0", "walks/1", "walks/2", "CartPole-v1"], "not exactly the 3 of walks"),
        (["walks/0", "walks/1", "walks@long/2"], "several protocols"),
        (["walks/0", "walks/1", rlmesh.Task("walks/2", {"goal": 0.5})], "actual 0.5) (in 2)"),
    ],
)
def test_a_suite_that_is_not_the_whole_benchmark_gets_no_record(tasks, reason):
    model = rlmesh.RANDOM_SAMPLE

    result = rlmesh.run_suite(model, {str(place): task for place, task in enumerate(tasks)})

    assert reason in summarize(result)["no_record_reason"]


def test_an_env_that_is_not_the_official_one_says_so_in_its_result():
    result = rlmesh.run_suite(Stepper, {"easy": rlmesh.Task("walks/far", {"goal": 0.5})})

    assert "not the official benchmark: goal: official 1.0, actual 0.5" in str(result)


@pytest.mark.parametrize(
    "edit",
    [
        lambda summary: summary["tasks"]["far"]["episode_records"][0].update(success=True),
        lambda summary: summary["tasks"].pop("far"),
        lambda summary: summary["record"]["tasks"].update(far=1.0),
        lambda summary: [one.update(success_rate=1.0) for one in (summary, summary["record"])],
        lambda summary: [one.update(convention="long") for one in (summary, summary["record"])],
    ],
)
def test_an_edited_record_of_a_suite_is_rejected(edit, tmp_path):
    rlmesh.run_suite(Stepper, "walks", out=tmp_path)
    (tmp_path / "record.json.episodes.csv").unlink()
    summary = json.loads((path := tmp_path / "record.json").read_text())

    edit(summary)
    path.write_text(json.dumps(summary))

    with pytest.raises(ValueError, match="is rejected"):
        verify(path)


def test_results_give_the_means_of_a_benchmarks_columns_and_of_its_groups():
    names = {"a/0": "walks/0", "a/1": "walks/1", "b/1": "walks/1", "b/2": "walks/2"}

    suite = rlmesh.run_suite(Stepper, names)

    means = [sum(e.extras["furthest"] for e in run.episodes) / 6 for run in suite.values()]
    assert f"furthest {means[0]:.6g}" in str(suite["a/0"])
    assert suite.to_dict()["mean_extras"] == {"furthest": pytest.approx(sum(means) / 4)}
    rows = {row[0]: row for row in suite.table()}
    assert rows["task"][-1] == "mean furthest"
    assert rows["mean over b"][-1] == f"{sum(means[2:]) / 2:.6g}"


def test_a_served_benchmark_is_played_officially_and_resumes(spawn, cli, tmp_path):
    address = spawn("walks").address
    with pytest.raises(KeyboardInterrupt):
        rlmesh.run(Stepper, f"{address}#far", out=tmp_path / "one", hooks=StopAfter(2))

    assert facts(rlmesh.run(Stepper, f"{address}#far", out=tmp_path / "one")) == by_hand("far")
    said = cli("suite", "crew:Stepper", address, "--out", "all").stderr
    assert "A leaderboard record of walks, version 1. It is in all/record.json" in said
    local = summarize(rlmesh.run_suite(Stepper, "walks"))["record"]
    assert verify(tmp_path / "all" / "record.json")["episodes_sha256"] == local["episodes_sha256"]
    assert "reproduced" in cli("replay", "all", "--task", "far", "--episode", 1).stdout


def test_the_variants_of_servers_in_this_process_are_a_suite(serve):
    from crew import Walks

    servers = [serve(Walks(), token="sesame") for _ in range(2)]

    served = rlmesh.run_suite(Stepper, servers, seeds=range(4))

    local = rlmesh.run_suite(Stepper, Walks, seeds=range(4))
    assert {k: facts(v) for k, v in served.items()} == {k: facts(v) for k, v in local.items()}
    with pytest.raises(ValueError, match="offers no variants"):
        rlmesh.run_suite(Stepper, serve(Walk()))


def test_every_command_takes_a_benchmarks_name(cli, write, tmp_path):
    write('env = "walks"\nepisodes = 2', "smoke.toml")
    write('[tasks.mine]\nenv = "walks@long/far"', "one.toml")

    assert "@short @long" in cli("bench", "list").stdout
    assert "2      far" in cli("bench", "list", "walks").stdout
    assert "smoke run of 2" in cli("suite", "crew:Stepper", "smoke.toml").stderr
    assert "record of walks@long" in cli("suite", "crew:Stepper", "one.toml").stderr
    flags = "--method", "mine", "--policy", "crew:Stepper", "--out", "r.json"
    assert "far: episode 6/6, seed 105" in cli("bench", "--protocol", "walks", *flags).stdout
    assert "mine on walks (the mean over 3 tasks)" in cli("bench", "verify", "r.json").stdout
    assert (tmp_path / "r.json.episodes.csv").read_text().startswith("task,episode,seed")
    assert "0 failed" in cli("check", "walks").stdout
    catalog = json.loads(cli("describe", "walks").stdout)["variants"]["catalog"]
    assert [variant["id"] for variant in catalog] == list(OFFICIAL)
