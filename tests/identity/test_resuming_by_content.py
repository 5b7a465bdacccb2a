import argparse
import ctypes
import json
import logging
import os
import sys
import threading
import time
import types

import gymnasium as gym
import numpy as np
import pytest
from crew import StopAfter
from habits import Drift, Drifts, Noisy, Stateless, played

import rlmesh

SEEDS = range(6)


@pytest.fixture
def resume(tmp_path):
    """Plays half of a run with one model and env, and then asks for the rest with others."""

    def play(first, second, env=Drift, other_env=None, **options):
        options |= {"seeds": SEEDS, "out": tmp_path / "run"}
        with pytest.raises(KeyboardInterrupt):
            rlmesh.run(first(), env(), hooks=StopAfter(3), **options)
        return rlmesh.run(second(), (other_env or env)(), **options)

    return play


def rarely(gain):
    """It makes no difference to any saved episode, so only content can tell."""
    return lambda observation: np.zeros(1) + gain() * (observation[0] > 99)


def holding(value):
    return lambda: rlmesh.Model(rarely(lambda: bool(value) if value is None else 0))


class Config:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"layers": [{"w": np.full((3, 3), x)}]},
        lambda x: [0.5] * 1000 + [x],
        lambda x: Config(x),
        lambda x: types.SimpleNamespace(inner=Config({x, "a"})),
        lambda x: lambda: x,
        lambda x: lambda y=x: y,
        lambda x: np.float32([x]).sum,
        lambda x: bytearray([x]),
    ],
)
def test_whatever_a_model_captures_counts(make, resume, host, tmp_path):
    with pytest.raises(ValueError, match=r"cannot resume.*the model's predict.*value"):
        resume(lambda: host(holding(make(1))()), lambda: host(holding(make(2))()))
    result = rlmesh.run(host(holding(make(1))()), Drift(), seeds=SEEDS, out=tmp_path / "run")
    assert (result.num_episodes, result.advisories) == (6, ())


def test_what_differs_in_every_process_does_not_count(resume):
    class Policy(Stateless):
        def __init__(self):
            self.began, self.lock, self.log = time.time(), threading.Lock(), logging.getLogger("x")
            self.generator, self.calls, self.seen = np.random.default_rng(), 0, {}

        def predict(self, observation):
            self.calls += 1
            self.seen[self.calls] = self.generator.random()
            return super().predict(observation)

    assert resume(*[lambda: rlmesh.Model(Policy())] * 2).num_episodes == 6


def test_the_same_objects_resume_after_they_have_been_used(resume):
    class Policy(Stateless):
        def __init__(self, calls):
            self.calls = calls

        def predict(self, observation):
            self.calls += 1
            return super().predict(observation)

    policy, env = Policy(0), Drift()
    assert resume(*[lambda: rlmesh.Model(policy)] * 2, env=lambda: env).num_episodes == 6


def test_a_policy_with_global_noise_resumes_to_the_same_episodes(resume):
    whole = rlmesh.run(rlmesh.Model(Noisy()), Drift("numpy"), seeds=SEEDS)
    assert played(resume(*[lambda: rlmesh.Model(Noisy())] * 2, lambda: Drift("numpy"))) == played(
        whole
    )


def test_a_file_counts_by_its_bytes_and_not_by_its_time(resume, tmp_path):
    (weights := tmp_path / "step_9" / "shards" / "0").parent.mkdir(parents=True)

    class Policy(Stateless, rlmesh.Model):
        def load(self, folder=""):
            pass

    def saved(text):
        weights.write_text(text)
        os.utime(weights, (len(os.listdir(tmp_path)), 1))
        return Policy.from_config(folder=str(tmp_path / "step_9"))

    assert resume(lambda: saved("1"), lambda: saved("1")).num_episodes == 6
    with pytest.raises(ValueError, match=r"parameters\.folder has changed"):
        rlmesh.run(saved("2"), Drift(), seeds=SEEDS, out=tmp_path / "run")


@pytest.mark.parametrize("flags", [[], ["--workers", "2"]])
def test_the_code_that_counts_is_what_the_env_uses(cli, write, flags):
    env = """
        import habits
        class Env(habits.Drift):
            def step(self, action):
                from rules import BONUS
                observation, reward, *rest = super().step(action)
                return observation, reward + BONUS * (self.t > 99), *rest
        def make_env():
            return Env()
    """
    write(env), write("BONUS = 1", "rules.py")
    write("import numpy\ndef policy(observation): return numpy.zeros(1)", "policy.py")
    command = "run", "policy.py", "env.py", "--episodes", "3", "--out", "run"
    cli(*command)
    write(f"{env}\n        # A comment.\n        def unused(): pass")
    assert "saved before" in cli(*command, *flags).stderr
    write("BONUS = 22", "rules.py")
    assert "the env's rules has changed" in cli(*command, *flags, status=1).stderr
    assert "forced" in cli(*command, *flags, "--force-resume").stdout


def test_an_env_objects_data_and_a_success_rules_count(resume, tmp_path):
    def env(bar):
        (made := Drift()).rules = {"bars": [bar]}
        return made

    def rule(bars):
        return lambda info, result: result.reward > bars[0]

    model = rlmesh.Model(Stateless())
    with pytest.raises(ValueError, match=r"env's object\.rules\.bars\[0\] was 1 and is now 2"):
        resume(lambda: model, lambda: model, lambda: env(1), lambda: env(2))
    options = {"seeds": SEEDS, "out": tmp_path / "ruled"}
    rlmesh.run(model, Drift(), success=rule([1]), **options)
    with pytest.raises(ValueError, match="success rule's"):
        rlmesh.run(model, Drift(), success=rule([2]), **options)


def test_no_parameter_is_left_out_for_its_name(tmp_path):
    def play(**parameters):
        task = rlmesh.Task(lambda seed=0, env="", num_envs=1: Drift(), parameters)
        return rlmesh.run_suite(rlmesh.Model(Stateless()), {"a": task}, out=tmp_path)

    play()
    for name, value in {"seed": 1, "env": "other", "num_envs": 2}.items():
        with pytest.raises(ValueError, match=f"parameters.{name} was"):
            play(**{name: value})


def test_a_change_that_no_content_shows_is_caught_by_playing_an_episode(resume, monkeypatch, place):
    def predict(observation):
        return np.array([float(os.environ["GAIN"]) * (observation[0] > 1)])

    def model(gain):
        monkeypatch.setenv("GAIN", gain)
        return rlmesh.Model(predict)

    with pytest.raises(ValueError, match=r"episode 0 had \d+ steps"):
        resume(lambda: model("1"), lambda: model("2"), lambda: place(Drift()))


def test_an_installed_env_that_was_changed_by_hand_is_caught(resume):
    def on_the_moon():
        (env := gym.make("Pendulum-v1")).unwrapped.g = 1.6
        return env

    model = rlmesh.Model(lambda observation: np.zeros(1, "f4"))
    with pytest.raises(ValueError, match="episode 0 had"):
        resume(lambda: model, lambda: model, lambda: gym.make("Pendulum-v1"), on_the_moon)


class Unreadable:
    def __init__(self, noise):
        self.handle, self.noise = ctypes.pointer(ctypes.c_int()), noise

    def predict(self, observation):
        return np.array([self.noise * os.urandom(1)[0]], float)


def test_a_model_that_cannot_be_read_resumes_if_its_episode_repeats(resume):
    assert not resume(*[lambda: rlmesh.Model(Unreadable(0))] * 2).advisories


def test_if_nothing_can_vouch_for_the_model_it_needs_a_label(resume, tmp_path):
    with pytest.raises(ValueError, match="checkpoint="):
        resume(*[lambda: rlmesh.Model(Unreadable(1))] * 2)
    (tmp_path / "run").rename(tmp_path / "unlabelled")
    with pytest.warns(UserWarning, match="identity alone"):
        assert resume(*[lambda: rlmesh.Model(Unreadable(1))] * 2, checkpoint="a").num_episodes == 6


def test_a_forced_resume_says_so_for_good(resume, tmp_path):
    result = resume(holding(1), holding(2), force_resume=True)
    assert result.num_episodes == 6
    assert "was 1 and is now 2" in result.overruled[0]
    again = rlmesh.run(holding(2)(), Drift(), seeds=SEEDS, out=tmp_path / "run")
    assert again.overruled == rlmesh.RunResult.load(tmp_path / "run").overruled == result.overruled


def test_a_renewed_key_resumes_and_is_never_saved(resume, tmp_path):
    class Policy(Stateless, rlmesh.Model):
        def load(self, api_key=""):
            self.headers = {"Authorization": f"Bearer {api_key}"}

    keys = iter(["first-key-123", "second-key-456"])
    assert resume(*[lambda: Policy.from_config(api_key=next(keys))] * 2).num_episodes == 6
    assert "-key-" not in (tmp_path / "run" / "run.json").read_text()


def test_a_run_that_is_not_saved_reads_no_content(monkeypatch):
    monkeypatch.setattr("rlmesh._identity.provenance.ContentReader.__call__", lambda _: sys.exit())
    assert rlmesh.run(rlmesh.Model(Stateless()), Drifts, retries=1, fingerprint=True).identity


def test_on_another_python_code_is_compared_by_its_file(resume, tmp_path):
    resume(*[lambda: rlmesh.Model(Stateless())] * 2)
    header = json.loads((path := tmp_path / "run" / "run.json").read_text())
    header["content"]["model"] |= {"python": "cpython 3.9", "tree": "#other bytecode"}
    path.write_text(json.dumps(header))
    same = {"seeds": SEEDS, "out": path.parent}
    assert rlmesh.run(rlmesh.Model(Stateless()), Drift(), **same).num_episodes == 6


class Explorer:
    """Its episodes never repeat, so only content can tell one from another."""

    def __init__(self, epsilon=0.1, table=None):
        self.epsilon, self.table = epsilon, dict(table or {})
        self.began = time.time()

    def predict(self, observation):
        self.epsilon *= 0.99
        self.table.setdefault(float(observation[1]), 0)
        return np.array([self.epsilon * os.urandom(1)[0]])


def test_a_random_policy_with_state_resumes_whether_it_is_fresh_or_used(resume, tmp_path):
    used = Explorer()
    assert resume(*[lambda: rlmesh.Model(used.predict)] * 2).num_episodes == 6
    same = {"seeds": SEEDS, "out": tmp_path / "run"}
    assert rlmesh.run(rlmesh.Model(Explorer().predict), Drift(), **same).num_episodes == 6


@pytest.mark.parametrize("other", [{"epsilon": 0.9}, {"table": dict.fromkeys(range(500), 2)}])
def test_how_a_changing_part_begins_still_counts(resume, other):
    usual = {"table": dict.fromkeys(range(500), 1)}
    with pytest.raises(ValueError, match=r"policy\.(epsilon|table)"):
        resume(*[lambda x=x: rlmesh.Model(Explorer(**x)) for x in (usual, usual | other)])


def test_only_the_scripts_settings_that_the_model_reads_count(tmp_path):
    def play(**flags):
        arguments = argparse.Namespace(**flags)
        model = rlmesh.Model(rarely(lambda: arguments.gain))
        return rlmesh.run(model, Drift(), seeds=SEEDS, out=tmp_path)

    assert play(gain=1, workers=1).episodes == play(gain=1, workers=8).episodes
    with pytest.raises(ValueError, match="gain was 1 and is now 2"):
        play(gain=2, workers=1)


def test_a_key_that_could_be_a_secret_is_not_saved(tmp_path):
    rlmesh.run(holding({"sk_live_a1B2c3D4e5": 0})(), Drift(), out=tmp_path)
    assert "a1B2" not in (tmp_path / "run.json").read_text()


def test_replay_finds_an_episodes_lane_and_its_seed(cli, write):
    write("import numpy\ndef policy(observation): return numpy.zeros(1)", "policy.py")
    write("""
        import habits, gymnasium as gym
        class Unseedable(habits.Drift):
            def reset(self): return super().reset()
        def unseedable(): return Unseedable("numpy")
        def mixed():
            kinds = "own", "numpy", "random"
            return gym.vector.SyncVectorEnv([lambda x=x: habits.Drift(x) for x in kinds])
    """)
    for name in ("unseedable", "mixed")[: 1 + hasattr(gym.vector, "AutoresetMode")]:
        cli("run", "policy.py", f"env.py:{name}", "--episodes", "6", "--out", name)
        assert "Episode 5 reproduced" in cli("replay", name, "--episode", "5").stdout


def test_moving_a_function_within_rlmesh_does_not_change_a_models_content(resume, monkeypatch):
    def seeded(module):
        monkeypatch.setattr(rlmesh.predict_seed, "__module__", module)
        return holding(rlmesh.predict_seed)()

    result = resume(lambda: seeded("rlmesh._here"), lambda: seeded("rlmesh._moved.there"))

    assert result.num_episodes == len(SEEDS)
