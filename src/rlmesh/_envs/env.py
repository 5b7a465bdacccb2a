"""A user's env behind one interface, whether it is evaluated here or served.

An env may be tied to one thread, as it is when it holds an OpenGL context. Errors that look like
that get a hint here.
"""

from __future__ import annotations

import ctypes
import gc
import os
import re
import reprlib
import threading
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.checked_env import EnvStepper
from rlmesh._core.tally import truth
from rlmesh._data.contract import SUCCESS_RULE_KEY, EnvContract, metadata_of
from rlmesh._data.frameworks import Framework, to_numpy
from rlmesh._data.values import Action, Observation, value_leaves
from rlmesh._envs.autoreset import autoreset_mode, parse_mode
from rlmesh._envs.foreign import (
    can_be_seeded,
    comes_from,
    five_tuple,
    render_mode_of,
    reset_of,
    spaces_of,
    unwrap_env,
)
from rlmesh._envs.seeding import SeededCaller, has_seed, seeder_for
from rlmesh._envs.skipping import FrameSkipper, can_skip_frames
from rlmesh._envs.success import benchmark_rule
from rlmesh._envs.vector import OneLane, StableBaselinesVector, resets_lanes, vector_in
from rlmesh._episode.frames import Frames
from rlmesh._episode.ports import ResetOptions, Start, Transition
from rlmesh._rlmesh import add_note

_GL_CONTEXT_GETTERS = {
    "libOSMesa.so.8": "OSMesaGetCurrentContext",
    "libOSMesa.so.6": "OSMesaGetCurrentContext",
    "libEGL.so.1": "eglGetCurrentContext",
    "libGLX.so.0": "glXGetCurrentContext",
    "libGL.so.1": "glXGetCurrentContext",
    "/System/Library/Frameworks/OpenGL.framework/OpenGL": "CGLGetCurrentContext",
}
_THREAD_HINT = (
    "this env was made on one thread and called on another, as async calls and background servers "
    "do. If it works in a plain loop, it is tied to its thread: pass an EnvFactory instead of the "
    "env object, so that the factory makes it on the thread that steps it"
)
_THREAD_WORDS = re.compile(r"thread|event loop|\bcontext\b", re.IGNORECASE)


def has_gl_context() -> bool:
    """Whether this thread has an OpenGL context. It asks only libraries that are loaded."""
    for library, name in _GL_CONTEXT_GETTERS.items():
        try:
            getter = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)[name]
        except (OSError, AttributeError):
            continue
        getter.restype = ctypes.c_void_p
        if getter():
            return True
    return False


def _add_thread_hint(
    error: Exception, home: threading.Thread, *, is_first_call: bool = False
) -> None:
    """Add the hint to an env's error away from `home`, where the env was made or handed over.

    A method that has worked before is suspected only if its error points to threads.
    """
    if threading.current_thread() is home or _THREAD_HINT in getattr(error, "__notes__", ()):
        return
    text = "".join(traceback.format_exception_only(error)) + str(error.__cause__)
    is_thread_local = isinstance(getattr(error, "obj", None), threading.local)
    if is_first_call or is_thread_local or _THREAD_WORDS.search(text):
        add_note(error, _THREAD_HINT)


class SupportsStep(Protocol):
    """An env in any of the styles that rlmesh knows."""

    @property
    def reset(self) -> Callable[..., object]: ...

    @property
    def step(self) -> Callable[..., object]: ...


def is_env(candidate: object) -> TypeGuard[SupportsStep]:
    """Whether it is an env object, of any style. An env's class is not."""
    return not isinstance(candidate, type) and all(
        callable(getattr(candidate, method, None)) for method in ("reset", "step")
    )


def _lane_spaces(env: object) -> tuple[Any, Any]:
    """The observation and action spaces of one lane."""
    if not hasattr(env, "single_action_space"):
        return spaces_of(env)
    sides = ("observation_space", "action_space")
    return spaces_of(SimpleNamespace(**{side: getattr(env, f"single_{side}") for side in sides}))


def _is_seedable(env: object) -> bool:
    core = unwrap_env(env)
    if comes_from(core, "envpool"):  # its reset takes a seed, and drops it
        return False
    served = getattr(core, "env_contract", None)  # that of a RemoteEnv inside wrappers
    return can_be_seeded(env) and (not isinstance(served, EnvContract) or served.seedable)


def _contract_of(env: object, autoreset: str | None = None) -> EnvContract:
    """Read an env's contract. `autoreset` is the mode of a vector env that declares none."""
    vector = vector_in(env)
    observation_space, action_space = _lane_spaces(env if vector is None else vector)
    metadata = metadata_of(env)
    if rule := benchmark_rule(env):
        metadata.setdefault(SUCCESS_RULE_KEY, rule)
    name = getattr(getattr(env, "spec", None), "id", None)
    count = int(getattr(vector, "num_envs", 1))
    if autoreset is not None:
        parse_mode(autoreset)
    mode = autoreset_mode(env, autoreset) if count > 1 else EnvContract().autoreset_mode
    return EnvContract(
        id=name if isinstance(name, str) else EnvContract().id,
        num_envs=count,
        render_mode=render_mode_of(env),
        metadata=metadata,
        observation_space=observation_space,
        action_space=action_space,
        autoreset_mode=mode,
        resets_lanes=count == 1 or resets_lanes(env, mode),
        seedable=_is_seedable(env),
        skips_frames=vector is None and can_skip_frames(env),
    )


def _flag(name: str, value: object) -> bool:
    if (flag := truth(value)) < 0:
        raise ValueError(
            f"the env's {name} must be one truth value, got {reprlib.repr(value)}; return True or "
            "False for the episode as a whole, or give a vector env a num_envs"
        )
    return flag == 1


def _flags(name: str, value: object, count: int) -> NDArray[np.bool_]:
    flags = np.asarray(value)
    if flags.size != count or (flags.dtype != bool and min(map(truth, flags.flat)) < 0):
        raise ValueError(
            f"the vector env's {name} must hold one truth value for each of its {count} lanes, got "
            f"{reprlib.repr(value)}"
        )
    return flags.astype(bool).reshape(count)


class Env(EnvStepper):
    """Gymnasium's calls, in NumPy, on an env of any style. They run on the caller's thread.

    With more than one lane, they take and give batches. The env gets its actions in `framework` or,
    unless that is `fixed`, in the framework of its first observation. `step` is compiled, in
    `EnvStepper`, and calls `_unusual_step` and `_explain_failed_step` here.
    """

    _caller: SeededCaller | None

    def __init__(
        self,
        env: Any,
        framework: Framework | None = None,
        *,
        fixed: bool = False,
        autoreset: str | None = None,
    ) -> None:
        self.source, self.framework = env, framework
        self.contract = contract = _contract_of(env, autoreset)
        self._is_vector = vector_in(env) is not None
        self._is_one_lane = self._is_vector and contract.num_envs == 1
        self._never_reset, self._fixed, self._converts = True, fixed, framework is not None
        self._seeder = seeder_for(env)
        self._skipper = FrameSkipper(env, contract) if contract.skips_frames else None
        self._caller = None  # an unseeded reset goes on with the last seed's stream
        self._home_thread = threading.current_thread()
        self._has_stepped = self._steps_plainly = False
        if self._is_vector and comes_from(env, "stable_baselines3"):
            env = StableBaselinesVector(env)
        self._render = getattr(env, "render", lambda: None)
        if self._is_one_lane:
            step = self._converted(env.step)
            sides = contract.observation_space, contract.action_space
            lane = OneLane(
                env, lambda actions: self._standard_transition(step(actions), batch=True), *sides
            )
            self._reset, self._step = reset_of(lane, None), lane.step
        else:
            self._reset, self._step = reset_of(env, contract.observation_space), env.step

    @property
    def renders(self) -> bool:
        """Whether the env may own an OpenGL context, which works on one thread only."""
        if getattr(unwrap_env(self.source), "is_remote", False):
            return False
        if getattr(self.source, "may_render", False) is True:  # our own wrapper hides its spaces
            return True
        return bool(self.contract.render_mode or self.contract.frames)

    def _converted(self, step: Callable[[Action], object]) -> Callable[[Action], object]:
        """`step`, with each action first converted to the env's framework."""
        return lambda action: step(self.framework.from_numpy(action) if self.framework else action)

    def reset(self, seed: Any, options: ResetOptions) -> Start:
        try:
            if has_seed(seed):
                self._caller = self._seeder.on_reset(seed, options)
            call = self._caller and self._caller.call
            result = call(self._reset, seed, options) if call else self._reset(seed, options)
        except Exception as error:
            _add_thread_hint(error, self._home_thread, is_first_call=self._never_reset)
            raise
        if self._never_reset:
            self._never_reset = False
            if found := Framework.found_in(result[0]):
                self._converts = True
                self.framework = self.framework or (None if self._fixed else found)
            self._refuse_black_frames(result[0])
            if self.framework and not self._is_one_lane:
                self._step = self._converted(self._step)
        return to_numpy(result) if self._converts else result

    def step_without(self, action: Action, unread: Frames) -> Transition:
        """As `step`, but these frames need not be drawn, and may then be blank."""
        if not unread or self._skipper is None:
            result: Transition = self.step(action)
            return result
        return self._skipper.step(self.step, action, unread)

    def _refuse_black_frames(self, observation: Observation) -> None:
        """Raise if MuJoCo has rendered black, as it silently does away from its own thread."""
        core = unwrap_env(self.source)
        if not (hasattr(core, "mujoco_renderer") or hasattr(core, "physics")):
            return
        frames = [leaf for _, leaf in value_leaves(observation) if getattr(leaf, "ndim", 0) == 3]
        if frames and not any(frame.any() for frame in frames) and not has_gl_context():
            raise RuntimeError(
                "the env's frames are black, because it was first used on another thread, which "
                "has its OpenGL context; use it from that thread, or pass an EnvFactory"
            )

    def _explain_failed_step(self, error: Exception) -> None:
        _add_thread_hint(error, self._home_thread, is_first_call=not self._has_stepped)

    def _unusual_step(self, result: Any) -> Transition:
        """Convert the result of the first step, or of any that is not in Gymnasium's form."""
        self._has_stepped, self._steps_plainly = True, not (self._converts or self._is_vector)
        return self._standard_transition(result, batch=self.contract.num_envs > 1)

    def _standard_transition(self, result: Any, *, batch: bool) -> Transition:
        """What an env of any style returned from a step, as Gymnasium's five items in NumPy."""
        if type(result) is not tuple or len(result) != 5:
            if type(result) in (tuple, list) and len(result) == 4:
                done = _flag("done (terminated or truncated)", result[2])
                result = *result[:2], done, result[3]
            result = five_tuple(result)
        observation, reward, terminated, truncated, info = (
            to_numpy(result) if self._converts else result
        )
        if not batch:
            terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
            return observation, reward, terminated, truncated, info
        count = self.contract.num_envs
        flags = _flags("terminated", terminated, count), _flags("truncated", truncated, count)
        return observation, np.array(reward, np.float64).reshape(count), *flags, info

    def render(self, lane: int = 0) -> Any:
        try:
            frame = to_numpy(self._render())
        except Exception as error:
            _add_thread_hint(error, self._home_thread)
            raise
        return frame[lane] if frame is not None and self._is_vector else frame

    def close(self) -> None:
        try:
            if hasattr(self.source, "close"):
                self.source.close()
        except Exception as error:
            _add_thread_hint(error, self._home_thread)
            raise

    def destroy(self) -> None:
        """Close an env that we made, and free it here and now.

        MuJoCo's renderer deletes its OpenGL objects when it is collected, by number, from whichever
        context is current on the collecting thread. Left for later, it would wipe another env's.
        """
        try:
            self.close()
        finally:
            del self.source, self._reset, self._step, self._render
            del self._seeder, self._caller, self._skipper
            if self.contract.render_mode:
                gc.collect()
