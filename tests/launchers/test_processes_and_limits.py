"""Exit statuses, forked children, full disks, locks, and the limits of a container."""

import errno
import os
import resource
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack

import pytest
from crew import eventually
from films import frames_of
from rigs import RLMESH

import rlmesh
from rlmesh._runtime import machine
from rlmesh.results import journal

linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("run env.py CartPole-v1 --seeds 0..3", "def policy(observation): sys.exit(0)"),
        ("run env.py CartPole-v1", "def policy(observation): raise click.exceptions.Exit"),
        ("run random env.py", "def make_env(): sys.exit(256)"),
        ("run random env.py --workers 2", "def make_env(): sys.exit()"),
        (
            "suite random env.py",
            "Factory = type('F', (crew.Walks,), {'make': lambda s, goal: exit()})",
        ),
        ("check env.py", "sys.exit()"),
        ("serve env.py", "sys.exit(False)"),
    ],
)
def test_a_command_that_the_users_code_ends_has_failed(command, source, cli, write):
    write(f"import sys, click, crew\n{source}".replace("{'make'", "{'__module__': 'env', 'make'"))
    assert "SystemExit" in cli(*command.split(), status=1).stderr


def test_a_run_that_is_quit_from_the_viewer_has_failed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = "run", "random", "films:make_env", "--episodes", "100000", "--view", f"http:{port}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RLMESH, *words, "--out", tmp_path], **pipes) as child:
        journal = tmp_path / "episodes.jsonl"
        eventually(lambda: journal.exists() and journal.stat().st_size, 60)
        key = urllib.request.Request(f"http://127.0.0.1:{port}/key", b"", {"X-Key": "q"})
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(key).close()
        summary, said = child.communicate()

    assert (child.returncode, "success" in summary) == (1, True)
    assert "the run is unfinished" in said
    assert "to resume" in said


FORKING = """
    import os, signal, time, crew
    class Env(crew.Walk):
        def step(self, action):
            if not (child := os.fork()):
                time.sleep(20)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return super().step(action)
    def make_env():
        return Env()
"""


@pytest.mark.parametrize("where", ["here", "workers", "server", "lanes"])
def test_a_child_that_is_terminated_as_it_is_forked_dies_alone(where, cli, write, spawn):
    env = write(FORKING)
    if where in ("server", "lanes"):
        env = spawn(env, "--num-envs", 1 + (where == "lanes")).address
    flags = ["--workers", 2] * (where == "workers")
    assert "Saved" in cli("run", "crew:Stepper", env, "--seeds", "0..5", *flags).stderr


def test_a_video_that_cannot_be_written_fails_the_run_and_is_made_on_resuming(write, tmp_path, cli):
    write("""
        import numpy as np, films
        class Noisy(films.Set):
            def render(self):
                size = 200 if self.seed == 1 else 8
                return np.random.default_rng(self.t).integers(256, size=(size, size, 3), dtype="u1")
        make_env = Noisy
    """)
    words = "run", "random", "env.py", "--seeds", "0..2", "--video", "all", "--out", "run"

    failed = subprocess.run(
        [*RLMESH, *words, "--on-error", "record"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert (failed.returncode, "a video cannot be written" in failed.stderr) == (1, True)
    assert rlmesh.RunResult.load(tmp_path / "run").num_episodes == 1
    cli(*words)
    assert [len(frames_of(one)) for one in tmp_path.glob("run/videos/*/render*.mp4")] == [5] * 3


HOLDER = """
import fcntl, pathlib, socket, sys, time
from rlmesh.results import journal
def refuse(*arguments):
    raise OSError(37, "No locks available")
fcntl.flock, journal._LEASE_SECONDS = refuse, 1.0
if sys.argv[2] == "another":
    socket.gethostname = lambda: "another"
held = journal.FolderLock(pathlib.Path(sys.argv[1]), "suite.json")
print("held", flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize("host", ["this", "another"])
def test_without_flock_a_folder_has_one_writer_and_outlives_a_kill(host, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(journal, "_LEASE_SECONDS", 1.0)
    command = [sys.executable, "-c", HOLDER, tmp_path, host]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder, ExitStack() as ending:
        ending.callback(holder.kill)
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(RuntimeError, match="another run is writing"):
            journal.FolderLock(tmp_path, "suite.json")

    for _ in range(2):
        journal.FolderLock(tmp_path, "suite.json").release()
    assert not (tmp_path / ".lease").exists()


@linux
def test_the_same_host_link_needs_nothing_that_conda_forges_python_lacks(python):
    done = python(
        """
        import fcntl, os
        for module in (os, fcntl):
            for name in [name for name in vars(module) if "memfd" in name or "SEAL" in name]:
                delattr(module, name)
        import gymnasium as gym, rlmesh
        frames = gym.spaces.Box(0, 255, (99, 99, 3), "u1")
        env = gym.make("CartPole-v1")
        env = gym.wrappers.TransformObservation(env, lambda _: frames.low, frames)
        with rlmesh.EnvServer(env) as server:
            server.start()
            with rlmesh.RemoteEnv(server.address) as env:
                print(env.reset()[0].shape, "memfd:rlmesh" in open("/proc/self/maps").read())
        """,
        RLMESH_SAME_HOST="on",
    )
    assert done.stdout == "(99, 99, 3) True\n"


VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/memory.max": "9000",
    "sys/fs/cgroup/job/memory.current": "5000",
    "sys/fs/cgroup/job/memory.stat": "anon 4000\ninactive_file 600\nactive_file 400",
    "sys/fs/cgroup/job/cpu.max": "250000 100000",
}
VERSION_1_IN_DOCKER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}
UNLIMITED = VERSION_1_IN_DOCKER | {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
}


@linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [(VERSION_2, (3, 5000)), (VERSION_1_IN_DOCKER, (3, 5000)), (UNLIMITED, (64, 102400))],
)
def test_cores_and_memory_are_those_of_the_cgroup(files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"proc/meminfo": "MemAvailable:  100 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))

    assert (machine.cores(), machine.available_memory()) == expected
