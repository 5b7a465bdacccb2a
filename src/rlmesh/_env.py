"""A user's env behind one interface, whether it is evaluated here or served."""

from __future__ import annotations

import gc
from types import SimpleNamespace
from typing import Any

import gymnasium

from rlmesh._contract import SUCCESS_RULE_KEY, EnvContract
from rlmesh._foreign_envs import five_tuple, reset_of, spaces_of
from rlmesh._frameworks import Framework, to_numpy
from rlmesh._opengl import has_current_context
from rlmesh._values import is_image, space_leaves, value_leaves
from rlmesh._vector import OneLane, autoreset_mode, is_vector, resets_lanes

Transition = tuple[Any, Any, Any, Any, dict[str, Any]]

# The success rule that a suite's own papers use, by the package that its envs come from.
_SUITE_RULES = {"metaworld": "any"}


def is_env(candidate: object) -> bool:
    return not isinstance(candidate, type) and all(
        callable(getattr(candidate, method, None)) for method in ("reset", "step")
    )


def core_of(env: Any) -> Any:
    """The env inside any wrappers."""
    return getattr(env, "unwrapped", env)


def _lane_spaces(env: Any) -> tuple[Any, Any]:
    if not hasattr(env, "single_action_space"):
        return spaces_of(env)
    sides = ("observation_space", "action_space")
    return spaces_of(SimpleNamespace(**{side: getattr(env, f"single_{side}") for side in sides}))


def contract_of(env: Any) -> EnvContract:
    observation_space, action_space = _lane_spaces(env)
    metadata = dict(getattr(env, "metadata", None) or {})
    core = core_of(env)
    if isinstance(core, gymnasium.vector.SyncVectorEnv):
        core = core_of(core.envs[0])
    for ancestor in type(core).__mro__:
        if rule := _SUITE_RULES.get(ancestor.__module__.partition(".")[0]):
            metadata.setdefault(SUCCESS_RULE_KEY, rule)
    name = getattr(getattr(env, "spec", None), "id", None)
    count = int(getattr(env, "num_envs", 1))
    return EnvContract(
        id=name if isinstance(name, str) else EnvContract().id,
        num_envs=count,
        render_mode=getattr(env, "render_mode", None),
        metadata=metadata,
        observation_space=observation_space,
        action_space=action_space,
        autoreset_mode=autoreset_mode(env) if count > 1 else EnvContract().autoreset_mode,
        resets_lanes=count == 1 or resets_lanes(env),
    )


class Env:
    """Gymnasium's calls, in NumPy, on an env of any style. They run on the caller's thread.

    With more than one lane, they take and give batches. The env gets its actions in `framework`
    or, unless that is fixed, in the framework of its first observation.
    """

    def __init__(
        self, env: Any, framework: Framework | None = None, *, fixed: bool = False
    ) -> None:
        self.source, self.framework = env, framework
        self.contract = contract = contract_of(env)
        self._squeezed = is_vector(env) and contract.num_envs == 1
        self._unseen, self._fixed, self._converts = True, fixed, framework is not None
        if self._squeezed:
            sides = contract.observation_space, contract.action_space
            lane = OneLane(env, self._converted(env.step), *sides)
            self._reset, self._step = reset_of(lane, None), lane.step
        else:
            self._reset, self._step = reset_of(env, contract.observation_space), env.step

    @property
    def renders(self) -> bool:
        """Whether the env may own an OpenGL context, which works on one thread only."""
        if getattr(core_of(self.source), "is_remote", False):
            return False
        if getattr(self.source, "may_render", False) is True:  # our own wrapper hides its spaces
            return True
        leaves = space_leaves(self.contract.observation_space)
        return bool(self.contract.render_mode) or any(is_image(leaf) for _, leaf in leaves)

    def _converted(self, step: Any) -> Any:
        return lambda action: step(self.framework.from_numpy(action) if self.framework else action)

    def reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        result = self._reset(seed, options)
        if self._unseen:
            self._unseen = False
            if found := Framework.found_in(result[0]):
                self._converts = True
                self.framework = self.framework or (None if self._fixed else found)
            self._refuse_blind_frames(result[0])
            if self.framework and not self._squeezed:
                self._step = self._converted(self._step)
        return to_numpy(result) if self._converts else result

    def _refuse_blind_frames(self, observation: Any) -> None:
        """MuJoCo renders black, without a word, away from the thread that has its context."""
        core = core_of(self.source)
        if not (hasattr(core, "mujoco_renderer") or hasattr(core, "physics")):
            return
        frames = [leaf for _, leaf in value_leaves(observation) if getattr(leaf, "ndim", 0) == 3]
        if frames and not any(frame.any() for frame in frames) and not has_current_context():
            raise RuntimeError(
                "the env's frames are black, because it was first used on another thread, which "
                "has its OpenGL context; use it from that thread, or pass an EnvFactory"
            )

    def step(self, action: Any) -> Transition:
        result: Transition = self._step(action)
        if type(result) is not tuple or len(result) != 5:
            result = five_tuple(result)
        return to_numpy(result) if self._converts else result

    def render(self, lane: int = 0) -> Any:
        frame = to_numpy(self.source.render()) if hasattr(self.source, "render") else None
        return frame[lane] if frame is not None and is_vector(self.source) else frame

    def close(self) -> None:
        if hasattr(self.source, "close"):
            self.source.close()

    def destroy(self) -> None:
        """Close an env that we made, and free it here and now.

        MuJoCo's renderer deletes its OpenGL objects when it is collected, by number, from whichever
        context is current on the collecting thread. Left for later, it would wipe another env's.
        """
        try:
            self.close()
        finally:
            del self.source, self._reset, self._step
            if self.contract.render_mode:
                gc.collect()
