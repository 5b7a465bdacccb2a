"""An env on another minor version of Python, with real packages and a real compiler.

OTHER_PYTHON names that Python, which must be one for which NumPy 1.26 has wheels: 3.10 to 3.12.
"""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rlmesh
from rlmesh._rlmesh import RLMeshException
from rlmesh._venvs.compiling import compiled_core
from rlmesh._venvs.environment import Environment
from rlmesh._venvs.probe import locate, probe
from rlmesh._venvs.processes import never
from rlmesh._venvs.requirements import Requirements

pytestmark = pytest.mark.timeout(1200)
# The compiled core resizes each frame, and takes it to floats.
PLAY = """
import hashlib, gymnasium as gym, numpy as np, rlmesh, rlmesh.adapters as adapt

class Noise(gym.Env):
    observation_space = gym.spaces.Dict({"cam": gym.spaces.Box(0, 255, (48, 64, 3), np.uint8)})
    action_space = gym.spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"cam": self.random.randint(0, 256, (48, 64, 3)).astype(np.uint8)}

    def reset(self, *, seed=None, options=None):
        self.random = np.random.RandomState(seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, False, False, {}

def predict(observation):
    seen.update(observation["image"].tobytes())
    return np.zeros(1, np.float32)

seen, move = hashlib.sha256(), adapt.Action(adapt.Actuator("x/move", dim=1))
image = adapt.Image(adapt.IMAGE_PRIMARY, size=20, dtype="float32", normalize=True, fit="stretch")
model = rlmesh.numpy.Model(predict, spec=adapt.ModelSpec({"image": image}, move))
env = adapt.tag(Noise(), adapt.EnvTags({"cam": adapt.ImageTag(adapt.IMAGE_PRIMARY)}, move))
with rlmesh.EnvServer(env) as server:
    server.start()
    result = rlmesh.run(model, server.address, seeds=[0, 1], max_episode_steps=5)
print(result.mean_reward, seen.hexdigest())
"""


@pytest.fixture(scope="module")
def other():
    python = probe(locate(os.environ["OTHER_PYTHON"]), never)
    assert not python.version.startswith("{}.{}.".format(*sys.version_info))
    return python


@pytest.fixture(scope="module")
def requirements(other):
    return Requirements(["numpy==1.26.*"], python=f"=={other.version}")


@pytest.fixture(scope="module")
def interpreter(other, requirements, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLMESH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("UV_PYTHON_DOWNLOADS", "never")
        patch.setenv("PATH", str(Path(other.executable).parent), prepend=os.pathsep)
        yield Environment(requirements).prepare()


def test_numpy_1_on_another_python_sees_the_same_floats(interpreter, requirements, python):
    variables = interpreter.variables(os.environ)

    there = subprocess.check_output(interpreter.command(PLAY), env=variables, text=True)

    assert interpreter.call(requirements.unmet) == []
    assert there.startswith("5.0 ")
    assert there == python(PLAY).stdout


def test_the_core_is_compiled_once_and_serves_a_python_that_is_named(interpreter, python):
    program = f"""
        from rlmesh._venvs.environment import Environment
        interpreter = Environment(python={interpreter.executable!r}).prepare()
        print(interpreter.call(eval, "__import__('rlmesh').__file__"))
    """

    done = python(program, CC="no-such-compiler", UV_OFFLINE="1")

    assert done.stderr == ""
    assert os.path.samefile(done.stdout.strip(), rlmesh.__file__)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-compiler", "apt install build-essential"), ("false", "Check that the C compiler")],
)
def test_no_working_compiler_is_one_error_and_leaves_nothing(
    compiler, message, other, tmp_path, monkeypatch
):
    monkeypatch.setenv("RLMESH_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", compiler)

    with pytest.raises(RLMeshException, match=message):
        compiled_core(other, never)

    assert list(tmp_path.glob("environments/*/*")) == []


def test_missing_headers_are_named_with_their_package(other, tmp_path, monkeypatch):
    monkeypatch.setenv("RLMESH_CACHE_DIR", str(tmp_path))

    with pytest.raises(RLMeshException, match=r"apt install python3\.\d+-dev"):
        compiled_core(dataclasses.replace(other, headers=str(tmp_path)), never)
