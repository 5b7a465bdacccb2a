"""Microseconds per step through each interface, beside a plain loop and rlmesh 0.1.0.

    python benchmarks/steps.py [WAY ...]

rlmesh 0.1.0 has the same import name, so it is installed, once, into build/reference.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import venv
from pathlib import Path

import rigs

import rlmesh
import rlmesh.numpy

RIGS = ("cartpole", "state", "2x256", "3xVGA")
# name: how the episodes are played, which sides are in another process, and over which link
WAYS = {
    "plain loop": ("plain", "", ""),
    "local": ("run", "", ""),
    "local, by hand": ("session", "", ""),
    "local, async": ("async", "", ""),
    "served env": ("run", "env", ""),
    "served env, by hand": ("session", "env", ""),
    "served env, async": ("async", "env", ""),
    "served env, gRPC": ("run", "env", "off"),
    "served env, gRPC, async": ("async", "env", "off"),
    "served model": ("run", "model", ""),
    "both served": ("run", "env model", ""),
    "both served, gRPC": ("run", "env model", "off"),
}
ON_REFERENCE = ("local", "served env, gRPC", "both served, gRPC")


def reference_python():
    home = Path(__file__).parents[1] / "build" / "reference"
    python = home / "bin" / "python"
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        packages = ["rlmesh==0.1.0", "gymnasium", "pillow", "typing_extensions"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (home / "ready").touch()
    return python


def by_hand(reset, predict, step):
    def play(episodes):
        steps = 0
        for seed in range(episodes):
            (observation, _), done = reset(seed=seed), False
            while not done:
                observation, _, terminated, truncated, _ = step(predict(observation))
                steps, done = steps + 1, terminated or truncated
        return steps

    return play


def measure(way, rig):
    how, served, os.environ["RLMESH_SAME_HOST"] = WAYS[way]
    with contextlib.ExitStack() as stack:
        model = rigs.make_model(rig)
        if "model" in served:
            model = rlmesh.numpy.RemoteModel(stack.enter_context(rigs.server("model", rig)))
        env = (
            stack.enter_context(rigs.server("env", rig)) if "env" in served else rigs.make_env(rig)
        )
        if how == "plain":  # with no adapter, so that it shows what the env alone costs
            policy = rigs.balance if rig == "cartpole" else lambda observation: rigs.ACTION[:7]
            return rigs.microseconds_per_step(by_hand(env.reset, policy, env.step))
        if how == "session":
            session = stack.enter_context(rlmesh.session(model, env))
            return rigs.microseconds_per_step(by_hand(session.reset, session.predict, session.step))
        if how == "async":
            return rigs.microseconds_per_step(
                lambda n: asyncio.run(rlmesh.run_async(model, env, seeds=range(n))).total_steps
            )
        return rigs.microseconds_per_step(
            lambda n: rlmesh.run(model, env, seeds=range(n)).total_steps
        )


def in_child(python, way, rig):
    command = [python, "-W", "ignore", __file__, "--measure", way, rig]
    done = subprocess.run(command, capture_output=True, text=True)
    return f"{float(done.stdout):,.1f}" if done.returncode == 0 else "failed"


def main(ways):
    print("| way | " + " | ".join(RIGS) + " |\n|---|" + "--:|" * len(RIGS))
    for way in ways or WAYS:
        contenders = {way: sys.executable}
        if way in ON_REFERENCE:
            contenders[f"{way}, rlmesh 0.1.0"] = reference_python()
        for name, python in contenders.items():
            cells = (in_child(python, way, rig) for rig in RIGS)
            print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", "env", rig, address]:
            rlmesh.EnvServer(rigs.make_env(rig), address).serve()
        case ["--serve", "model", rig, address]:
            rigs.make_model(rig).serve(address)
        case ["--measure", way, rig]:
            print(measure(way, rig))
        case ways:
            main(ways)
