"""One loaded model, with all that belongs to it whichever envs it plays on."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from rlmesh._episode.resources import Capacity, LaneCounter
from rlmesh._models.batch_calls import BatchCaller
from rlmesh._models.changes import ChangeDetector
from rlmesh._models.core import ModelCore, check_attributes, methods_of, overridden, state_of
from rlmesh._models.episode_lock import episode_lock_of, turn_taking_advice
from rlmesh._models.methods import parameters_of
from rlmesh._random_streams import RandomStreams
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.owner_thread import OwnerThread

EpisodeHook = Callable[[str], object]
"""It is given the episode's id."""


def state_owner(model: ModelCore) -> object:
    """Several Models may wrap one policy object, whose thread and state they then share."""
    return model if (policy := state_of(model).policy) is None else policy


class ModelInstance:
    """A loaded model's methods and hooks, its thread, and what decides if episodes may overlap."""

    def __init__(
        self, model: ModelCore, thread: OwnerThread, driver: Driver, lanes: LaneCounter | None
    ) -> None:
        """`lanes` counts those of a run. A server has none, as its clients are independent."""
        check_attributes(model)
        self.model, self.thread, self.driver, self.is_served = model, thread, driver, lanes is None
        self.methods = methods_of(model)
        reset = overridden(state_of(model).policy, "reset")
        self.reset_hook = reset and _taking_an_id(reset, ours=False)
        self.end_hooks = _end_hooks(model)
        has_hooks = bool(self.reset_hook or self.end_hooks)
        self.keeps_state = has_hooks if model.stateless is None else not model.stateless
        """Whether it is known beforehand to hold one episode at a time."""
        self.changes = (
            _change_detector(model) if model.stateless is None and not has_hooks else None
        )
        """Sees whether predicting changes it, if that is the only way to know."""
        self.has_predicted = False
        """Whether a prediction has been watched with `changes`."""
        self.lock = episode_lock_of(state_owner(model))
        self.capacity = Capacity(advice=turn_taking_advice(self.lock.name))
        self.streams = RandomStreams([model, *(one.function for one in self.methods.values())])
        self.batch_caller = BatchCaller(model, thread, self.streams, driver, lanes)


def _taking_an_id(hook: Callable[..., object], *, ours: bool) -> EpisodeHook:
    """`ours` says that it was written for rlmesh, so even an optional argument is for the id."""
    first = next(iter(parameters_of(hook) or ()), None)
    if first is not None and first.kind is first.KEYWORD_ONLY and first.name == "episode_id":
        return lambda episode_id: hook(episode_id=episode_id)
    if first is not None and first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        required = first.default is first.empty and first.kind is not first.VAR_POSITIONAL
        # The optional argument of a policy's reset(seed=None) is not for an episode's id.
        if ours or required or first.name == "episode_id":
            return hook
    return lambda episode_id: hook()


def _end_hooks(model: ModelCore) -> list[EpisodeHook]:
    """Each is called, as any of them may be the one that clears the policy's state."""
    state = state_of(model)
    own = [state.on_episode_end, overridden(model, "on_episode_end")]
    policys = overridden(state.policy, "on_episode_end")
    hooks = [_taking_an_id(hook, ours=True) for hook in own if hook is not None]
    if policys is not None and policys not in own:
        hooks.append(_taking_an_id(policys, ours=False))
    return hooks


def _change_detector(model: ModelCore) -> ChangeDetector | None:
    """None for a plain function, which holds nothing."""
    state = state_of(model)
    if state.policy is None and state.function is not None:
        return None
    wrapped = getattr(state.policy, "_rlmesh_wraps", None)
    return ChangeDetector([model, state.policy, None if inspect.isroutine(wrapped) else wrapped])
