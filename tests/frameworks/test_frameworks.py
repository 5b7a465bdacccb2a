"""Real torch, jax and Stable-Baselines3."""

import gymnasium as gym
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from rigs import Camera, Clock, Watcher, outcomes, spec_of
from test_docs import ROOT, examples_in

import rlmesh
import rlmesh.adapters as adapt
import rlmesh.jax
import rlmesh.torch

TENSORS = {rlmesh.torch: torch.Tensor, rlmesh.jax: jax.Array}
MAKE = {rlmesh.torch: torch.as_tensor, rlmesh.jax: jax.numpy.asarray}


@pytest.fixture(params=TENSORS, ids=["torch", "jax"])
def module(request):
    return request.param


def tensor_env(module):
    class TensorEnv(Camera):
        def observe(self):
            return {
                k: v if k == "task" else MAKE[module](v.copy())
                for k, v in super().observe().items()
            }

        def step(self, action):
            assert isinstance(action, TENSORS[module])
            observation, reward, ended, _, _ = super().step(action)
            return (
                observation,
                MAKE[module](reward),
                MAKE[module](ended),
                False,
                {"success": action > 0},
            )

    return TensorEnv


@pytest.mark.parametrize("method", ["predict", "predict_batch", "predict_chunk"])
def test_a_model_gets_tensors_and_a_numpy_env_gets_arrays(run, host, place, module, method):
    def answer(self, observation):
        assert isinstance(observation["cam"], TENSORS[module])
        return (observation["t"] + 1)[None] if method == "predict_chunk" else observation["t"] + 1

    spec = spec_of(cam=adapt.Image(adapt.IMAGE_PRIMARY), t=adapt.State("x/time"))
    for spec in (spec, rlmesh.NO_ADAPTER):  # noqa: B020
        model = type("Policy", (module.Model,), {method: answer, "spec": spec, "device": "cpu"})()
        run(host(model), place(env := Camera()), hooks=(watcher := Watcher()))
        assert env.actions == [1, 2, 3]
        assert type(watcher.steps[0].action) is np.ndarray


def test_an_env_of_one_framework_plays_a_model_of_another(place, module):
    other = rlmesh.jax if module is rlmesh.torch else rlmesh.torch
    factory = type("Factory", (module.EnvFactory,), {"make": lambda self: tensor_env(module)()})
    model = other.Model(lambda obs: obs["t"] + 1, spec=spec_of(t=adapt.State("x/time")))
    assert outcomes(model.run(place(factory), seeds=[3])) == [
        (0, 3, None, 3, 1.5, True, False, True)
    ]


def test_a_session_speaks_its_envs_framework(module, serve):
    model = rlmesh.Model(lambda obs: obs["t"] + 1, spec=rlmesh.NO_ADAPTER)
    for env in (tensor_env(module)(), module.RemoteEnv(serve(Camera()).address)):
        with model.session(env) as session:
            observation, _ = session.reset()
            values = [
                observation["t"],
                session.read(observation, "x/time"),
                session.predict(observation),
            ]
            values.append(session.step(values[-1])[0]["cam"])
        assert all(isinstance(value, TENSORS[module]) for value in values)


def test_a_vector_handle_takes_and_gives_tensors(module, serve):
    with module.RemoteVectorEnv(serve([Clock(), Clock()]).address, device="cpu") as env:
        observation, _ = env.reset()
        assert all(isinstance(part, TENSORS[module]) for part in env.step(observation)[:4])


def test_torch_shares_memory_on_the_cpu_and_takes_flipped_frames():
    class Flipped(Camera):
        def observe(self):
            t = super().observe()["t"].copy()  # an array that the env kept would be copied
            made.append(t.ctypes.data)
            return self.view | {"t": t, "cam": self.view["cam"].copy()[::-1]}

    env, made, pointers = Flipped(1), [], []
    weight = torch.ones(1, requires_grad=True, dtype=torch.bfloat16)
    model = rlmesh.torch.Model(
        lambda obs: pointers.append(obs["t"].data_ptr()) or weight * 2, spec=rlmesh.NO_ADAPTER
    )
    model.run(env)
    assert (pointers, env.actions) == (made[:1], [2])


def test_inputs_are_moved_to_the_device():
    devices = []
    model = rlmesh.torch.Model(lambda obs: devices.append(obs.device.type) or [0])
    model.device = "meta"
    model.run(Clock(1))
    assert devices == ["meta"]


def test_a_torch_module_is_a_policy():
    rlmesh.torch.Model(torch.nn.Identity()).run(env := Clock())
    assert env.actions == [0, 1, 2]


def test_a_missing_framework_says_what_to_install(python):
    done = python("""
        import sys
        sys.modules["torch"] = None
        try:
            import rlmesh.torch
        except ImportError as error:
            print(error)
    """)
    assert "pip install torch" in done.stdout


def test_stable_baselines3_trains_on_a_remote_env_and_is_evaluated(spawn, serve):
    address, settings = spawn("CartPole-v1").address, {"seed": 0, "n_steps": 512, "device": "cpu"}
    with rlmesh.RemoteEnv(address) as env:
        agent = sb3.PPO("MlpPolicy", env, **settings).learn(4096)
    twin = sb3.PPO("MlpPolicy", gym.make("CartPole-v1"), **settings).learn(4096)
    assert np.array_equal(agent.policy.parameters_to_vector(), twin.policy.parameters_to_vector())

    model = rlmesh.Model(lambda obs: agent.predict(obs, deterministic=True)[0])
    local = model.run(gym.make("CartPole-v1"), seeds=range(5))
    served = rlmesh.RemoteModel(serve(model).address).run(address, seeds=range(5))
    assert outcomes(served) == outcomes(local)
    assert (
        local.mean_reward
        > 3 * rlmesh.run(rlmesh.RANDOM_SAMPLE, address, seeds=range(5)).mean_reward
    )


def test_an_argmax_does_as_a_discrete_action(module):
    model = module.Model(lambda observation: MAKE[module]([0, 1]).argmax())
    assert model.run(gym.make("FrozenLake-v1"), seeds=[0]).total_steps > 0


def test_the_manuals_example_runs():
    (source,) = examples_in(ROOT / "docs" / "frameworks.md")
    exec(source, names := {})

    actions = names["Policy"]().predict({"image": torch.zeros(3, 96, 96)})

    assert actions.shape == (2,)
