"""Scenarios on a two-node Ray cluster. It is run inside a network namespace that leads nowhere."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray
from crew import Seen, Stepper, Walk, Walks, alone, eventually, facts
from ray.cluster_utils import Cluster

import rlmesh

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
SEEDS = range(40)
OWN_FILES = {
    "kit/__init__.py": "",
    "kit/config.py": "import threading\nSETTINGS, LOCK = {'goal': 0}, threading.Lock()",
    "kit/task.py": "def make_env():\n    import builder\n    return builder.build()",
    "builder.py": """
import os, crew, kit.config
def build():
    assert os.environ["MUJOCO_GL"] == "set after the nodes had started"
    return crew.Walk(kit.config.SETTINGS["goal"])
""",
}


def add_node(cluster, address):
    settings = {"num_cpus": 2, "object_store_memory": 80 << 20, "include_dashboard": False}
    return cluster.add_node(node_ip_address=address, resources={address: 9}, **settings)


class Located(Walk):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"node": ray.util.get_node_ip_address()}


class Nodes(Seen):
    def __init__(self, when_both_play=lambda: None):
        super().__init__()
        self.nodes, self.when_both_play = set(), when_both_play

    def on_step(self, event):
        super().on_step(event)
        if event.info["node"] not in self.nodes:
            self.nodes.add(event.info["node"])
            if len(self.nodes) == 2:
                self.when_both_play()


def slow():
    return Located(pause=0.05)


def servers_refuse_strangers():
    listed = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    addresses = [line.split()[3] for line in listed if "ray::_Actor" in line and OTHER in line]
    refusals = []
    for address in addresses:  # an actor listens for Ray too
        with pytest.raises((ConnectionError, rlmesh.ProtocolException)) as raised:
            rlmesh.RemoteEnv(f"{OTHER}:{address.rpartition(':')[2]}")
        refusals.append("token" in str(raised.value))
    assert any(refusals)


def own_files_travel():
    """From a folder that no node has on its path, with state that only this process has set."""
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/kit")
        for name, source in OWN_FILES.items():
            with open(f"{folder}/{name}", "w") as file:
                file.write(source)
        sys.path.append(folder)
        from kit import config, task

        config.SETTINGS["goal"] = 1
        result = rlmesh.run(Stepper, task.make_env, seeds=SEEDS, workers=2, launcher="ray")
    assert facts(result) == facts(rlmesh.run(Stepper, Walk(1), seeds=SEEDS))


def an_env_has_its_own_environment():
    """It was built before the network was cut off, and each node finds it in the cache."""
    keywords = {"seeds": range(6), "workers": 2, "launcher": "ray"}
    result = rlmesh.run(
        rlmesh.RANDOM_SAMPLE, str(Path(__file__).with_name("pinned.py")), **keywords
    )
    assert facts(result) == facts(rlmesh.run(rlmesh.RANDOM_SAMPLE, "CartPole-v1", seeds=range(6)))


def actors_end():
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for address in (HEAD, OTHER):
        subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
    cluster = Cluster()
    add_node(cluster, HEAD)
    other = add_node(cluster, OTHER)

    with tempfile.TemporaryDirectory() as folder:  # which no node has on its path
        with open(f"{folder}/mine.py", "w") as file:
            file.write("from crew import Walk\ndef make_env(): return Walk()")
        command = [sys.executable, "-m", "rlmesh", "run", "crew:Stepper", f"{folder}/mine.py"]
        command += [
            "--seeds",
            "0..39",
            "--workers",
            "2",
            "--launcher",
            "ray",
            "--out",
            f"{folder}/o",
        ]
        command += ["--env-resources", '{"num_cpus": 0.5}', "--model-resources", '{"num_cpus": 1}']
        subprocess.run(command, check=True, env=os.environ | {"RAY_ADDRESS": cluster.address})
        assert facts(rlmesh.RunResult.load(f"{folder}/o")) == alone(SEEDS)
    print("PASSED the command line", flush=True)

    ray.init(cluster.address, _node_ip_address=HEAD)
    seen = Nodes(servers_refuse_strangers)
    result = rlmesh.run(Stepper, slow, seeds=SEEDS, workers=6, launcher="ray", hooks=seen)
    assert (facts(result), seen.nodes) == (alone(SEEDS), {HEAD, OTHER})
    actors_end()
    print("PASSED more workers than room", flush=True)

    os.environ["MUJOCO_GL"] = "set after the nodes had started"
    os.environ.update(https_proxy="http://127.0.0.1:9", no_proxy="", no_grpc_proxy="")
    own_files_travel()
    actors_end()
    print("PASSED the user's files and rendering variables, past a proxy", flush=True)

    an_env_has_its_own_environment()
    actors_end()
    print("PASSED an env in an environment of its own", flush=True)

    launcher = rlmesh.Ray(model_resources={"num_cpus": 0.5})
    suite = rlmesh.run_suite(Stepper, Walks, seeds=SEEDS, workers=2, replicas=2, launcher=launcher)
    assert facts(suite["far"]) == facts(rlmesh.run(Stepper, Walk(1), seeds=SEEDS))
    actors_end()
    print("PASSED a suite on placed replicas", flush=True)

    launcher = rlmesh.Ray(model_resources={})
    keywords = {"workers": 4, "launcher": launcher, "request_timeout_seconds": 60}
    assert facts(rlmesh.run(Stepper, Walks, seeds=SEEDS, **keywords)) == alone(SEEDS)
    actors_end()
    print("PASSED a placed model with as many workers as CPUs", flush=True)

    nowhere = rlmesh.Ray(env_resources={"num_gpus": 1})
    with pytest.raises(TimeoutError, match="no room"):
        rlmesh.run(Stepper, Walks, workers=2, launcher=nowhere, request_timeout_seconds=2)
    print("PASSED no room", flush=True)

    seen = Nodes(lambda: cluster.remove_node(other, allow_graceful=False))
    launcher = rlmesh.Ray(env_resources={"num_cpus": 0.25}, model_resources={"num_cpus": 0.25})
    keywords = {"workers": 4, "replicas": 2, "retries": 2, "launcher": launcher, "hooks": seen}
    result = rlmesh.run(Stepper, slow, seeds=range(150), **keywords)
    assert facts(result) == alone(range(150))
    assert max(episode.attempts for episode in result.episodes) > 1
    print("PASSED a killed node", flush=True)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main()
