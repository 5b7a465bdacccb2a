"""BiGym2's interface on every path, and whose episodes a record may be made of."""

import copy
import dataclasses
import json
import os
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
from crew import StopAfter
from films import frames_of
from rigs import ROOT, Watcher

import rlmesh
import rlmesh.bench
from rlmesh.bench import evaluate

TESTS = ROOT / "tests"
BIGYM = {"protocol": "bigym2", "task_name": "move_plate", "method": "mine", "verbose": False}
FLAGS = "bench", "--protocol", "bigym2", "--task", "move_plate", "--method", "mine"


@pytest.fixture(autouse=True)
def loco(monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "fakes")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{TESTS / 'fakes'}")
    import bigym.loco

    return bigym.loco


def odd(observation):
    """Succeeds on odd seeds, on none of which the robot falls. It takes a batch too."""
    state, frames = observation["low_dim_obs"], observation["rgb_obs"]
    assert (frames.dtype, frames.shape[-4:], state.dtype) == ("uint8", (2, 3, 84, 84), "float32")
    assert (frames[..., 0, 0, 0, 0] == state[..., 1]).all()
    assert observation["event_progress"] == pytest.approx(state[..., 1] / 3)
    return state[..., :1] % 2


class Batched(rlmesh.Model):
    def predict_batch(self, observations):
        return odd(observations)


def verdicts(summary):
    return [row["success"] for row in summary["episode_records"]]


def brightness_in(folder):
    (path,) = folder.rglob("*.mp4")
    return [round(frame.mean() / 60) for frame in frames_of(path)]


@pytest.mark.parametrize("workers", [{}, {"workers": 2}])
@pytest.mark.parametrize("model", [lambda: rlmesh.Model(odd), Batched])
def test_a_model_plays_it_here_or_served_and_on_workers(model, host, workers):
    summary = evaluate(host(model()), episodes=6, **workers, **BIGYM)

    assert (verdicts(summary), summary["protocol_violations"]) == ([False, True] * 3, [])


@pytest.mark.parametrize("workers", [{}, {"workers": 2}])
@pytest.mark.parametrize("policy", [odd, rlmesh.Model(odd)])
def test_it_is_filmed_without_leaving_the_protocol(policy, workers, tmp_path):
    summary = evaluate(policy, episodes=2, video="failures", out=tmp_path, **workers, **BIGYM)

    assert (brightness_in(tmp_path)[-3:], summary["protocol_violations"]) == ([1, 2, 3], [])


def test_a_plain_run_plays_it_here_or_served(loco, place):
    env = loco.make("move_plate")

    result = rlmesh.run(rlmesh.Model(odd), place(env), seeds=[2, 3])

    assert (result.total_steps, result.mean_reward, env.pushed) == (6, 1, 3)


def test_a_plain_run_films_it_here_or_served(loco, place, tmp_path):
    rlmesh.run(rlmesh.Model(odd), place(loco.make("move_plate")), video="all", out=tmp_path)

    assert brightness_in(tmp_path)[-3:] == [1, 2, 3]


@pytest.mark.parametrize("workers", [{}, {"workers": 2}])
def test_a_callable_gets_a_named_tuple_from_a_worker_too(loco, workers):
    def policy(timestep):
        step_type, *_, low_dim_obs, _, _, _, _ = timestep
        assert timestep._fields == loco.TimeStep._fields
        assert timestep["rgb_obs"] is timestep.rgb_obs is timestep[3]
        assert step_type.first() == timestep.first() == (low_dim_obs[1] == 0) != step_type.mid()
        for twin in (copy.deepcopy(timestep), pickle.loads(pickle.dumps(timestep))):
            assert twin._replace(demo=1)._asdict()["demo"] == 1
            assert twin.step_type == step_type
        return odd(timestep)

    assert verdicts(evaluate(policy, episodes=2, **workers, **BIGYM)) == [False, True]


def fit_to_demos(env, count=3):
    """An action of 0 then pushes."""
    actions = [step.action for demo in env.get_demos(count) for step in demo]
    env.set_action_stats({"min": np.min(actions, 0), "max": np.max(actions, 0)})


@pytest.mark.parametrize("where", ["built", "workers", "given"])
def test_each_env_is_prepared_before_its_first_episode(loco, where):
    keywords = {"workers": {"workers": 2}, "given": {"env": loco.make("move_plate")}}.get(where, {})

    summary = evaluate(odd, prepare_env=fit_to_demos, **keywords, **BIGYM)

    assert summary["record"]["success_rate"] == 0.9


def test_preparing_an_env_cannot_hide_a_change_of_its_config():
    def lengthen(env):
        env.config = dataclasses.replace(env.config, episode_length=9)

    summary = evaluate(lambda timestep: 0, prepare_env=lengthen, episodes=1, **BIGYM)

    assert summary["protocol_violations"] == ["episode_length: official 3, actual 9"]


def test_the_command_prepares_envs(cli, write):
    write(
        """
        def make(): return lambda timestep: 0
        def prepare(env): env.set_action_stats({"min": 0, "max": 1})
        """,
        "mine.py",
    )

    said = cli(*FLAGS, "--policy", "mine:make", "--prepare-env", "mine:prepare").stdout

    assert "90.0% (90/100" in said


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": "theirs"}, "method"),
        ({"protocol": dataclasses.replace(rlmesh.bench.BIGYM2, version=2)}, "protocol_version"),
        ({"protocol": dataclasses.replace(rlmesh.bench.BIGYM2, name="other")}, "other/move_plate"),
        ({"prepare_env": partial(fit_to_demos, count=2)}, "prepare_env"),
    ],
)
def test_saved_episodes_are_not_resumed_as_anothers(loco, change, named, given, tmp_path):
    def play(**keywords):
        env = loco.make("move_plate") if given else None
        return evaluate(odd, env=env, out=tmp_path, **BIGYM | keywords)

    with pytest.raises(KeyboardInterrupt):
        play(hooks=StopAfter(5))

    with pytest.raises(ValueError, match=named):
        play(**change)

    assert play()["record"]["success_rate"] == 0.5


def test_a_run_resumed_by_force_gets_no_record_then_or_later(tmp_path):
    keywords = BIGYM | {"out": tmp_path}
    assert "record" in evaluate(odd, force_resume=True, **keywords)  # nothing was overruled

    forced = evaluate(odd, force_resume=True, **keywords | {"method": "theirs"})

    assert "record" not in forced
    assert "resumed by force" in forced["no_record_reason"]
    assert "record" not in evaluate(odd, force_resume=True, **keywords)


@pytest.mark.filterwarnings("ignore:the run was resumed on other software")
def test_a_run_that_the_first_release_saved_resumes_to_a_record(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "saved")
    from bench_v1_policy import always

    shutil.copytree(TESTS / "saved" / "bench_v1", tmp_path, dirs_exist_ok=True)

    summary = evaluate(always, out=tmp_path, hooks=(watcher := Watcher()), **BIGYM)

    assert summary["record"]["success_rate"] == 0.9
    assert watcher.log[1] == "start 3 620003"


def test_a_record_of_mt10s_first_version_verifies_and_says_what_it_is(cli, tmp_path):
    saved = TESTS / "saved" / "records" / "mt10_v1.json"

    said = cli("bench", "verify", saved).stdout

    assert "door-open-v3, version 1, 92.0% of 50" in said
    assert "superseded: it played the goals of MT1" in said
    for version, fault in ((2, "goals_digest"), (3, "not an official block")):
        summary = json.loads(saved.read_text())
        summary["record"]["eval_protocol_version"] = version
        (tmp_path / "edited.json").write_text(json.dumps(summary))
        with pytest.raises(ValueError, match=fault):
            rlmesh.bench.verify(tmp_path / "edited.json")
