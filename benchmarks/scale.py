"""Workers against the ideal and against lockstep; what saving and loading a run cost.

python benchmarks/scale.py [cpu] [waiting] [saving] [loading]
"""

import statistics
import sys
import tempfile
import time
import tracemalloc

import gymnasium as gym
import numpy as np
import rigs

import rlmesh

WORKERS, FORWARD_SECONDS, STEP_SECONDS, STEPS = 64, 0.03, 0.07, 40


class Simulator(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (8,))

    def __init__(self, kind):
        self.kind = kind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(10, 2 * STEPS - 9) if self.kind == "uneven" else STEPS
        return np.zeros(8, "f4"), {}

    def step(self, action):
        if self.kind == "cpu":
            sum(i * i for i in range(100_000))
        else:  # a spread as of contacts and rendering, with the same mean
            factor = self.np_random.lognormal(-0.18, 0.6) if self.kind == "uneven" else 1
            time.sleep(STEP_SECONDS * factor)
        self.left -= 1
        return np.zeros(8, "f4"), 1.0, not self.left, False, {}


class Waiting(rlmesh.Model):
    """As a GPU: a batch of any size takes as long as one row."""

    def load(self):
        self.calls = []

    def predict_batch(self, observations):
        self.calls.append((time.perf_counter(), len(observations)))
        time.sleep(FORWARD_SECONDS)
        return observations

    def steady_rate(self):
        """Over the middle half of the steps, when all workers have started and none is idle."""
        moments, sizes = np.transpose(self.calls)
        done = np.cumsum(sizes)
        first, last = np.searchsorted(done, [done[-1] / 4, done[-1] * 3 / 4])
        return (done[last] - done[first]) / (moments[last] - moments[first])


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def cpu():
    def rate(workers):
        model, env = rlmesh.Model(lambda observation: observation), factory("cpu")
        result, seconds = timed(lambda: rlmesh.run(model, env, seeds=range(150), workers=workers))
        return result.total_steps / seconds

    one, two = np.median([(rate(1), rate(2)) for _ in range(3)], axis=0)
    print(f"CPU-bound: {one:.0f} steps/s in process, {two:.0f} on 2 workers: {two / one:.2f}x")


def factory(kind):
    return type("Factory", (rlmesh.EnvFactory,), {"make": lambda self: Simulator(kind)})


def lockstep(kind, episodes):
    """The usual loop. It is spared its start-up, and does not wait for episodes under way."""
    envs, model = gym.vector.AsyncVectorEnv([lambda: Simulator(kind)] * WORKERS), Waiting()
    (observations, _), ended, steps = envs.reset(seed=0), 0, 0
    began = time.perf_counter()
    while ended < episodes:
        observations, rewards, terminated, *_ = envs.step(model.predict_batch(observations))
        ended, steps = ended + terminated.sum(), steps + rewards.sum()
    seconds = time.perf_counter() - began
    envs.close()
    return steps / seconds


def waiting():
    ideal = WORKERS / (STEP_SECONDS + FORWARD_SECONDS)
    print(
        f"| Envs | Whole run | Steady | Of the ideal, {ideal:.0f} | Lockstep | Steady / lockstep |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for kind in ("even", "uneven"):
        model, began = Waiting(), time.perf_counter()
        result = rlmesh.run(model, factory(kind), seeds=range(20 * WORKERS), workers=WORKERS)
        whole, steady = result.total_steps / (time.perf_counter() - began), model.steady_rate()
        rival = lockstep(kind, 2 * WORKERS)
        cells = f"{whole:.0f} | {steady:.0f} | {steady / ideal:.0%} | {rival:.0f}"
        print(f"| {kind} | {cells} | {steady / rival:.2f}x |", flush=True)


def saving():
    """Each episode is timed, and counts at its fastest, as this machine's speed wanders."""

    class Clock(rlmesh.RunHooks):
        def __init__(self):
            self.moments = []

        def on_episode_end(self, result):
            self.moments.append(time.perf_counter())

    policies = {"balancing": rlmesh.Model(rigs.balance), "falling": rlmesh.Model(lambda _: 0)}
    for name, model in policies.items():
        times = {False: [], True: []}
        for saved in [False, True] * 30:
            with tempfile.TemporaryDirectory() as out:
                env, clock, out = gym.make("CartPole-v1"), Clock(), out if saved else None
                result = rlmesh.run(model, env, seeds=range(50), hooks=clock, out=out)
                times[saved].append(np.diff(clock.moments))
        bare, kept = (np.min(times[saved], axis=0).mean() * 1e6 for saved in (False, True))
        print(
            f"Saving, {name} ({result.total_steps / 50:.0f} steps an episode): {bare:.0f} us an "
            f"episode, {kept:.0f} saved: {kept / bare - 1:+.1%}"
        )
    with tempfile.TemporaryDirectory() as out:
        once = [timed(lambda i=i: rlmesh.run(model, env, out=f"{out}/{i}"))[1] for i in range(9)]
    print(f"A saved run of one episode: {statistics.median(once) * 1e3:.0f} ms")


def loading():
    model, env = rlmesh.Model(lambda _: 0), gym.make("CartPole-v1")
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as out:
            rlmesh.run(model, env, seeds=range(count), max_episode_steps=1, out=out)
            seconds = statistics.median(
                timed(lambda: rlmesh.RunResult.load(out))[1] for _ in range(3)
            )
            tracemalloc.start()
            rlmesh.RunResult.load(out)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        print(f"Loading {count:,} episodes: {seconds:.3f} s, {peak / 1e6:.1f} MB")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cpu", "waiting", "saving", "loading"):
        globals()[name]()
