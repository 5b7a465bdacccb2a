"""A user's program, which `mypy --strict` checks: against the source, and an installed wheel."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

import rlmesh
import rlmesh.adapters as adapt
from rlmesh.launchers import Launcher


class Factory(rlmesh.EnvFactory):
    success = "any"
    reset_options = ("trial_index",)

    def make(self, steps: int = 200) -> gym.Env[Any, Any]:
        return gym.make("CartPole-v1", max_episode_steps=steps)


class Policy(rlmesh.Model):
    spec = adapt.ModelSpec(
        {"image": adapt.Image(adapt.IMAGE_PRIMARY, size=96)},
        adapt.Action(adapt.Actuator(adapt.ACTION_GRIPPER, dim=1)),
    )

    def load(self, gain: float = 1.0) -> None:
        self.gain = gain

    def predict(self, observation: dict[str, Any]) -> NDArray[np.float32]:
        return np.zeros(1, np.float32)

    def predict_chunk_batch(self, observation: Any, execution_horizon: int, context: Any) -> Any:
        return np.zeros((len(context), execution_horizon, 1))

    def on_episode_end(self) -> None:
        self.gain = 1.0


class Log(rlmesh.RunHooks):
    async def on_step(self, event: rlmesh.StepEvent) -> None:
        print(event.reward + 1)


async def evaluate() -> float | None:
    async with Policy.from_config(gain=2).session("127.0.0.1:5555", view="http") as session:
        first = await session.run_async(seeds=range(3), hooks=Log())
    second = await rlmesh.run_async(Policy, Factory, episodes=3, workers="auto", out="runs/a")
    rlmesh.bench.evaluate(Policy, protocol="bigym2", task_name="a", method="b", workers=2)
    return rlmesh.compare(first, second).p_value or rlmesh.run_suite(Policy, Factory).success_rate


def accepted(model: rlmesh.Model, server: rlmesh.EnvServer, launcher: Launcher) -> None:
    rlmesh.EnvServer(Factory, port=5555)
    rlmesh.run(model=model, env="CartPole-v1")
    rlmesh.run(rlmesh.RANDOM_SAMPLE, gym.make("CartPole-v1"), seeds=[1, 2])
    rlmesh.run(rlmesh.RemoteModel("ws://host:8000", token="t"), [server, "host:5555"])
    rlmesh.run(model, lambda: gym.make("CartPole-v1"), workers=2, launcher=launcher)
    rlmesh.run(model, Factory(), workers=2, launcher=rlmesh.Ray(address="auto"))
    rlmesh.session(model, rlmesh.RemoteEnv("host:5555", token="t"), execution_horizon=4)
    tasks = {"a": rlmesh.Task(env=Factory, params={"steps": 3}, episodes=3)}
    rlmesh.run_suite(model, tasks, on_error="record")
    rlmesh.run_suite(model, {"a": "CartPole-v1", "b": Factory})


def rejected(model: rlmesh.Model) -> None:
    """A strict check fails on any of these comments that has no error to ignore."""
    rlmesh.run(model, 3.5)  # type: ignore[arg-type]
    rlmesh.run("CartPole-v1", model)  # type: ignore[arg-type]
    rlmesh.run(Policy, Factory, episods=3)  # type: ignore[call-arg]
    rlmesh.run(Policy, Factory, on_error="ignore")  # type: ignore[arg-type]
    model.session(Factory, workers=2)  # type: ignore[call-arg]
    rlmesh.RemoteEnv("host:5555", tokn="t")  # type: ignore[call-arg]
    rlmesh.EnvServer(3.5)  # type: ignore[arg-type]
    rlmesh.Task(Factory, episods=3)  # type: ignore[call-arg]
    rlmesh.Task(Factory, workers=3)  # type: ignore[call-arg]
