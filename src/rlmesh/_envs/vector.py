"""Gymnasium's vector envs: their batches and infos, row by row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rlmesh import spaces
from rlmesh._data.values import Action, Observation, children
from rlmesh._envs.autoreset import DISABLED, NEXT_STEP, autoreset_mode
from rlmesh._envs.foreign import comes_from, unwrap_env
from rlmesh._episode.ports import ResetOptions, Start, Transition

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def vector_in(env: object) -> Any:
    """The env, or what it wraps, that has the lanes' number and spaces. None for a single env."""
    if hasattr(env, "num_envs") or hasattr(env, "single_action_space"):
        return env
    # `gym.make` puts these in wrappers for single envs, which hide their lanes.
    core = unwrap_env(env)
    is_batched = comes_from(core, "isaaclab") or comes_from(core, "mani_skill")
    return core if is_batched and core.num_envs > 1 else None


def _restarts_after_reset(env: object) -> bool:
    """Whether an ended lane is restarted even after its reset.

    Gymnasium's async workers do that when they have no shared memory.
    """
    core = unwrap_env(env)
    is_async = isinstance(core, gymnasium.vector.AsyncVectorEnv)
    return is_async and not core.shared_memory and autoreset_mode(env) == NEXT_STEP


def resets_lanes(env: object, mode: str) -> bool:
    """Whether `reset` obeys a `reset_mask`. One that does not would reset every lane."""
    vector = gymnasium.vector
    if mode == DISABLED:
        return True
    if not hasattr(vector, "AutoresetMode") or _restarts_after_reset(env):
        return False
    # A wrapper with a reset of its own may drop the mask, or clear what it keeps of other lanes.
    harmless = (vector.VectorWrapper.reset, vector.VectorObservationWrapper.reset)
    while isinstance(env, vector.VectorWrapper) and type(env).reset in harmless:
        env = env.env
    return isinstance(env, vector.SyncVectorEnv | vector.AsyncVectorEnv)


def row_of(space: Any, batch: Any, row: int) -> Any:
    """One lane's value out of a batch. `space` is that of one lane."""
    if (inner := children(space)) is None:
        return int(batch[row]) if isinstance(space, spaces.Discrete) else batch[row]
    if isinstance(space, spaces.Tuple):
        return tuple(row_of(child, batch[key], row) for key, child in inner.items())
    return {key: row_of(inner.get(key), part, row) for key, part in batch.items()}


def batch_of(space: Any, rows: Sequence[Any]) -> Any:
    """The reverse of `row_of`. Dtypes are kept, and leaves with no fixed layout become tuples."""
    if (inner := children(space)) is None:
        return np.array(rows) if space is None or isinstance(space, _ARRAY_SPACES) else tuple(rows)
    parts = {key: batch_of(child, [row[key] for row in rows]) for key, child in inner.items()}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def info_of(infos: Mapping[Any, Any], row: int, count: int) -> dict[Any, Any]:
    """One lane's info, from Gymnasium's layout, in which `_key` says which lanes have `key`."""
    info = {}
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or not infos.get(f"_{key}", [True] * count)[row]:
            continue
        if isinstance(values, Mapping):
            info[key] = info_of(values, row, count)
        elif (
            np.shape(values)[:1] == (count,)
            if hasattr(values, "shape")
            else isinstance(values, list | tuple) and len(values) == count
        ):
            info[key] = values[row]
        else:
            info[key] = values
    return info


def infos_of(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """The reverse of `info_of`. Values that differ in type or shape stay objects, unchanged."""
    infos: dict[Any, Any] = {}
    for key in {key: None for row in rows for key in row}:
        mask = np.array([key in row for row in rows])
        values = [row[key] for row in rows if key in row]
        forms = {(type(v), getattr(v, "dtype", None), getattr(v, "shape", ())) for v in values}
        if all(isinstance(value, dict) for value in values):
            infos[key] = infos_of([row.get(key, {}) for row in rows])
        elif len(forms) == 1 and isinstance(values[0], int | float | np.generic | np.ndarray):
            present = np.array(values)
            infos[key] = np.zeros((len(rows), *present.shape[1:]), present.dtype)
            infos[key][mask] = present
        else:
            infos[key] = np.fromiter((row.get(key) for row in rows), object, len(rows))
        infos[f"_{key}"] = mask
    return infos


def split_ending(
    observation: Observation, info: dict[Any, Any]
) -> tuple[Observation, dict[Any, Any], dict[Any, Any]]:
    """Take apart the step of a lane that was restarted within it.

    Returns the ended episode's last observation and info, and the new episode's info.
    """
    fresh = dict(info)
    last = fresh.pop("final_obs", fresh.pop("final_observation", observation))
    final = fresh.pop("final_info", None)
    if final is not None and "episode" in fresh:  # a wrapper's account of the one that has ended
        final = {"episode": fresh.pop("episode"), **final}
    return last, fresh if final is None else final, fresh


def was_restarted(info: Mapping[Any, Any]) -> bool:
    """Whether a lane's info shows that it was restarted within the step.

    Some envs do that without declaring it, as older Gymnasium's did.
    """
    return "final_obs" in info or "final_observation" in info


class StableBaselinesVector:
    """A VecEnv of Stable-Baselines3, with the calls of a Gymnasium vector env."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector

    def reset(self, *, seed: int | None = None, options: ResetOptions = None) -> Start:
        if seed is not None:
            self._vector.seed(seed)
        if options is not None:
            self._vector.set_options(options)
        return self._vector.reset(), infos_of(unwrap_env(self._vector).reset_infos)

    def step(self, actions: Action) -> Transition:
        batch, rewards, ended, infos = self._vector.step(actions)
        rows = [dict(info) for info in infos]
        for lane in np.flatnonzero(ended):
            final, fresh = rows[lane], unwrap_env(self._vector).reset_infos[lane]
            rows[lane] = {**fresh, "final_info": final}
            if "terminal_observation" in final:
                rows[lane]["final_obs"] = final.pop("terminal_observation")
        timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        return batch, rewards, ended & ~timed_out, ended & timed_out, infos_of(rows)

    def render(self) -> Any:
        """A frame for each lane. The VecEnv's own `render` tiles them into one."""
        return self._vector.get_images()


class OneLane:
    """A vector env of one lane, as a single env."""

    def __init__(
        self,
        vector: Any,
        step: Callable[[Action], Transition],
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
    ) -> None:
        self._vector, self._step, self._spaces = vector, step, (observation_space, action_space)
        self._steps_before_reset, self._last_action = _restarts_after_reset(vector), None

    def reset(self, *, seed: int | None = None, options: ResetOptions = None) -> Start:
        if self._steps_before_reset and self._last_action is not None:
            self._step(self._last_action)
        self._last_action = None
        given = {"seed": seed, "options": options}
        batch, infos = self._vector.reset(**{k: v for k, v in given.items() if v is not None})
        return row_of(self._spaces[0], batch, 0), info_of(infos, 0, 1)

    def step(self, action: Action) -> Transition:
        batch, *columns, infos = self._step(actions := batch_of(self._spaces[1], [action]))
        reward, terminated, truncated = (column[0] for column in columns)
        observation, info = row_of(self._spaces[0], batch, 0), info_of(infos, 0, 1)
        if terminated or truncated:
            self._last_action = actions
            observation, info, _ = split_ending(observation, info)
        return observation, reward, terminated, truncated, info
