"""Plays envs that skip frames beside their plain loops, in the benchmark's environment.

Most of these functions return what differed, as a list of sentences.
"""

import contextlib
import gc
from unittest import mock

import gymnasium
import numpy as np
import plain_loops
import tracing
import xxhash
from probes import make

from rlmesh._data.values import is_image, space_leaves, value_leaves
from rlmesh._envs.rendering import require_renderer
from rlmesh.bench.libero import assets, package
from rlmesh.wrappers import Robosuite


def random_pattern(env, steps, seed):
    """For each step, the image leaves to skip. Each is skipped somewhere, and drawn at the end."""
    images = [path for path, space in space_leaves(env.observation_space) if is_image(space)]
    random = np.random.default_rng(seed)
    middle = [[path for path in images if random.random() < 0.6] for _ in range(steps - 2)]
    return [frozenset(leaves) for leaves in (images, *middle, [])]


def step_without(env, action, leaves):
    env.skip_rendering(leaves)
    result = env.step(action)
    env.skip_rendering(frozenset())
    return result


def digests(value, skipped=()):
    """The digest of each leaf, or None if it is None or was skipped."""
    return {
        path: None if leaf is None or path in skipped else (np.shape(leaf), tracing.digest(leaf))
        for path, leaf in value_leaves(value)
    }


def differences(ours, theirs):
    """Compare two dicts from moments to digests."""
    assert ours
    assert ours.keys() == theirs.keys()
    return [
        f"{path} differs at {moment}"
        for moment, found in ours.items()
        for path in found.keys() | theirs[moment].keys()
        if found.get(path, "missing") != theirs[moment].get(path, "missing")
    ]


def lerobot_gym(name, gym_id, steps):
    """Two episodes, which our env plays in the other order, with a rendered frame of each."""
    env, ours, theirs = make(name, 0), {}, {}
    centre, spread = tracing.CENTRES_AND_SPREADS[name.partition("-")[0]]
    shape = steps, len(centre)
    actions = np.float32(centre + spread * np.random.default_rng(0).uniform(-1, 1, shape))
    for seed in 1, 0:
        ours[seed, "reset"] = digests(env.reset(seed=seed)[0])
        for step, leaves in enumerate(random_pattern(env, steps, seed)):
            ours[seed, step] = digests(step_without(env, actions[step], leaves)[0])
            if not step:
                ours[seed, "render"] = digests(env.render())
    env.close()
    plain = gymnasium.make(gym_id, obs_type="pixels_agent_pos")
    for seed in 0, 1:
        theirs[seed, "reset"] = digests(plain.reset(seed=seed)[0])
        for step, leaves in enumerate(random_pattern(env, steps, seed)):
            theirs[seed, step] = digests(plain.step(actions[step])[0], leaves)
            if not step:
                theirs[seed, "render"] = digests(plain.render())
    return differences(ours, theirs)


def physics_of(sim, with_model):
    """Digests of the state, with the solver's warm start, and of every array of the model."""
    parts = {x: getattr(sim.data, x) for x in ("time", "qpos", "qvel", "qacc_warmstart", "ctrl")}
    if with_model:
        parts |= {name: getattr(sim.model._model, name) for name in dir(sim.model._model)}
    return {
        name: xxhash.xxh3_64_hexdigest(np.ascontiguousarray(value))
        for name, value in parts.items()
        if isinstance(value, np.ndarray | float)
    }


def upset(sim, seed):
    """Throw the objects about, and move each drawer, door and stove's knob to its far end."""
    model, data, random = sim.model._model, sim.data._data, np.random.default_rng(seed)
    for number in range(model.njnt):
        joint, state = model.joint(number), data.joint(number)
        if len(state.qvel) == 6:
            state.qvel = random.uniform(-1, 1, 6)
        elif not joint.name.startswith(("robot", "gripper")):
            state.qpos = joint.range[np.argmax(abs(joint.range - state.qpos))]


def libero(suite, number, episodes, steps, quick):
    """Our env plays the last episode first, so that it must catch up and then go back.

    If `quick`, only an episode's first and last frames are compared, and the plain loop draws no
    others. It compiles its model and makes its GL context at each reset all the same.
    """
    never_closed = None if quick else make(suite, number, frame_size=64)
    env, ours, theirs = make(suite, number, frame_size=64), {}, {}
    del never_closed  # which must not take the other's meshes and textures with it
    gc.collect()
    actions = np.random.default_rng(number).uniform(-1, 1, (episodes, steps, 7))
    patterns = [random_pattern(env, steps, episode) for episode in range(episodes)]
    if quick:
        patterns = [[first] * (steps - 1) + [last] for first, *_, last in patterns]

    def play(trace, episode, observation, sim, step, masked):
        trace[episode, "reset"] = digests(observation) | physics_of(sim, True)
        upset(sim, episode)
        for index, leaves in enumerate(patterns[episode]):
            seen = digests(step(actions[episode, index], leaves), leaves if masked else ())
            trace[episode, index] = seen | physics_of(sim, index == steps - 1)

    def our_step(action, leaves):
        observation, reward, done, *_ = step_without(env, action, leaves)
        return {**observation, "reward": reward, "done": done}

    for episode in episodes - 1, *range(episodes - 1):
        observation, _ = env.reset(options={"trial_index": episode})
        assert observation in env.observation_space
        assert observation["agentview_image"].any()
        play(ours, episode, observation, env._simulator.env.sim, our_step, masked=False)
    file, told = env._simulator.env.bddl_file_name, {"instruction": observation["instruction"]}
    env.close()

    from libero.libero.envs import OffScreenRenderEnv
    from robosuite.utils.binding_utils import MjSim

    blank = mock.patch.object(MjSim, "render", return_value=np.zeros((64, 64, 3), np.uint8))

    def drawing(wanted):
        return blank if quick and not wanted else contextlib.nullcontext()

    def plain_step(action, leaves):
        with drawing(not leaves):
            observation, reward, done, _ = plain.step(list(action))
        return {**observation, **told, "reward": reward, "done": bool(done)}

    # The first reset throws away the GL context that it is built with, so that one can be empty.
    with blank, mock.patch("mujoco.MjrContext"), mock.patch("mujoco.mjr_setBuffer"):
        plain = OffScreenRenderEnv(bddl_file_name=file, camera_heights=64, camera_widths=64)
    plain.seed(0)
    for episode in range(episodes):
        with drawing(False):
            plain.reset()
            plain.set_init_state(env._starts[episode])
            for _ in range(9):
                plain.step(plain_loops.STAY_OPEN)
        observation, *_ = plain.step(plain_loops.STAY_OPEN)
        play(theirs, episode, {**observation, **told}, plain.sim, plain_step, masked=True)
    plain.close()
    return differences(ours, theirs)


def libero_tasks(suite, numbers):
    """Three episodes of each task."""
    package.import_libero(assets.find_assets())
    gc.freeze()  # robosuite collects garbage at each reset
    return {number: libero(suite, number, 3, 6, quick=True) for number in numbers}


def robosuite_lift(steps, options):
    """A stock task that runs to its horizon, with a noisy camera and one that is sampled seldom."""
    require_renderer()
    package._import_robosuite()  # with a cache for Numba, and no log file
    import robosuite
    from robosuite.utils.observables import create_gaussian_noise_corrupter

    def lift(**options):
        cameras = ["agentview", "robot0_eye_in_hand", "birdview"]
        sizes = {"camera_heights": 32, "camera_widths": 48, "camera_depths": True}
        env = robosuite.make(
            "Lift", robots="Panda", camera_names=cameras, horizon=steps, **sizes, **options
        )
        env.modify_observable("robot0_eye_in_hand_image", "sampling_rate", 7)
        env.modify_observable("birdview_image", "corrupter", create_gaussian_noise_corrupter(0, 1))
        return env

    env, ours, theirs = Robosuite(lift(**options)), {}, {}
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape))
    for seed in 1, 0:
        observation, _ = env.reset(seed=seed)
        assert observation in env.observation_space
        ours[seed, "reset"] = digests(observation)
        gc.collect()
        for step, leaves in enumerate(random_pattern(env, steps, seed)):
            observation, reward, terminated, done, info = step_without(env, actions[step], leaves)
            assert not terminated
            ours[seed, step] = digests({**observation, **info, "reward": reward, "done": done})
            if not step:
                ours[seed, "render"] = digests(env.render())
    env.close()

    # With its default renderer, robosuite 1.5 spoils the frames when it collects an old GL context.
    plain = lift(**options, renderer="mujoco")
    for seed in 0, 1:
        np.random.seed(seed)
        if hasattr(plain, "rng"):
            plain.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        theirs[seed, "reset"] = digests(plain.reset())
        for step, leaves in enumerate(random_pattern(env, steps, seed)):
            observation, reward, done, _ = plain.step(actions[step])
            outcome = {"is_success": bool(plain._check_success()), "reward": reward, "done": done}
            theirs[seed, step] = digests(observation | outcome, leaves)
            if not step:
                theirs[seed, "render"] = digests(observation["agentview_image"][::-1])
    plain.close()
    return differences(ours, theirs)


def robosuite_behind_libero():
    """Whether a wrapped `ControlEnv` skips, and still draws for those who call it directly."""
    libero = package.import_libero(assets.find_assets())
    file, starts = package.task_files(libero, "libero-goal", "turn_on_the_stove")
    inner = libero.envs.OffScreenRenderEnv(bddl_file_name=str(file), hard_reset=False)
    env = Robosuite(inner)
    env.reset(seed=0)
    first = inner.set_init_state(package.read_start_states(starts)[0])
    (knob,) = inner.env.fixtures_dict["flat_stove_1"].joints
    inner.sim.data.set_joint_qpos(knob, 1.5)
    seen, _, terminated, truncated, info = step_without(env, np.zeros(7), {("agentview_image",)})
    return {
        "draws for set_init_state": bool(first["agentview_image"].any()),
        "skips one camera": seen["agentview_image"] is None,
        "draws the other": bool(seen["robot0_eye_in_hand_image"].any()),
        "ends on success": (terminated, truncated, info["is_success"]) == (True, False, True),
    }
