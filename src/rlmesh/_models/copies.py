"""Copies a model as it stands, for `replicas=`."""

from __future__ import annotations

import copy
import gc
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlmesh._models.core import ModelCore, state_of
from rlmesh._origin import is_users, package_of


def _held(*roots: object) -> Iterator[Any]:
    """Every object that can be reached through data, or the closures of the user's code."""
    seen, unseen = set[int](), list(roots)
    while unseen:
        item = unseen.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.CodeType | str):
            continue
        seen.add(id(item))
        yield item
        if isinstance(item, types.FunctionType):
            unseen += (item.__closure__ or ()) if is_users(item) else ()
            unseen += (*(item.__defaults__ or ()), vars(item))
        elif package_of(item) != "logging":
            unseen += gc.get_referents(item)


def _is_weight(parameter: Any) -> bool:
    """A small one that is not trained may be a recurrent state."""
    return bool(parameter.requires_grad or parameter.numel() > 65536)


def _shared(model: ModelCore) -> dict[int, Any]:
    """The weights, and what else the copies need not have of their own, as a memo for deepcopy."""
    held = list(_held(model))
    kinds = [{f"{one.__module__}.{one.__name__}" for one in type(item).__mro__} for item in held]
    learns = any("torch.optim.optimizer.Optimizer" in names for names in kinds)
    return {
        id(item): item
        for item, names in zip(held, kinds, strict=True)
        if ("torch.nn.parameter.Parameter" in names and not learns and _is_weight(item))
        or package_of(item) in ("jax", "jaxlib")  # its arrays and functions never change
        or (isinstance(item, np.ndarray) and not item.flags.writeable)
        or isinstance(item, types.ModuleType)
        or item is np.random.mtrand._rand
        or item is vars(random)["_inst"]
    }


def _refusal(model: ModelCore, why: object) -> ValueError:
    policy = state_of(model).policy
    return ValueError(
        f"replicas= plays on copies of this {type(model if policy is None else policy).__name__}, "
        f"but it cannot be copied: {why}. Pass a Model subclass, so that each replica is built "
        "afresh, or give the class a __deepcopy__"
    )


def copy_of(model: ModelCore) -> ModelCore:
    """A copy that has its own state, but shares the weights. It raises if there can be none."""
    state = state_of(model)
    if state.policy is None and state.function is not None:
        raise _refusal(model, "it wraps a plain function")
    memo = _shared(model)
    memo[id(state)] = own = copy.copy(state)
    memo[id(model.spec)] = model.spec
    try:
        clone = copy.deepcopy(model, memo)
        own.policy, own.function = copy.deepcopy((state.policy, state.function), memo)
    except Exception as error:
        raise _refusal(model, error) from error
    # A hook that is a method of the policy belongs to each copy. Any other is shared.
    if id(getattr(state.on_episode_end, "__self__", None)) in memo:
        own.on_episode_end = copy.deepcopy(state.on_episode_end, memo)
    own.on_close, own.closed = None, False
    if any(item is model or (item is state.policy and item is not None) for item in _held(clone)):
        raise _refusal(model, "a function that it holds, or a hook, refers to the original")
    return clone
