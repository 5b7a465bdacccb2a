"""Uses rlmesh's envs directly. These functions run in the benchmark's environment."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plain_loops
import tracing

import rlmesh.adapters as adapt
from rlmesh.bench import get_protocol
from rlmesh.bench.libero import assets, package, tasks


def make(name, task, **overrides):
    protocol = get_protocol(name)
    return protocol.make_env(protocol.tasks[task], None, **overrides)


def libero_tasks():
    """As `plain_loops.libero_tasks`."""
    libero = package.import_libero(assets.find_assets())

    def starts(suite, task):
        return tracing.digest(package.read_start_states(package.task_files(libero, suite, task)[1]))

    return {
        suite: [(task, tasks.instruction_for(task), starts(suite, task)) for task in names]
        for suite, names in tasks.SUITES.items()
    }


def libero_by_hand():
    """Facts about a task with an open drawer, reset in many ways, beside a second env."""
    small = {"frame_size": 48, "settling_steps": 1}
    np.random.seed(5)
    env = make("libero-spatial", 4, render_mode="rgb_array", **small)
    starts = {"first": env.reset(), "next": env.reset(), "seed 1": env.reset(seed=1)}
    frame = env.step(plain_loops.STAY_OPEN)[0]["agentview_image"]

    starts["trial 51"] = env.reset(seed=9, options={"trial_index": 51})
    other = make("libero-object", 0, **small)
    env._simulator.env.timestep = 1000  # where robosuite's horizon is
    frames = [env.step(plain_loops.STAY_OPEN)[0]["agentview_image"]]
    upright = np.array_equal(env.render(), frames[0][::-1, ::-1])
    env.step(plain_loops.STAY_OPEN)
    other.close()
    with ThreadPoolExecutor(1) as thread:
        drawing = thread.submit(lambda: [np.random.normal() for _ in range(1_000_001)])
        starts["trial 0"] = observation, _ = env.reset(options={"trial_index": 0})
    plate = adapt.State("x/object_pos", part="plate_1", provenance="privileged")
    (place,) = adapt.resolve_reader(env, plate)(observation).values()
    env.close()
    env.close()
    return {
        "starts": {how: tracing.digest(start[0]) for how, start in starts.items()},
        "draws its own scene beside another env": np.array_equal(frame, frames[0]),
        "renders upright": upright,
        "is within its space": observation in env.observation_space,
        "tags the plate": np.allclose(place, observation["plate_1_pos"]),
        "leaves the caller's generator alone": np.array_equal(
            drawing.result(), np.random.RandomState(5).normal(size=1_000_001)
        ),
        "needs no torch": "torch" not in sys.modules,
        "logs to no file": not logging.getLogger("robosuite_logs").handlers,
    }


def downloaded_assets():
    """The text of each asset, or the error."""
    try:
        folder = assets.find_assets()
    except ValueError as error:
        return str(error)
    return {str(file.relative_to(folder)): file.read_text() for file in folder.glob("*/*.xml")}


def mt50_goals(count):
    """Our first goals of MT50, and Meta-World's own. It draws each task's after the last one's."""
    import pickle

    import metaworld

    classes = dict(list(metaworld.env_dict.MT50_V3.items())[:count])
    arguments = {task: metaworld.env_dict.MT50_V3_ARGS_KWARGS[task] for task in classes}
    theirs = metaworld._make_tasks(classes, arguments, metaworld._MT_OVERRIDE, seed=0)
    envs = [make("metaworld-mt50", number, use_one_hot=True) for number in range(count)]
    return {
        "tasks": list(metaworld.env_dict.MT50_V3),
        "ours": [goal for env in envs for goal in env.goals.tolist()],
        "theirs": [pickle.loads(task.data)["rand_vec"].tolist() for task in theirs],
        "flags": envs[-1].reset()[0][39:].tolist(),
    }


def metaworld_tasks_that_do_not_repeat():
    """The tasks in which an expert's episode changes once another has been played."""
    from metaworld.policies import ENV_POLICY_MAP

    def play(env, trial):
        (observation, _), expert = env.reset(options={"trial_index": trial}), experts[env.task_name]
        trace = []
        for _ in range(100):
            action = np.clip(expert.get_action(observation.copy()), -1, 1).astype("f4")
            observation, reward, *_, info = env.step(action)
            trace.append(tracing.digest([*observation, reward, info["success"]]))
        return trace

    experts, different = {task: kind() for task, kind in ENV_POLICY_MAP.items()}, []
    for number in range(50):
        with make("metaworld-mt50", number) as env:
            first, _, again = (play(env, trial) for trial in (3, 7, 3))
        different += [env.task_name] if first != again else []
    return different
