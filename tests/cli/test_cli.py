"""The command line, and the examples."""

import json
import subprocess
import sys

import pytest
from rigs import ROOT

import rlmesh
from rlmesh._cli.arguments import parse_seeds

EXAMPLES = ROOT / "examples"
FACTORY = """
    import rlmesh, rigs
    class {name}(rlmesh.EnvFactory):
        params = rlmesh.ParamSpec(rlmesh.Param("steps", int))
        def make(self, steps=3):
            print("noise")
            return rigs.Clock(flags=[True] * steps)
"""


def test_serve_and_run_meet_over_a_port(spawn, cli):
    server = spawn(EXAMPLES / "reach" / "env.py", "--kwargs-json", '{"steps": 60}')
    done = cli("run", EXAMPLES / "reach" / "policy.py", server.address, "--seeds", "0..9")
    assert "100.0% (10/10, rule: final)" in done.stdout
    assert done.stderr.startswith("Saved in runs/")
    assert done.stderr.count("\n") == 1


def test_json_is_the_result_alone(cli, write):
    env = write(FACTORY.format(name="Only"))
    done = cli("run", "random", env, "--episodes", 2, "--env-kwargs", '{"steps": 4}', "--json")
    result = json.loads(done.stdout)
    assert (result["mean_reward"], result["success_rate"]) == (2, 1)
    assert rlmesh.EpisodeResult(**result["episodes"][1]).index == 1


@pytest.mark.parametrize("target", ["env.py", "env.py:make_env", "env:make_env", "env.py:built"])
def test_the_ways_to_name_an_env_and_its_neighbours(cli, write, target):
    write("STEPS = 7", "neighbour.py")
    write("""
        import neighbour, rigs
        make_env = lambda: rigs.Clock(neighbour.STEPS)
        built = make_env()
        policy = rigs.still
    """)
    assert "1 (7 steps)" in cli("run", "env.py", target).stdout


def test_the_module_form_and_variables(write):
    command = [sys.executable, "-m", "rlmesh.serve", "--env", "rigs:Clock", "--idle-timeout", "0.1"]
    command = ["env", "RLMESH_ADDRESS=127.0.0.1:0", 'RLMESH_MAKE_KWARGS={"steps": 2}', *command]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("RLMesh serving env on tcp://127.0.0.1:")
    assert ":5555" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("serve", 2, "name one TARGET"),
        ("serve missing.py", 2, "no file missing.py"),
        ("serve two.py", 2, "several: First, Second"),
        ("serve none.py", 2, "it defines build"),
        ("serve none.py:biuld", 2, "did you mean build"),
        ("serve CartPol-v1", 2, "CartPole"),
        ("serve broken.py", 1, "ZeroDivisionError: division by zero (broken.py, line 1)"),
        ("serve two.py:First --kwargs-json [1]", 2, "JSON object"),
        ('serve two.py:First --kwargs-json {"step":1}', 2, "unknown parameters ['step']"),
        ('serve none.py:build --kwargs-json {"step":1}', 2, "unexpected keyword argument 'step'"),
        ('serve two.py:First --kwargs-json {"num_envs":2}', 2, "serving options"),
        ("serve CartPole-v1 --device cuda", 2, "--device requires"),
        ("serve CartPole-v1 --host 0.0.0.0", 2, "--allow-anonymous"),
        ("run random CartPole-v1 --seeds 0..3 --episodes 2", 2, "does not match"),
        ("run none.py CartPole-v1", 2, "none of model, policy"),
    ],
)
def test_an_error_is_one_line(cli, write, arguments, status, message):
    write(FACTORY.format(name="First") + FACTORY.format(name="Second"), "two.py")
    write("def build(): pass", "none.py")
    write("1 / 0", "broken.py")
    [line] = cli(*arguments.split(), status=status).stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_a_failed_run_still_prints_its_finished_episodes(cli, write):
    policy = write("def policy(obs, context): return [1, 0][context['episode_seed']]", "policy.py")
    done = cli("run", policy, "CartPole-v1", "--seeds", "0..5", "--json", status=1)
    assert len(json.loads(done.stdout)["episodes"]) == 2
    assert "IndexError" in done.stderr
    assert "in episode 2 (seed 2)" in done.stderr


@pytest.mark.parametrize("text", ["1..3", "1,2,3", " 1, 2 ,3,", "[1, 2, 3]", "1 .. 2\r\n3"])
def test_seeds_as_people_type_them(text):
    assert parse_seeds(text) == [1, 2, 3]


@pytest.mark.parametrize("text", ["", "3..1", "1-3", "1.5", "0..99999999999"])
def test_seeds_that_are_unclear_are_refused(text):
    with pytest.raises(ValueError, match="seed"):
        parse_seeds(text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cartpole.py", ["rule: stayed_up"]),
        ("demo.py", ["turn 180 degrees", "100.0% (50/50"]),
        ("concurrent_runs.py", ["gain 0.5: mean reward 500", "gain 1.0: cancelled"]),
    ],
)
def test_the_examples_run(name, expected):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert all(text in done.stdout for text in expected), done.stdout
