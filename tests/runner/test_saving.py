"""Saved runs: what is kept, resuming, and refusing to mix two runs."""

import csv
import dataclasses
import json
import math
import os
import random
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import hypothesis.strategies as st
import numpy as np
import pytest
from crew import Seen, Stepper, StopAfter, Walk, Walks, alone, eventually, facts
from hypothesis import given
from marks import needs_modes
from rigs import RLMESH, ROOT, Clock, idle

import rlmesh
from rlmesh._data.values import digest
from rlmesh._envs.builder import EnvBuilder
from rlmesh.results import store

SEEDS = range(10)
SAVED = ROOT / "tests" / "saved"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def begin(out, model=Stepper, env=Walks, **keywords):
    """Leaves four episodes in `out`."""
    with pytest.raises(KeyboardInterrupt):
        rlmesh.run(model, env, **{"seeds": SEEDS, "out": out, "hooks": StopAfter(4)} | keywords)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_saved_run_loads_as_it_was_returned(run, out):
    class Looks(rlmesh.RunHooks):
        def on_episode_end(self, result):
            assert rlmesh.RunResult.load(out).episodes[-1] == result

    result = run(Stepper(), Walks, seeds=SEEDS, out=out, hooks=Looks())

    loaded = rlmesh.RunResult.load(out)
    assert facts(result) == alone(SEEDS)
    assert loaded == result
    assert loaded.to_dict() == result.to_dict()
    assert loaded.identity["model"]["parameters"] == {"gain": 0.1}
    assert loaded.fingerprint["env"]["packages"]["gymnasium"] == gym.__version__
    assert len((out / "episodes.jsonl").read_text().splitlines()) == 10


@pytest.mark.parametrize("how", ["again", "workers", "served", "session"])
def test_a_resumed_run_plays_only_what_is_missing_however_it_runs(how, out, serve):
    begin(out)
    assert rlmesh.RunResult.load(out).num_missing == 6
    seen, model, env = Seen(), Stepper(), Walks
    keywords = {"seeds": SEEDS, "out": out, "hooks": seen, "request_timeout_seconds": 99}
    if how == "served":
        model, env = rlmesh.RemoteModel(serve(model).address), serve(Walks)

    if how == "session":
        with rlmesh.session(model, env) as session:
            result = session.run(seeds=SEEDS, out=out, hooks=seen)
    else:
        result = rlmesh.run(model, env, workers=2 if how == "workers" else 1, **keywords)

    assert sorted(seen.started) == sorted(seen.ended) == list(range(4, 10))
    assert facts(result) == facts(rlmesh.RunResult.load(out)) == alone(SEEDS)


@needs_modes
def test_a_vector_env_resumes(run, out):
    begin(out, env=gym.vector.SyncVectorEnv([Walk] * 3))

    result = run(Stepper, gym.vector.SyncVectorEnv([Walk] * 2), seeds=SEEDS, out=out)

    assert facts(result) == alone(SEEDS)


def test_a_run_killed_again_and_again_ends_with_the_unbroken_result(out):
    command = [*RLMESH, "run", "crew:Stepper", "crew:Walks", "--seeds", "0..3999", "--out", out]
    journal, dice = out / "episodes.jsonl", random.Random(0)
    for _ in range(4):
        size = dice.randrange(1, 200_000) + (journal.stat().st_size if journal.exists() else 0)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
            eventually(lambda size=size: journal.exists() and journal.stat().st_size >= size)
            child.kill()
        assert rlmesh.RunResult.load(out).num_missing

    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    assert facts(rlmesh.RunResult.load(out)) == alone(range(4000))


@pytest.mark.parametrize("cut", [1, 2, 40, 200])
def test_a_torn_last_line_is_dropped(cut, out):
    begin(out)
    journal = out / "episodes.jsonl"
    os.truncate(journal, journal.stat().st_size - cut)

    assert rlmesh.RunResult.load(out).num_episodes == (4 if cut == 1 else 3)
    rlmesh.run(Stepper, Walks, seeds=SEEDS, out=out)
    assert facts(rlmesh.RunResult.load(out)) == alone(SEEDS)


def test_damage_further_up_and_a_later_format_are_named(out):
    begin(out)
    journal, header = out / "episodes.jsonl", out / "run.json"
    journal.write_text(journal.read_text().replace('"index":1', '"index":oops'))
    with pytest.raises(ValueError, match="line 2 of"):
        rlmesh.run(Stepper, Walks, seeds=SEEDS, out=out)

    header.write_text(header.read_text().replace('"version": 2', '"version": 99'))
    with pytest.raises(ValueError, match="version 99, so upgrade"):
        rlmesh.RunResult.load(out)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"seeds": range(1, 11)}, "seeds was '0..9' and is now '1..10'"),
        ({"seeds": range(20)}, "episodes was 10"),
        ({"max_episode_steps": 5}, "max_episode_steps"),
        ({"success": "any"}, "success_rule"),
        ({"checkpoint": "step 2000"}, "checkpoint"),
        ({"model": Stepper.from_config(gain=0.2)}, "model.parameters.gain was 0.1 and is now 0.2"),
        ({"model": rlmesh.RANDOM_SAMPLE}, "model.name"),
        ({"env": Walk()}, "env.factory"),
    ],
)
def test_another_run_is_refused_by_the_field_that_differs(change, field, out):
    begin(out)
    before = contents(out)

    with pytest.raises(ValueError, match=field):
        rlmesh.run(**{"model": Stepper, "env": Walks, "seeds": SEEDS, "out": out} | change)

    assert contents(out) == before


def test_edited_code_and_a_replaced_file_of_weights_are_noticed(cli, write, out):
    source = """
        import rlmesh
        class Policy(rlmesh.Model):
            def load(self, weights="weights.bin", api_key="hush"): pass
            def predict(self, observation): return 0
    """
    arguments = "run", write(source, "policy.py"), "CartPole-v1", "--seeds", "1", "--out", out
    weights = write("old", "weights.bin")
    cli(*arguments)
    assert "hush" not in (out / "run.json").read_text()

    weights.write_text("newer")
    assert "model.parameters.weights.size was 3 and is now 5" in cli(*arguments, status=1).stderr
    write(source.replace("return 0", "return 0 * 1"), "policy.py")
    assert "model.source_digest" in cli(*arguments, status=1).stderr


def test_weights_that_change_unseen_are_caught_by_the_first_action(host, out):
    model = Stepper()
    handle = host(model)
    rlmesh.run(handle, Walks, seeds=SEEDS, out=out)
    before, seen = contents(out), Seen()
    model.gain *= 1.001

    with pytest.raises(ValueError, match="first action in episode 0"):
        rlmesh.run(handle, Walks, seeds=SEEDS, out=out, hooks=seen)

    assert (contents(out), seen.started) == (before, [])


def test_a_random_policy_resumes_on_its_content(tmp_path):
    coin = random.Random(0)
    model = rlmesh.Model(lambda observation: np.array([coin.random() < 0.5], "f4"))
    for trial in range(20):  # a coin often falls the other way twice
        begin(out := tmp_path / str(trial), model)
        assert rlmesh.run(model, Walks, seeds=SEEDS, out=out).num_episodes == len(SEEDS)


def test_episodes_with_errors_are_played_again(out, faults):
    (faults / "3").write_text("raise")
    keywords = {"seeds": SEEDS, "out": out, "on_error": "record"}
    rlmesh.run(Stepper, Walks, **keywords)
    assert rlmesh.RunResult.load(out).num_errors == 1

    rlmesh.run(Stepper, Walks, hooks=(seen := Seen()), **keywords)

    assert seen.started == [3]
    assert facts(rlmesh.RunResult.load(out)) == alone(SEEDS)


def test_a_folder_with_no_episode_yet_takes_any_run(out):
    with pytest.raises(ZeroDivisionError):
        rlmesh.run(rlmesh.Model(lambda observation: 1 / 0), Walks, out=out)

    assert rlmesh.run(Stepper, Walks, seeds=SEEDS, out=out) == rlmesh.RunResult.load(out)


def test_a_second_writer_is_refused(out):
    class Intruder(rlmesh.RunHooks):
        def on_episode_end(self, result):
            with pytest.raises(RuntimeError, match="another run is writing"):
                rlmesh.run(Stepper, Walks, seeds=SEEDS, out=out)

    rlmesh.run(Stepper, Walks, seeds=SEEDS, out=out, hooks=Intruder())
    assert facts(rlmesh.RunResult.load(out)) == alone(SEEDS)


def test_a_full_disk_raises_and_keeps_what_was_written(out, python):
    done = python(f"""
        import resource, rlmesh
        from crew import Stepper, Walks
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        try:
            rlmesh.run(Stepper, Walks, seeds=range(200), out={str(out)!r}, on_error="record")
        except OSError as error:
            print(error.partial_result.num_episodes, error)
    """)

    played = int(done.stdout.split()[0])
    assert "the same call resumes" in done.stdout
    assert rlmesh.RunResult.load(out).num_episodes == played - 1 > 20
    assert facts(rlmesh.run(Stepper, Walks, seeds=range(200), out=out)) == alone(range(200))


def test_the_fingerprint_is_the_servers_own_with_its_commit(spawn, write, tmp_path):
    write("import simulator\nfrom crew import Walk\ndef make_env(): return Walk()")
    simulator = write("__version__ = '1.0'", "simulator.py")
    git = ["git", "-C", tmp_path, "-c", "user.name=n", "-c", "user.email=n@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Begin"]):
        subprocess.run([*git, *command], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    simulator.write_text("__version__ = '4.2'")

    found = rlmesh.run(Stepper, spawn(tmp_path / "env.py").address, fingerprint=True).fingerprint

    assert found["env"]["packages"]["simulator"] == "4.2"
    assert found["env"]["git"] == {"commit": commit, "dirty": True}
    assert "simulator" not in found["model"]["packages"] | sys.modules


@given(st.floats(), st.integers(-(2**63), 2**64 - 1) | st.none(), st.text() | st.none())
def test_any_episode_is_one_line_of_strict_json(reward, seed, error):
    episode = rlmesh.EpisodeResult(0, seed, 1, reward, True, False, error=error)

    line = store.line_of(episode)

    json.loads(line, parse_constant=pytest.fail)
    assert line.count(b"\n") == 1
    assert repr(store._decode(line)) == repr(episode)


def test_digests_never_change():
    value = {"b": np.arange(6, dtype="u1").reshape(2, 3).T, "a": (np.int32(3), 0.5, "open")}

    assert digest(value) == digest({"a": (3, np.float32(0.5), "open"), "b": value["b"].copy()})
    assert (digest(value), digest(np.ones(2, "f4"))) == ("384ea345299422b0", "774376da7ad20e6b")


def test_the_csv_has_a_row_for_each_episode_and_no_formula(tmp_path):
    played = rlmesh.run(idle(), Clock(), seeds=[5, -6])
    episodes = played.episodes[0], dataclasses.replace(played.episodes[1], error='=cmd|"a",\nb')

    rlmesh.RunResult(episodes).to_csv(tmp_path / "rows.csv")

    with (tmp_path / "rows.csv").open(newline="") as file:
        rows = [(row["seed"], row["reward"], row["error"]) for row in csv.DictReader(file)]
    assert rows == [("5", "1.5", ""), ("-6", "1.5", '\'=cmd|"a",\nb')]


def test_the_command_line_saves_afresh_unless_told_where(cli, tmp_path):
    for _ in range(2):
        said = cli("run", "random", "CartPole-v1", "--seeds", "0..2").stderr
    cli("run", "crew:Stepper", "CartPole-v1", status=1)

    folders = sorted((tmp_path / "runs").iterdir())
    assert [rlmesh.RunResult.load(folder).num_episodes for folder in folders] == [3, 3]
    assert said == f"Saved in runs/{folders[1].name}\n"


@pytest.mark.filterwarnings("ignore:reward is NaN")
def test_format_version_1_opens_and_resumes(tmp_path):
    suite = rlmesh.SuiteResult.load(SAVED / "v1")
    run = suite["ramp"]

    assert [(e.index, e.seed, e.steps, e.reward, e.success) for e in run.episodes] == [
        (0, 2**64 - 1, 3, 1.5, True),
        (1, 7, 0, 0.0, None),
    ]
    assert (run.num_errors, run.num_missing, run.success_rule) == (1, 1, "any")
    assert run.telemetry[0].op == "env.reset"
    assert math.isnan(suite["odd: one"].mean_reward)
    assert suite["odd: one"].advisories == ("the reward of episode 0 is NaN",)

    from saved.v1_tasks import play

    header = shutil.copytree(SAVED / "v1", tmp_path / "v1") / "ramp" / "run.json"
    header.write_text(header.read_text().replace('"numpy": "', '"numpy": "0.'))
    with pytest.warns(UserWarning, match="other software"):
        resumed = play(tmp_path / "v1", failing=False)
    assert resumed["ramp"].episodes[0] == run.episodes[0]
    assert (resumed.num_episodes, resumed.num_errors) == (4, 0)


@pytest.mark.filterwarnings("ignore:the run was resumed on other software")
def test_format_version_2_opens_and_resumes(tmp_path):
    from saved.v2_tasks import play

    run = rlmesh.SuiteResult.load(SAVED / "v2")["given"]
    assert (run.num_episodes, run.num_missing, run.execution_horizon) == (2, 2, 2)

    with pytest.raises(ValueError, match="cannot resume"):
        play(folder := shutil.copytree(SAVED / "v2", tmp_path / "v2"), gain=2)
    resumed = play(folder)
    assert resumed["given"].episodes[:2] == run.episodes
    assert facts(resumed["given"]) == facts(play(tmp_path / "afresh")["given"])


def with_goal(settings):
    return Walk(settings.goal)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda n: {"env": Walk(goal=n)}, "parameters.goal"),
        (lambda n: {"env": gym.wrappers.TimeLimit(Walk(), 50 + n)}, "max_episode_steps"),
        (
            lambda n: {
                "env": EnvBuilder(
                    SimpleNamespace(make=with_goal), {"settings": SimpleNamespace(goal=n)}
                )
            },
            "settings.goal",
        ),
        (lambda n: {"success": lambda info, result: result.steps > n}, "success_rule_digest"),
    ],
)
def test_what_no_name_tells_apart_is_refused_too(change, field, out):
    begin(out, **change(0))

    with pytest.raises(ValueError, match=field):
        rlmesh.run(**{"model": Stepper, "env": Walks, "seeds": SEEDS, "out": out} | change(1))


def test_a_checkpoint_counts_as_it_was_when_it_was_loaded(out, write):
    kind = type("Policy", (Stepper,), {"checkpoint": write("old", "weights")})
    loaded = kind()
    kind.checkpoint.write_text("newer")
    begin(out, loaded)

    with pytest.raises(ValueError, match=r"checkpoint\.size was 3"):
        rlmesh.run(kind, Walks, seeds=SEEDS, out=out)


def test_an_early_stop_may_be_tightened(out):
    rlmesh.run(Stepper, Walks, base_seed=0, until_width=0.5, out=out)

    tighter = rlmesh.run(Stepper, Walks, base_seed=0, until_width=0.3, out=out)

    assert (
        facts(tighter)
        == facts(rlmesh.RunResult.load(out))
        == alone(None, base_seed=0, until_width=0.3)
    )
