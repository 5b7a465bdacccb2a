"""What the viewer and videos cost a run, and how long a large report takes to write and to open.

The last needs Chromium and the package playwright.
"""

import contextlib
import os
import pty
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import rigs

import rlmesh

PORT = 8123
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
WATCHER = f"""
import http.client, json, time
version, page = "", http.client.HTTPConnection("127.0.0.1", {PORT})
while True:
    try:
        page.request("GET", f"/state?after={{version}}")
        version = json.load(page.getresponse())["version"]
    except Exception:
        page.close()
        time.sleep(0.02)
"""


class Computing(rigs.Arm):
    """Each step takes 5 ms of its thread's own time, with the GIL: the worst case for a viewer."""

    def step(self, action):
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            sum(range(1000))
        return super().step(action)


@contextlib.contextmanager
def watchers():
    """A client of the page, and a terminal as standard error, each read by another process."""
    reader, terminal = pty.openpty()
    saved = os.dup(2)
    with (
        subprocess.Popen([sys.executable, "-c", WATCHER]) as client,
        subprocess.Popen(["cat"], stdin=reader, stdout=subprocess.DEVNULL) as screen,
    ):
        os.dup2(terminal, 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            client.kill()
            screen.kill()


def costs():
    envs = {"waits": rigs.Arm("2x256", step_seconds=0.005), "computes": Computing("2x256")}
    ways = {
        "page": {"view": f"http:{PORT}"},
        "terminal": {"view": "terminal"},
        "video": {"video": "all"},
    }
    print("| The env | ms a step | " + " | ".join(ways) + " |\n|---|" + "--:|" * 4)
    for name, env in envs.items():

        def step_ms(env=env, **keywords):
            with tempfile.TemporaryDirectory() as out:
                model = rigs.make_model("2x256")
                result = rlmesh.run(model, env, episodes=2, out=out, progress=False, **keywords)
            return result.episodes[1].duration_s / result.episodes[1].steps * 1e3

        with watchers():
            rounds = [[step_ms(), *(step_ms(**way) for way in ways.values())] for _ in range(7)]
        added = (statistics.median(row[i] / row[0] - 1 for row in rounds) for i in (1, 2, 3))
        bare = statistics.median(row[0] for row in rounds)
        print(f"| {name} | {bare:.2f} | " + " | ".join(f"{share:+.1%}" for share in added) + " |")


def report():
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
        env, path = gym.make("CartPole-v1"), f"{out}/report.html"
        rlmesh.run(
            rlmesh.Model(rigs.balance), env, seeds=range(100_000), max_episode_steps=2, out=out
        )
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE
        ).new_page()
        steps = {
            "written": lambda: rlmesh.write_report(out, path),
            "opened": lambda: (page.goto(f"file://{path}"), page.wait_for_selector("#episodes td")),
            "sorted": lambda: page.get_by_role("button", name="seconds").click(),
        }
        for name, step in steps.items():
            began = time.perf_counter()
            step()
            print(f"A report on 100,000 episodes is {name} in {time.perf_counter() - began:.1f} s")
        print(f"It takes {os.path.getsize(path) / 1e6:.1f} MB")


if __name__ == "__main__":
    costs()
    report()
