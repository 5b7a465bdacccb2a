"""One process's share of a row, in a bare loop over the benchmark's own env."""

import json
import os
import sys

import numpy as np
import plain_loops
from notes import note
from policies import policy_for
from rows import FIRST_SEED, Row

GYM_IDS = {
    "aloha": "gym_aloha:gym_aloha/AlohaTransferCube-v0",
    "pusht": "gym_pusht:gym_pusht/PushT-v0",
}


def gym_episodes(env, episodes):
    def step(action):
        observation, reward, terminated, truncated, _ = env.step(action)
        return observation, reward, terminated or truncated

    for index in episodes:
        yield env.reset(seed=FIRST_SEED + index)[0], step
    env.close()


def registered(row, task, episodes):
    import gymnasium
    from lerobot.sim.integrations.gym import canonical_observation

    options = {"max_episode_steps": row.cap, "disable_env_checker": True}
    env = gymnasium.make(GYM_IDS[row.name], obs_type="pixels_agent_pos", **options)
    return gym_episodes(env, episodes), canonical_observation


def libero_as_lerobot(row, task, episodes):
    suite = plain_loops.libero_suite("libero-spatial")
    from lerobot.sim.integrations.libero import LiberoEnv, canonical_observation

    sizes = {"observation_height": 360, "observation_width": 360}
    env = LiberoEnv(suite, task, suite.name, obs_type="pixels_agent_pos", **sizes)
    return gym_episodes(env, episodes), canonical_observation


def libero_as_openpi(row, task, episodes):
    def inputs(seen):
        return {
            "observation.images.image": seen["agentview_image"][::-1, ::-1],
            "observation.images.image2": seen["robot0_eye_in_hand_image"][::-1, ::-1],
            "observation.state": np.float32(seen["robot0_eef_pos"]),
        }

    def rewarded():
        for first, step in plain_loops.libero_episodes(
            "libero-spatial", task, 7, len(episodes), 256
        ):

            def with_reward(action, step=step):
                observation, done = step(action)
                return observation, done, done

            yield first, with_reward

    return rewarded(), inputs


LOOPS = dict.fromkeys(GYM_IDS, registered)
LOOPS |= {"libero": libero_as_lerobot, "libero-formula": libero_as_openpi}


def play(row, policy, inputs, observation, step):
    queue, steps, total, done = [], 0, 0.0, False
    while not done and steps < row.cap:
        queue = queue or list(policy.chunk(inputs(observation)))
        observation, reward, done = step(queue.pop(0))
        steps, total = steps + 1, total + float(reward)
    note("episodes", steps, total)


if __name__ == "__main__":
    row, (checkpoints, process) = Row(**json.loads(os.environ["RACE_ROW"])), sys.argv[1:]
    policy, (tasks, indexes) = policy_for(row, checkpoints), row.share(int(process))
    for task in tasks:
        episodes, inputs = LOOPS[row.name](row, task, indexes)
        for first, step in episodes:
            play(row, policy, inputs, first, step)
