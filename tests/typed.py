"""A user's program, which .ci/install checks with `mypy --strict` against the installed wheel."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

import rlmesh
import rlmesh.adapters as adapt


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
    rlmesh.run(Policy, Factory, episods=3)  # type: ignore[call-arg]
    rlmesh.bench.evaluate(Policy, protocol="bigym2", task_name="a", method="b", workers=2)
    return rlmesh.compare(first, second).p_value or rlmesh.run_suite(Policy, Factory).success_rate
