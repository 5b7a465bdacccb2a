"""The commands by which each side plays a row, and how one such race is timed."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from notes import read_notes
from rows import FIRST_SEED, PROCESSES

from rlmesh._venvs.interpreter import Interpreter

HERE = Path(__file__).absolute().parent
TESTS = HERE.parents[1] / "tests/benchmarks"
LEROBOT_TASKS = {"libero": "libero_spatial", "aloha": "AlohaTransferCube-v0", "pusht": "PushT-v0"}


@dataclasses.dataclass(frozen=True, slots=True)
class Setting:
    """What the sides of a row have in common."""

    python: Interpreter
    """The policy's."""
    simulator: Path
    """The packages of the environment that rlmesh builds, which the rivals import too."""
    checkpoints: Path


@dataclasses.dataclass(frozen=True, slots=True)
class Outcome:
    """How long a side took, and what it did."""

    seconds: float
    start_up: float
    """The seconds until the policy was first called."""
    in_model: float
    """The CPU seconds of all calls of the policy."""
    calls: list[str]
    """A digest of the inputs and the actions of each call, sorted."""
    episodes: list[list[float]]
    """The steps and the reward of each, sorted."""


def ours(row, setting, folder):
    suite = row.benchmark
    if row.tasks > 1:
        tasks = [f'[tasks.task{task}]\nenv = "{suite}/{task}"\n' for task in range(row.tasks)]
        (suite := folder / "suite.toml").write_text("".join(tasks))
    yield [
        *("-m", "rlmesh", "suite", HERE / "ours.py", suite),
        f"--workers={PROCESSES}",
        f"--replicas={PROCESSES}",
        f"--episodes={row.episodes}",
        f"--max-episode-steps={row.cap}",
        f"--execution-horizon={row.horizon}",
        f"--model-kwargs={json.dumps({'checkpoints': str(setting.checkpoints)})}",
        "--out=run",
    ]


def official(row, setting, folder):
    for process in range(PROCESSES):
        yield [HERE / "official.py", setting.checkpoints, str(process)]


def lerobot_eval(row, setting, folder):
    """Separate commands keep both cores busy, where async envs would wait for the one policy."""
    for process in range(PROCESSES):
        tasks, episodes = row.share(process)
        yield [
            HERE / "lerobot_command.py",
            f"--policy.path={setting.checkpoints / row.checkpoint}",
            f"--env.type={row.name}",
            f"--env.task={LEROBOT_TASKS[row.name]}",
            *([f"--env.task_ids={list(tasks)}"] if row.tasks > 1 else []),
            f"--seed={FIRST_SEED + episodes.start}",
            f"--eval.n_episodes={len(episodes)}",
            f"--eval.max_episode_steps={row.cap}",
            "--eval.batch_size=1",
            f"--output_dir=eval{process}",
        ]


def sides_of(row):
    sides = {"rlmesh suite": ours, "official loop": official}
    return sides | ({"lerobot-eval": lerobot_eval} if row.checkpoint else {})


def run_together(python, commands, folder, variables):
    """Run the commands at once, and exit with their output if one fails."""
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open(folder / "output.txt", "a"))
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        children = []
        for words in commands:
            child = subprocess.Popen([python, *words], cwd=folder, env=variables, **streams)
            children.append(stack.enter_context(child))
            stack.callback(child.terminate)
        if any(child.wait() for child in children):
            sys.exit(f"{(folder / 'output.txt').read_text()[-6000:]}\nA side has failed, as above.")


def saved_episodes(folder):
    lines = (
        line for file in folder.rglob("episodes.jsonl") for line in file.read_text().splitlines()
    )
    return [[episode["steps"], episode["reward"]] for episode in map(json.loads, lines)]


def race(side, row, setting):
    variables = setting.python.variables(os.environ)
    variables["RACE_ROW"] = json.dumps(dataclasses.asdict(row))
    if side is not ours:
        variables["PYTHONPATH"] = os.pathsep.join(map(str, (setting.simulator, TESTS)))
    with tempfile.TemporaryDirectory() as name:
        commands = list(side(row, setting, folder := Path(name)))
        began = time.time()  # this clock is the same in every process
        run_together(setting.python.executable, commands, folder, variables)
        seconds = time.time() - began
        starts, spent, digests = zip(*read_notes(folder, "calls"), strict=True)
        episodes = saved_episodes(folder) if side is ours else read_notes(folder, "episodes")
    return Outcome(seconds, min(starts) - began, sum(spent), sorted(digests), sorted(episodes))
