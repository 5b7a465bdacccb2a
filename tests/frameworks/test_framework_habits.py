"""What torch and jax keep for each thread and each process must not change a result."""

import asyncio
import time

import jax
import numpy as np
import pytest
import torch
from habits import Drift, Drifts, lanes, played

import rlmesh
import rlmesh.torch

SEEDS = range(6)


class Diffusion(rlmesh.torch.Model):
    def predict_batch(self, observations):
        return observations[:, 1:] / 4 + torch.randn(len(observations), 1)


class TorchDrift(Drift):
    def draw(self):
        return torch.rand(1).item()


def test_torchs_global_noise_follows_the_seeds_on_every_path(serve, run):
    torch.manual_seed(3)
    before = torch.get_rng_state()
    alone = played(rlmesh.run(Diffusion, Drift(), seeds=SEEDS))
    assert len(set(alone)) == 6
    assert played(run(Diffusion, lanes(), seeds=SEEDS)) == alone
    assert played(run(Diffusion, lanes(4), seeds=SEEDS, replicas=2)) == alone
    assert played(run(Diffusion, Drifts, seeds=SEEDS, workers=2)) == alone
    both = played(rlmesh.run(Diffusion, TorchDrift(), seeds=SEEDS))
    assert played(run(Diffusion, serve([TorchDrift(), TorchDrift()]), seeds=SEEDS)) == both
    assert torch.get_rng_state().equal(before)


class Modes(rlmesh.Model):
    def predict(self, observation):
        half = (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), half
        modes += jax.config.jax_numpy_rank_promotion == "raise", jax.config.jax_disable_jit
        return np.array([sum(mode << place for place, mode in enumerate(modes))], float)


class AsyncModes(Modes):
    async def predict(self, observation):
        await asyncio.sleep(0)
        return super().predict(observation)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: jax.numpy_rank_promotion("raise"),
        jax.disable_jit,
    ],
)
def test_the_callers_modes_reach_the_models_thread(mode, serve):
    usual = played(rlmesh.run(Modes, Drift(), seeds=SEEDS))
    with mode():
        expected = played(rlmesh.run(Modes, Drift(), seeds=SEEDS))
        assert played(asyncio.run(rlmesh.run_async(Modes, Drift(), seeds=SEEDS))) == expected
        assert played(rlmesh.run(Modes, lanes(), seeds=SEEDS, replicas=2)) == expected
        assert played(rlmesh.run(AsyncModes, Drift(), seeds=SEEDS)) == expected
        served = rlmesh.RemoteModel(serve(Modes()).address)
    assert played(rlmesh.run(served, Drift(), seeds=SEEDS)) == expected != usual


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(2, 1, dtype=torch.float64)
        self.register_buffer("hidden", torch.zeros(1, dtype=torch.float64))

    @torch.no_grad()
    def forward(self, observation):
        self.hidden.mul_(0.5 * bool(observation[0])).add_(self.cell(observation))
        return self.hidden.clone()


@pytest.mark.filterwarnings("ignore:episodes take turns")
def test_replicas_share_weights_but_not_buffers_and_a_buffer_is_state():
    net, weights = Recurrent(), set()
    alone = played(rlmesh.run(rlmesh.torch.Model(net), Drift(), seeds=SEEDS))
    assert played(rlmesh.run(rlmesh.torch.Model(net), lanes(), seeds=SEEDS)) == alone
    net.register_forward_hook(lambda copy, *_: weights.add((id(copy), copy.cell.weight.data_ptr())))
    assert played(rlmesh.run(rlmesh.torch.Model(net), lanes(), seeds=SEEDS, replicas=3)) == alone
    assert [len(set(column)) for column in zip(*weights, strict=True)] == [3, 1]


def test_checkpoints_are_told_apart_by_their_weights_in_another_process(python, tmp_path):
    program = f"""
        import os, jax, rlmesh, stable_baselines3, torch
        torch.set_num_threads(1)
        ppo = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
        ppo.policy.value_net.bias.data += float(os.environ["BIAS"])
        offset = jax.numpy.zeros(4)
        shift = jax.jit(lambda observation: observation + offset)
        policy = lambda x: int(ppo.predict(jax.device_get(shift(x)), deterministic=True)[0])
        out = {str(tmp_path / "run")!r}
        try:
            result = rlmesh.run(rlmesh.Model(policy), "CartPole-v1", episodes=3, out=out)
            print(result.num_episodes, result.advisories)
        except ValueError as error:
            print(error)
    """
    assert python(program, BIAS="0").stdout == python(program, BIAS="0").stdout == "3 ()\n"
    assert "value_net" in python(program, BIAS="1e-6").stdout


def test_lanes_on_threads_each_get_their_own_torch_stream(serve):
    class Slow(Drift):
        def reset(self, **keywords):
            self.t = 0
            return super().reset(**keywords)

        def draw(self):
            time.sleep(0.01)
            return torch.rand(1).item() if self.t > 1 else 0.5

    model, before = rlmesh.Model(lambda observation: observation[1:]), torch.get_rng_state()
    lanes = serve([Slow() for _ in range(3)])
    assert played(model.run(lanes, seeds=SEEDS)) == played(model.run(Slow(), seeds=SEEDS))
    assert torch.get_rng_state().equal(before)
