"""Each benchmark played by its own packages, with none of rlmesh's code in between.

These functions run in the benchmark's environment, through `environments.call`.
"""

import os
import runpy
import tempfile
from pathlib import Path

import numpy as np
import tracing

STAY_OPEN = [0, 0, 0, 0, 0, 0, -1]


def trace(kind, observation, step, steps, keys=None):
    digests = []
    for _ in range(steps):
        seen, action = tracing.act(kind, observation, keys)
        digests.append(seen)
        observation = step(action)
    return digests


def libero_suite(name):
    """LIBERO's own suite, with a config of its defaults in a temporary folder."""
    os.environ["LIBERO_CONFIG_PATH"] = tempfile.mkdtemp(dir=".")
    Path(os.environ["LIBERO_CONFIG_PATH"], "config.yaml").touch()
    from libero import libero

    libero.set_libero_default_path()
    libero._assets_path_cache = os.environ["LIBERO_ASSETS"]
    from libero.libero import benchmark

    return benchmark.get_benchmark(name.replace("-", "_"))()


def libero_episodes(name, task, seed, episodes, frame_size=None):
    """Yields the env and its first observation, as OpenVLA and openpi begin each episode."""
    suite = libero_suite(name)
    from libero.libero.envs.env_wrapper import ControlEnv, OffScreenRenderEnv

    file = suite.get_task_bddl_file_path(task)
    if frame_size:
        sizes = {"camera_heights": frame_size, "camera_widths": frame_size}
        env = OffScreenRenderEnv(bddl_file_name=file, **sizes)
    else:
        env = ControlEnv(file, use_camera_obs=False, has_offscreen_renderer=False)
    env.seed(seed)
    told = {"instruction": suite.get_task(task).language}

    def step(action):
        observation, _, done, _ = env.step(np.asarray(action).tolist())
        return {**observation, **told}, done

    for start in suite.get_task_init_states(task)[:episodes]:
        env.reset()
        env.set_init_state(start)
        for _ in range(10):
            observation, _ = step(STAY_OPEN)
        yield observation, step


def libero(name, task, seed, episodes, steps):
    return [
        trace("libero", first, lambda action, step=step: step(action)[0], steps)
        for first, step in libero_episodes(name, task, seed, episodes, 256)
    ]


def libero_in_lerobot(name, task, seed, episodes, steps):
    """LeRobot's own env, reset as `lerobot-eval --eval.batch_size=1` resets it."""
    suite = libero_suite(name)
    from lerobot.sim.integrations.libero import LiberoEnv

    sizes = {"observation_height": 360, "observation_width": 360}
    env = LiberoEnv(suite, task, suite.name, obs_type="pixels_agent_pos", **sizes)

    def flat(result):
        pixels, state = result[0]["pixels"], result[0]["robot_state"]
        hand, joints = state["eef"], state["joints"]
        values = pixels["image"], pixels["image2"], hand["pos"], hand["quat"]
        values += state["gripper"]["qpos"], joints["pos"], joints["vel"], env.task_description
        return dict(zip(tracing.LIBERO_KEYS, values, strict=True))

    return [
        trace("libero", flat(env.reset(seed=seed + i)), lambda a: flat(env.step(a)), steps)
        for i in range(episodes)
    ]


def lerobot_caps():
    libero_suite("libero-10")
    from lerobot.sim.integrations.libero import TASK_SUITE_MAX_STEPS

    return {name.replace("_", "-"): cap for name, cap in TASK_SUITE_MAX_STEPS.items()}


def libero_tasks(names):
    """The name, the instruction and a digest of the start states of each task in these suites."""
    return {
        name: [
            (task.name, task.language, tracing.digest(suite.get_task_init_states(number)))
            for number, task in enumerate(suite.tasks)
        ]
        for name, suite in zip(names, map(libero_suite, names), strict=True)
    }


def libero_scripted(file, episodes):
    """Whether the scripted policy solves each episode of the first spatial task, and its steps."""
    policy, outcomes = runpy.run_path(file)["Scripted"](), []
    for observation, step in libero_episodes("libero-spatial", 0, 0, episodes):
        context, done, steps = {"state": {}}, False, 0
        while not done and steps < 220:
            observation, done = step(policy.predict(observation, context))
            steps += 1
        outcomes.append((bool(done), steps))
    return outcomes


def lerobot_gym(kind, name, episodes, steps):
    """The traces of ALOHA or PushT, and each episode's greatest reward."""
    import gymnasium

    env, traces, rewards = gymnasium.make(name, obs_type="pixels_agent_pos"), [], []

    def step(action):
        observation, reward, *_ = env.step(action)
        rewards[-1].append(float(reward))
        return observation

    for index in range(episodes):
        rewards.append([])
        traces.append(trace(kind, env.reset(seed=1000 + index)[0], step, steps))
    return traces, list(map(max, rewards))


def metaworld_experts(name):
    """Whether each task's expert succeeds on each goal of a benchmark, and in how many steps."""
    import metaworld
    from metaworld.policies import ENV_POLICY_MAP

    benchmark, outcomes = getattr(metaworld, name)(seed=0), {}
    for task, kind in benchmark.train_classes.items():
        env, outcomes[task] = kind(), []
        for goal in (one for one in benchmark.train_tasks if one.env_name == task):
            env.set_task(goal)
            (observation, _), expert = env.reset(), ENV_POLICY_MAP[task]()
            done, steps = False, 0
            while not done and steps < 500:
                action = np.clip(expert.get_action(observation.copy()), -1, 1).astype("f4")
                observation, *_, info = env.step(action)
                done, steps = bool(info["success"]), steps + 1
            outcomes[task].append((done, steps))
    return outcomes
