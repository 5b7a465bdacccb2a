"""A user's env behind one interface, whether it is evaluated here or served."""

from __future__ import annotations

import gc
from typing import Any

from rlmesh._contract import SUCCESS_RULE_KEY, EnvContract
from rlmesh._foreign_envs import five_tuple, reset_of, spaces_of
from rlmesh._values import is_image, space_leaves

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


def contract_of(env: Any) -> EnvContract:
    observation_space, action_space = spaces_of(env)
    metadata = dict(getattr(env, "metadata", None) or {})
    for ancestor in type(core_of(env)).__mro__:
        if rule := _SUITE_RULES.get(ancestor.__module__.partition(".")[0]):
            metadata.setdefault(SUCCESS_RULE_KEY, rule)
    name = getattr(getattr(env, "spec", None), "id", None)
    return EnvContract(
        id=name if isinstance(name, str) else EnvContract().id,
        num_envs=getattr(env, "num_envs", 1),
        render_mode=getattr(env, "render_mode", None),
        metadata=metadata,
        observation_space=observation_space,
        action_space=action_space,
    )


class Env:
    """Gymnasium's calls on an env of any style. It calls the env on the caller's thread."""

    def __init__(self, env: Any) -> None:
        self.source = env
        self.contract = contract_of(env)
        if hasattr(env, "num_envs") or hasattr(env, "single_action_space"):
            raise ValueError(
                f"{type(env).__name__} reports num_envs={self.contract.num_envs}; pass a single env"
            )
        self.reset = reset_of(env, self.contract.observation_space)
        self._step = env.step

    @property
    def renders(self) -> bool:
        """Whether the env may own an OpenGL context, which works on one thread only."""
        leaves = space_leaves(self.contract.observation_space)
        return bool(self.contract.render_mode) or any(is_image(leaf) for _, leaf in leaves)

    def step(self, action: Any) -> Transition:
        result: Transition = self._step(action)
        return result if type(result) is tuple and len(result) == 5 else five_tuple(result)

    def render(self) -> Any:
        return self.source.render() if hasattr(self.source, "render") else None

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
            del self.source, self.reset, self._step
            if self.contract.render_mode:
                gc.collect()
