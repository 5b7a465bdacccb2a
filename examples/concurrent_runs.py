"""Several evaluations at once in one event loop, one of which is cancelled.

python examples/concurrent_runs.py
"""

import asyncio

import gymnasium as gym

import rlmesh


class Started(rlmesh.RunHooks):
    def __init__(self):
        self.first_episode = asyncio.Event()

    def on_episode_end(self, result):
        self.first_episode.set()  # hooks run in the awaiting task, so this is safe


async def evaluate(gain, episodes, hooks=None):
    model = rlmesh.Model(lambda obs: int(obs[2] + gain * obs[3] > 0))
    async with model.session(gym.make("CartPole-v1"), close_env=True) as sess:
        try:
            result = await sess.run_async(seeds=range(episodes), hooks=hooks, progress=False)
        except asyncio.CancelledError as cancelled:
            print(f"gain {gain}: cancelled, {cancelled.partial_result.num_episodes} episodes kept")
            raise
    print(f"gain {gain}: mean reward {result.mean_reward:.0f} over {result.num_episodes} episodes")


async def main():
    started = Started()
    endless = asyncio.create_task(evaluate(1.0, 100_000, started))
    await asyncio.gather(*(evaluate(gain, 5) for gain in (0.0, 0.02, 0.5)))
    await started.first_episode.wait()
    endless.cancel()
    await asyncio.wait([endless])


if __name__ == "__main__":
    asyncio.run(main())
