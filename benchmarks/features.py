"""Each feature at a usual size and at ten times that, to show what grows faster than its job.

python benchmarks/features.py [WORD ...]   runs the rows that have one of the words
"""

import ast
import asyncio
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
import rigs

import rlmesh

BOX = gym.spaces.Box(-1, 1, (4,))
ZERO = np.zeros(4, "f4")


class Wide(gym.Env):
    """Has that many leaves in its observation, or keys in its info, which nest three deep."""

    action_space = observation_space = BOX

    def __init__(self, leaves=0, keys=0, steps=100):
        self.observation, self.steps = ZERO, steps
        if leaves:
            self.observation_space = gym.spaces.Dict({f"leaf{i}": BOX for i in range(leaves)})
            self.observation = dict.fromkeys(self.observation_space, ZERO)
        self.info = {f"key{i}": {"a": {"b": 1.5, "c": ZERO}} for i in range(keys)}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation, self.info

    def step(self, action):
        self.t += 1
        return self.observation, 1.0, self.t == self.steps, False, self.info


class Reads(rlmesh.RunHooks):
    def __init__(self, role=None):
        self.role = role

    def on_step(self, event):
        self.role and event.read(self.role)


def fastest(call, times=5):
    def once():
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return min(once() for _ in range(times))


def play(way, env, model=None, *, episodes=1, **keywords):
    """Seconds for a whole run, connecting included."""
    model, keywords = model or rlmesh.Model(lambda _: ZERO), keywords | {"episodes": episodes}
    if way == "local":
        return fastest(
            lambda: rlmesh.run(model, Wide(**env) if type(env) is dict else env, **keywords)
        )
    if way == "async":
        target = Wide(**env) if type(env) is dict else env
        return fastest(lambda: asyncio.run(rlmesh.run_async(model, target, **keywords)))
    os.environ["RLMESH_SAME_HOST"] = "off" if way == "gRPC" else "on"
    with rigs.server(repr(env)) as address:
        return fastest(lambda: rlmesh.run(model, address, **keywords))


def in_fresh_python(*arguments):
    return fastest(
        lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    )


def imported(statement):
    program = f"import gymnasium, time; t = time.time(); {statement}; print(time.time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5))


def framework(name, leaves):
    model = importlib.import_module(f"rlmesh.{name}").Model(
        lambda observation: observation["leaf0"]
    )
    return play("local", Wide(leaves), model)


def vector(way, count):
    model = type("Batched", (rlmesh.Model,), {"predict_batch": lambda self, rows: rows})
    return play(way, gym.vector.SyncVectorEnv([Wide] * count), model, episodes=count)


def saved(count, use):
    with tempfile.TemporaryDirectory() as out:
        model = rlmesh.Model(lambda _: ZERO)
        run = lambda: rlmesh.run(model, Wide(steps=1), seeds=range(count), success=bool_of, out=out)  # noqa: E731
        first = fastest(run, 1)
        return first if use is None else fastest(lambda: use(out, run), 3)


def bool_of(info, result):
    return result.index % 3 > 0


def suite(tasks):
    model, envs = rlmesh.Model(lambda _: ZERO), {str(i): Wide(steps=1) for i in range(tasks)}
    return fastest(lambda: str(rlmesh.run_suite(model, envs, episodes=10, success=bool_of)), 3)


def rows():
    """Each is a name, a usual size or None, and a function from a size to seconds."""
    yield "`import rlmesh`, after Gymnasium", None, lambda _: imported("import rlmesh")
    yield (
        "That, and the first use of `rlmesh.run`",
        None,
        lambda _: imported("import rlmesh; rlmesh.run"),
    )
    yield "`rlmesh --help`", None, lambda _: in_fresh_python("-m", "rlmesh", "--help")
    for way in ("local", "async", "served", "gRPC"):
        yield f"A run of one step, {way}", None, lambda _, w=way: play(w, {"steps": 1})
        yield (
            f"Episodes of one step, {way}",
            100,
            lambda n, w=way: play(w, {"steps": 1}, episodes=n),
        )
        yield f"100 steps with N leaves, {way}", 50, lambda n, w=way: play(w, {"leaves": n})
        yield f"100 steps with N nested infos, {way}", 20, lambda n, w=way: play(w, {"keys": n})
    yield (
        "100 steps with N leaves and `on_step`",
        50,
        lambda n: play("local", Wide(n), hooks=Reads()),
    )
    arm, reads = (rigs.make_env("2x256"), rigs.make_model("2x256")), Reads(rigs.ROLES[0])
    yield (
        "Episodes of 96 steps that `read` a camera",
        1,
        lambda n: play("local", *arm, episodes=n, hooks=reads),
    )
    for name in filter(importlib.util.find_spec, ("torch", "jax")):
        yield f"100 steps with N leaves, {name}", 5, lambda n, name=name: framework(name, n)
    for way in ("local", "async"):
        yield f"100 steps of a vector env of N, {way}", 16, lambda n, w=way: vector(w, n)
    yield "A suite of N tasks, and its table", 10, suite
    yield "Saving N episodes of one step", 5000, lambda n: saved(n, None)
    yield "Resuming N finished episodes", 5000, lambda n: saved(n, lambda out, run: run())
    yield "Comparing N episodes", 5000, lambda n: saved(n, lambda out, _: rlmesh.compare(out, out))
    report = lambda out, _: rlmesh.write_report(out, f"{out}/report.html")  # noqa: E731
    yield "A report on N episodes", 5000, lambda n: saved(n, report)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        rlmesh.EnvServer(Wide(**ast.literal_eval(sys.argv[2])), sys.argv[3]).serve()
        sys.exit()
    print("| Milliseconds for | N | At N | At 10 N |\n|---|--:|--:|--:|")
    for name, size, measure in rows():
        if any(word in name for word in sys.argv[1:] or [""]):
            times = [f"{measure(n) * 1e3:,.1f}" for n in ([size, size * 10] if size else [None])]
            print(
                f"| {name} | {size or ''} | {times[0]} | {times[-1] if size else ''} |", flush=True
            )
