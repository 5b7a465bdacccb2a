"""Other libraries' envs: what is inside their wrappers, and which library they come from.

Old Gym, dm_env and BiGym2 envs are also seen through Gymnasium's interface here.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from rlmesh import spaces
from rlmesh._data.values import Observation
from rlmesh._episode.ports import ResetOptions, Start, Transition

Reset = Callable[[int | None, ResetOptions], Start]


def unwrap_env(env: object) -> Any:
    """The env inside any wrappers."""
    return getattr(env, "unwrapped", env)


def layers_of(env: object) -> list[Any]:
    """The env and what it wraps, outermost first. Other wrappers than Gymnasium's are skipped."""
    layers: list[Any] = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers if (core := unwrap_env(layers[-1])) is layers[-1] else [*layers, core]


def comes_from(env: object, module: str) -> bool:
    """Whether its class, or an ancestor of that, is defined in this module or package."""
    return any(f"{kind.__module__}.".startswith(f"{module}.") for kind in type(env).__mro__)


def _is_dm_env(env: object) -> bool:
    return not hasattr(env, "action_space") and callable(getattr(env, "action_spec", None))


def _is_bigym(env: object) -> bool:
    """Whether it is BiGym2's, with spaces for two parts of an observation but not the whole."""
    parts = ("low_dim_observation_space", "rgb_observation_space")
    return not hasattr(env, "observation_space") and any(hasattr(env, part) for part in parts)


def render_mode_of(env: object) -> str | None:
    """The env's render mode. BiGym2 declares none, though its `render()` gives a frame."""
    undeclared = "rgb_array" if _is_bigym(env) and hasattr(env, "render") else None
    return getattr(env, "render_mode", undeclared)


def spaces_of(env: Any) -> tuple[Any, Any]:
    """The observation and action spaces as Gymnasium's, or None where the env has none."""
    if _is_dm_env(env):
        return _from_dm_spec(env.observation_spec()), _from_dm_spec(env.action_spec())
    observation, action = (
        getattr(env, f"{side}_space", None) for side in ("observation", "action")
    )
    if _is_bigym(env):  # its timesteps have further fields, which no space describes
        observation = spaces.Opaque("the fields of a timestep")
    return _from_old_gym(observation), _from_old_gym(action)


def _from_dm_spec(spec: Any) -> spaces.Space[Any]:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _from_dm_spec(child)) for key, child in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple(_from_dm_spec(child) for child in spec)
    if hasattr(spec, "num_values"):
        return spaces.Discrete(int(spec.num_values))
    dtype = np.dtype(spec.dtype)
    if dtype.kind not in "biuf":
        return spaces.Opaque(type(spec).__name__)
    ends: tuple[Any, Any]
    if hasattr(spec, "minimum"):
        ends = spec.minimum, spec.maximum
    elif dtype.kind in "iu":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        ends = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    low, high = (np.full(spec.shape, end, dtype) for end in ends)
    return spaces.Box(low, high, spec.shape, dtype.type)


def _from_old_gym(space: Any) -> Any:
    if space is None or isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec, space.dtype)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict([(key, _from_old_gym(child)) for key, child in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple(_from_old_gym(child) for child in space.spaces)
        case name:
            return spaces.Opaque(name)


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _seed_function(env: object) -> Callable[[int], object] | None:
    """How to seed an env whose `reset` takes no seed."""
    if callable(seed := getattr(env, "seed", None)):
        return seed  # type: ignore[no-any-return]
    # dm_control keeps a RandomState on the env (composer) or on its task (the suite).
    state = getattr(env, "random_state", None)
    state = state or getattr(getattr(env, "task", None), "random", None)
    if not isinstance(state, np.random.RandomState):
        return None
    return lambda seed: state.seed(seed if seed < 2**32 else divmod(seed, 2**32))


def _takes_seed(env: Any) -> bool:
    """Whether a seed that is passed to the env's `reset` will be used."""
    # An old Gym wrapper passes any keyword on, so the env inside must take it too.
    inner_reset = getattr(unwrap_env(env), "reset", env.reset)
    takes_seed = _takes(env.reset, "seed") and _takes(inner_reset, "seed")
    if "seed" not in inspect.signature(inner_reset).parameters:
        takes_seed = takes_seed and not _seed_function(env)  # its **kwargs may well be ignored
    return takes_seed


def can_be_seeded(env: object) -> bool:
    return _takes_seed(env) or _seed_function(env) is not None


def seeded_reset(env: Any) -> Callable[[int | None, ResetOptions], Any]:
    """`reset(seed, options)` for any style of env, returning whatever the env does."""
    takes_seed = _takes_seed(env)

    def reset(seed: int | None, options: ResetOptions) -> Any:
        keywords: dict[str, Any] = {} if options is None else {"options": options}
        if seed is None:
            pass
        elif takes_seed:
            keywords["seed"] = seed
        elif seeder := _seed_function(env):
            seeder(seed)
        result = env.reset(**keywords)
        if hasattr(env, "num_envs") and isinstance(result, tuple) and isinstance(result[-1], list):
            raise TypeError("a vector env's infos must be a dict; leave out DictInfoToList")
        return result

    return reset


def fields_of(timestep: object) -> dict[str, Any]:
    """The fields of a timestep, which is a named tuple or a plain object."""
    return dict(timestep._asdict() if hasattr(timestep, "_asdict") else vars(timestep))


def _observation_in(timestep: Any) -> Observation:
    """A timestep's observation. Some have its parts as fields of their own."""
    if hasattr(timestep, "observation"):
        return timestep.observation
    return {
        k: v for k, v in fields_of(timestep).items() if k not in ("step_type", "reward", "discount")
    }


def start_of(result: Any, space: spaces.Space[Any] | None) -> Start:
    """The observation and the info in what a reset returned."""
    if callable(getattr(result, "last", None)) and hasattr(result, "reward"):
        return _observation_in(result), {}
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return result, {}
    # A bare observation may itself be a pair that ends in a dict.
    last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
    bare = isinstance(last, spaces.Dict) and result[1].keys() == last.keys()
    start: Start = (result, {}) if bare else result
    return start


def reset_of(env: object, observation_space: spaces.Space[Any] | None) -> Reset:
    """`reset(seed, options)` for any style of env, returning an observation and an info."""
    reset = seeded_reset(env)
    return lambda seed, options: start_of(reset(seed, options), observation_space)


def ending_of(timestep: Any) -> tuple[Any, bool, bool]:
    """A timestep's reward, and whether it is terminated or truncated."""
    # dm_env marks a true ending with a discount of zero, and a time limit with any other.
    ended = bool(timestep.last())
    terminated = ended and not np.any(getattr(timestep, "discount", 0))
    return 0.0 if timestep.reward is None else timestep.reward, terminated, ended and not terminated


def five_tuple(result: Any) -> Transition:
    """Gymnasium's form of a step that came back as a timestep or as old Gym's four items."""
    if hasattr(result, "last"):
        return _observation_in(result), *ending_of(result), {}
    if isinstance(result, tuple | list) and len(result) == 5:
        return tuple(result)
    if not isinstance(result, tuple | list) or len(result) != 4:
        raise TypeError(
            "the env's step() must return (observation, reward, terminated, truncated, info), "
            f"got {type(result).__name__}"
            + (f" of {len(result)}" if isinstance(result, tuple | list) else "")
        )
    observation, reward, done, info = result
    truncated = bool(done) and bool(info.get("TimeLimit.truncated", False))
    return observation, reward, False if truncated else done, truncated, info
