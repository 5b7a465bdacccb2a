"""Benchmark protocols, on a small env with BiGym2's interface and on a third party's."""

import asyncio
import csv
import dataclasses
import json
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from crew import Stepper, StopAfter, Walk
from rigs import ROOT

import rlmesh
import rlmesh.bench
from rlmesh._bench.config import as_data
from rlmesh.bench import Protocol, evaluate

FAKES = ROOT / "tests" / "fakes"
BIGYM = {"protocol": "bigym2", "task_name": "move_plate", "method": "mine", "verbose": False}
FLAGS = "bench", "--protocol", "bigym2", "--task", "move_plate", "--method", "mine"


@pytest.fixture(autouse=True)
def loco(monkeypatch):
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{FAKES}")
    import bigym.loco

    bigym.loco.made.clear()
    return bigym.loco


def half(timestep):
    """Succeeds on the first 50 seeds, of which it falls in five."""
    assert not timestep.last()
    return float(timestep.low_dim_obs[0] < 50)


def make_policy():
    return half


def test_a_full_official_run_gets_a_record(loco, capsys):
    summary = evaluate(half, **BIGYM | {"verbose": True, "checkpoint": "step 9"})

    (env,), record = loco.made, summary["record"]
    assert (env.seeds, env.closes) == (list(range(620_000, 620_100)), 1)
    assert (summary["success_rate"], summary["protocol_violations"]) == (0.45, [])
    assert summary["episode_rewards"] == [1.0] * 100
    assert summary["env_config"] == {
        "episode_length": 3,
        "frame_stack": 1,
        "camera": {"size": [84, 84]},
    }
    assert summary["episode_records"][0] == {
        "episode": 0,
        "seed": 620_000,
        "success": False,
        "length": 3,
        "reward": 1.0,
        "termination": "fell",
        "fell": True,
    }
    assert (
        record.items()
        >= {
            "eval_protocol_version": 1,
            "task": "move_plate",
            "method": "mine",
            "backend": "homie",
            "success_rate": 0.45,
            "episodes": 100,
            "checkpoint": "step 9",
            "seed_base": 620_000,
            "substrate": env.substrate_fingerprint(),
        }.items()
    )
    assert record["software"]["env"]["packages"]["numpy"]
    assert (
        "episode 2/100, seed 620001: success, 3 steps, reward 1; so far 50.0% (1/2"
        in capsys.readouterr().out
    )


def test_workers_resuming_and_the_async_twin_give_the_same_rows(tmp_path):
    expected = evaluate(half, **BIGYM)["record"]["episodes_sha256"]
    with pytest.raises(KeyboardInterrupt):
        evaluate(half, out=tmp_path, hooks=StopAfter(30), **BIGYM)

    resumed = evaluate(half, out=tmp_path, workers=2, **BIGYM)

    assert resumed["record"]["episodes_sha256"] == expected
    assert (
        asyncio.run(rlmesh.bench.evaluate_async(half, **BIGYM))["record"]["episodes_sha256"]
        == expected
    )


def breaks_once(timestep):
    return 1 / float(timestep.low_dim_obs[0] != 7)


@pytest.mark.parametrize(
    ("keywords", "violations", "reason"),
    [
        ({"episodes": 99}, [], "smoke run of 99"),
        ({"episodes": 101}, [], "smoke run of 101"),
        ({"overrides": {"episode_length": 4}}, ["episode_length: official 3, actual 4"], "off"),
        (
            {"overrides": {"camera": {"size": (84, 99)}}},
            ["camera.size: official [84, 84], actual [84, 99]"],
            "off",
        ),
        ({"max_episode_steps": 2}, ["max_episode_steps: official None, actual 2"], "off"),
        ({"max_episode_seconds": 99}, ["max_episode_seconds: official None, actual 99"], "off"),
        ({"success": "any"}, ["success: official 'succeeded_upright', actual 'any'"], "off"),
        ({"stop_on_success": True}, ["stop_on_success: official False, actual True"], "off"),
        ({"policy": breaks_once, "on_error": "record"}, [], "1 episodes ended in an error"),
    ],
)
def test_any_other_run_gets_a_summary_and_the_reason(keywords, violations, reason):
    summary = evaluate(**{"policy": half} | BIGYM | keywords)

    assert "record" not in summary
    assert summary["protocol_violations"] == violations
    assert reason in summary["no_record_reason"]
    assert summary["success_rate"] > 0.4


def test_an_exempt_field_may_differ(loco):
    assert "record" in evaluate(half, overrides={"frame_stack": 4}, **BIGYM)
    assert "record" in evaluate(half, config=loco.Config(frame_stack=2), **BIGYM)


def test_a_given_env_stays_open_and_must_show_its_config(loco):
    env = loco.Env(loco.Config())
    assert "record" in evaluate(half, env=env, **BIGYM)

    env.official_config = None
    assert "cannot show" in evaluate(half, env=env, **BIGYM)["protocol_violations"][0]
    assert env.closes == 0


def test_a_run_on_a_given_env_resumes(loco, tmp_path):
    keywords = BIGYM | {"out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        evaluate(half, env=loco.Env(loco.Config()), hooks=StopAfter(3), **keywords)

    assert "record" in evaluate(half, env=loco.Env(loco.Config()), **keywords)


def test_a_built_env_is_closed_when_the_policy_fails(loco):
    with pytest.raises(ZeroDivisionError):
        evaluate(breaks_once, **BIGYM)
    assert loco.made[0].closes == 1


@pytest.mark.parametrize("given", [lambda policy: policy, lambda policy: policy.__call__])
def test_a_callables_reset_comes_before_each_episode(given):
    class Policy:
        def reset(self):
            log.append("reset")

        def __call__(self, timestep):
            log.append(timestep.low_dim_obs[1])
            return 1

    log = []
    evaluate(given(Policy()), episodes=2, **BIGYM)

    assert log == ["reset", 0, 1, 2] * 2


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"episodes": 0}, ValueError),
        ({"seeds": [1]}, TypeError),
        ({"protocol": "bigim2"}, ValueError),
    ],
)
def test_bad_arguments_are_refused(keywords, error, loco):
    with pytest.raises(error):
        evaluate(half, **BIGYM | keywords)
    assert not loco.made


class Configured(Walk):
    def config(self):
        return {"goal": self.goal}


WALKS = Protocol(
    "walks",
    "1.0",
    episodes=20,
    seed_base=100,
    make_env=lambda task, config, goal=0.0: Configured(goal),
    official_config={"level": {"goal": 0.0}},
)


def test_a_third_party_adds_a_protocol_from_its_own_package(cli, tmp_path, monkeypatch):
    (info := tmp_path / "walks-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: walks\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[rlmesh.protocols]\nwalks = bench.test_bench:WALKS\n")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{tmp_path}")
    flags = "bench", "--protocol", "walks", "--method", "m", "--policy", "crew:Stepper", "--task"

    cli(*flags, "level", "--workers", 2, "--out", "record.json")

    plain = rlmesh.run(Stepper, Walk(), seeds=range(100, 120))
    record = rlmesh.bench.verify(tmp_path / "record.json")
    assert (record["success_rate"], record["backend"]) == (plain.success_rate, "none")
    assert "did you mean 'level'" in cli(*flags, "levle", status=2).stderr
    assert (
        "did you mean 'goal'" in cli(*flags, "level", "--overrides", '{"gaol": 1}', status=2).stderr
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        WALKS.episodes = 1


def test_a_new_module_is_a_benchmark_and_finding_it_imports_no_simulator(python, write, tmp_path):
    (tmp_path / "more").mkdir()
    write(
        "from rlmesh.bench import BIGYM2, Protocol\nTOY = Protocol('toy', 1, 5, 0)", "more/toy.py"
    )
    write("raise ImportError('a private module is not searched')", "more/_private.py")

    python(f"""
        import sys, rlmesh.bench as bench
        bench.__path__.append({str(tmp_path / "more")!r})
        assert {{"bigym2", "metaworld-mt10", "toy"}} <= set(bench.protocol_names())
        assert bench.get_protocol("Toy").episodes == 5
        assert not {{"bigym", "metaworld", "mujoco", "torch"}} & sys.modules.keys()
    """)


def test_the_command_writes_a_record_that_verify_accepts_until_it_is_edited(cli, tmp_path):
    cli(*FLAGS, "--policy", "bench.test_bench:make_policy", "--out", "record.json")

    document, table = tmp_path / "record.json", tmp_path / "record.json.episodes.csv"
    assert "45.0% of 100" in cli("bench", "verify", document).stdout
    rows = list(csv.reader(table.read_text().splitlines()))
    assert rows[:2] == [
        ["episode", "seed", "success", "length", "reward", "termination", "fell"],
        ["0", "620000", "0", "3", "1.0", "fell", "1"],
    ]
    table.write_text("\ufeff" + table.read_text())  # and with other line ends
    rlmesh.bench.verify(document)
    table.write_text(table.read_text().replace("620000,0", "620000,1"))
    assert "CSV beside it" in cli("bench", "verify", document, status=1).stderr

    table.unlink()
    honest = document.read_text()
    edits = [
        lambda summary: summary["episode_records"][99].update(success=True),
        lambda summary: summary["episode_records"][5].update(length=9),
        lambda summary: summary["episode_records"].pop(),
        lambda summary: summary["record"].update(success_rate=0.9),
        lambda summary: summary["record"].update(task="another"),
        lambda summary: summary.pop("episode_records"),
    ]
    for edit in edits:
        edit(summary := json.loads(honest))
        document.write_text(json.dumps(summary))
        with pytest.raises(ValueError, match="rejected"):
            rlmesh.bench.verify(document)


def test_a_smoke_run_is_written_too_and_a_failed_one_leaves_the_file_as_it_was(
    cli, tmp_path, write
):
    said = cli(
        *FLAGS, "--policy", "bench.test_bench:make_policy", "--episodes", 2, "--out", "r.json"
    )
    assert "No leaderboard record: a smoke run" in said.stdout
    assert "it has no record: a smoke run" in cli("bench", "verify", "r.json", status=1).stderr
    before = (tmp_path / "r.json").read_text()

    write("def make(): return lambda timestep: 1 / 0", "broken.py")
    cli(*FLAGS, "--policy", "broken:make", "--out", "r.json", status=1)

    assert (tmp_path / "r.json").read_text() == before


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--policy", "test_bench"], 2, "module:factory"),
        (["--policy", "nowhere:make"], 2, "cannot import nowhere"),
        (["--overrides", "{frame_stack: 2}"], 2, "not JSON"),
        (["--overrides", '{"frames": 2}'], 1, "frames"),
        (["--task", "fly"], 1, "unknown task 'fly'"),
        (["--out", "no/such/record.json"], 2, "cannot be written"),
    ],
)
def test_a_mistake_is_one_line_before_any_episode(flags, status, said, cli):
    done = cli(*FLAGS, "--policy", "bench.test_bench:make_policy", *flags, status=status)

    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert said in done.stderr


def test_a_wrapper_hides_neither_the_task_nor_itself_and_resuming_does_not_either(tmp_path):
    keywords = {"protocol": WALKS, "task_name": "level", "method": "m", "verbose": False}
    (other := Configured()).task_name = "easier"
    capped = gym.wrappers.TimeLimit(Configured(), 1)
    wrong = gym.wrappers.RecordEpisodeStatistics(other)

    assert evaluate(Stepper, env=capped, **keywords)["protocol_violations"] == [
        "wrappers: official none, actual TimeLimit"
    ]
    assert (
        "actual 'easier'"
        in evaluate(Stepper, env=wrong, out=tmp_path, **keywords)["no_record_reason"]
    )
    with pytest.raises(ValueError, match="violations"):
        evaluate(Stepper, env=Configured(), out=tmp_path, **keywords)


def test_an_altered_protocol_gets_no_record_under_the_official_name():
    lenient = dataclasses.replace(rlmesh.bench.BIGYM2, success=lambda env: True)

    assert (
        "not the installed one"
        in evaluate(half, **BIGYM | {"protocol": lenient})["no_record_reason"]
    )


def test_objects_in_a_config_are_told_apart_by_class_and_state():
    def kind(name, gain):
        return type(
            name,
            (),
            {"__slots__": ("_gain",), "__init__": lambda self: setattr(self, "_gain", gain)},
        )()

    unlike = [
        kind("PID", 1),
        kind("PID", 2),
        kind("Oracle", 1),
        partial(max, 1),
        partial(max, 9),
        lambda: 1,
        lambda: 2,
    ]

    assert len({str(as_data({"field": one})) for one in unlike}) == len(unlike)
    assert as_data({"field": kind("PID", 1)}) == as_data({"field": kind("PID", 1)})


def test_a_model_gets_the_fields_of_a_timestep_that_has_no_observation():
    model = rlmesh.Model(lambda observation: np.float32(observation["low_dim_obs"][:1] < 50))

    assert (
        evaluate(model, success=rlmesh.bench.BIGYM2.success, **BIGYM)["record"]["success_rate"]
        == 0.45
    )
