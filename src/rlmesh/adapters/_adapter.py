"""The adapter: a compiled plan, and what it remembers of one episode."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.leaf import Episode
from rlmesh._data.values import Action, Observation, Payload
from rlmesh.adapters._compile import Bridge, compile_action, compile_payload
from rlmesh.adapters._declaration import Keys
from rlmesh.adapters._describe import describe
from rlmesh.adapters._plan import (
    Advisory,
    CustomPlan,
    ImagePlan,
    LeafPlan,
    Placed,
    Plan,
    StatePlan,
    TextPlan,
)

ActionT = TypeVar("ActionT")


class AdapterBase(ABC, Generic[ActionT]):
    """What a run needs of an adapter. Subclass it for one that tags cannot express."""

    @abstractmethod
    def transform_obs(self, raw_obs: Observation) -> Payload:
        """The model's payload for this observation."""

    @abstractmethod
    def transform_action(self, raw_action: Action) -> ActionT:
        """The env's action for this model output."""

    def reset(self) -> None:
        """Forget the episode."""

    def observe(self, raw_obs: Observation) -> None:
        """Take note of a step on which the model is not called."""

    def explain(self) -> str:
        """What it does, in words for a person."""
        return f"{type(self).__name__} (a custom adapter)"

    def wrap_predict(
        self, predict_fn: Callable[[Payload], Action]
    ) -> Callable[[Observation], ActionT]:
        """A function from the env's observation to the env's action."""
        return lambda raw_obs: self.transform_action(predict_fn(self.transform_obs(raw_obs)))


class Adapter(AdapterBase[NDArray[np.float32]]):
    """Converts an env's observations for a model, and the model's outputs for the env.

    It is made by `resolve`, and follows one episode at a time; `fork` gives one for each lane.
    Results never share memory with inputs and never change afterwards. A call that raises leaves
    the episode as it was.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._payload = compile_payload(plan.inputs, plan.action.model_width)
        self._action = compile_action(plan.action, records=any(map(_reads_action, plan.inputs)))
        self._has_history = bool(self.history_keys())
        self._episode = Episode()

    def fork(self) -> Adapter:
        """An adapter with the same compiled plan and a fresh episode, for use on any thread."""
        fork = copy.copy(self)
        fork._episode = Episode()
        return fork

    def reset(self) -> None:
        self._episode.reset()

    def transform_obs(self, raw_obs: Observation) -> Payload:
        return self._payload.transform(self._episode, raw_obs)

    def transform_action(self, raw_action: Action) -> NDArray[np.float32]:
        return self._action.transform(self._episode, raw_action)

    def observe(self, raw_obs: Observation, *, input_bridge: Bridge | None = None) -> None:
        if self._has_history:
            self._payload.observe(self._episode, _bridged(input_bridge, raw_obs))

    @staticmethod
    def transform_obs_batch(
        lanes: Sequence[Adapter], observations: Sequence[Observation]
    ) -> Payload:
        """One payload for forks of one adapter: arrays gain a first axis, the rest become lists."""
        episodes = _episodes(lanes)
        return lanes[0]._payload.transform_batch(episodes, observations)

    @staticmethod
    def transform_action_batch(lanes: Sequence[Adapter], raw: Action) -> NDArray[np.float32]:
        """A row of env actions for each row of model outputs."""
        episodes = _episodes(lanes)
        return lanes[0]._action.transform_batch(episodes, raw)

    def transform_obs_value(
        self,
        raw_obs: Observation,
        *,
        input_bridge: Bridge | None = None,
        custom_bridge: Bridge | None = None,
    ) -> Payload:
        """As `transform_obs`, for an env or a model of another framework.

        `input_bridge` brings the observation to NumPy, and `custom_bridge` converts what Custom
        inputs are given.
        """
        observation = _bridged(input_bridge, raw_obs)
        return self._payload.transform(self._episode, observation, custom_bridge)

    def transform_action_value(
        self, raw_action: Action, *, action_bridge: Bridge | None = None
    ) -> NDArray[np.float32]:
        """As `transform_action`, after `action_bridge` has brought the model's output to NumPy."""
        return self.transform_action(_bridged(action_bridge, raw_action))

    def serve_route(self, bridge: Bridge | None) -> Callable[[Observation], Payload]:
        """`transform_obs` for a model of another framework, to which `bridge` converts."""
        return lambda obs: _bridged(bridge, self.transform_obs_value(obs, custom_bridge=bridge))

    def describe(self) -> str:
        """A line for each model input and each env actuator, naming the steps applied."""
        return describe(self.plan)

    def explain(self) -> str:
        return self.describe()

    def advisories(self) -> list[Advisory]:
        return list(self.plan.advisories)

    def history_keys(self) -> tuple[str, ...]:
        """The inputs that depend on earlier steps. With none, `observe` need not be called."""
        inputs = self.plan.inputs
        return tuple(leaf.name for leaf in inputs if _is_stacked(leaf) or _reads_action(leaf))

    def history_windows(self) -> tuple[tuple[str, int, int], ...]:
        """For each stacked image: its path, the frames kept, and the bytes in each."""
        return tuple(
            (leaf.name, leaf.span, math.prod(leaf.frame_shape) * np.dtype(leaf.tone.dtype).itemsize)
            for leaf in self.plan.inputs
            if isinstance(leaf, ImagePlan) and _is_stacked(leaf)
        )

    def lags(self) -> dict[Keys, list[int]]:
        """For each part of the observation that is read: how many steps before a prediction."""
        found: dict[Keys, set[int]] = {}
        for leaf in self.plan.inputs:
            offsets = leaf.offsets if isinstance(leaf, ImagePlan) else (0,)
            for source in _sources(leaf):
                found.setdefault(source.keys, set()).update(-offset for offset in offsets)
        return {keys: sorted(lags) for keys, lags in found.items()}

    def observation_keys(self) -> frozenset[str] | None:
        """The top-level Dict keys that are read, or None if the whole observation is."""
        keys = set()
        for source in (source for leaf in self.plan.inputs for source in _sources(leaf)):
            if not source.keys or not isinstance(source.keys[0], str):
                return None
            keys.add(source.keys[0])
        return frozenset(keys)


def _bridged(bridge: Bridge | None, value: Any) -> Any:
    return value if bridge is None else bridge(value)


def _episodes(lanes: Sequence[Adapter]) -> list[Episode]:
    """The episode of each lane. Raises unless they are distinct forks of one adapter."""
    episodes = [lane._episode for lane in lanes if lane._payload is lanes[0]._payload]
    if not episodes or len(set(episodes)) != len(lanes):
        raise ValueError("a batch needs one or more distinct forks of one adapter")
    return episodes


def _is_stacked(leaf: LeafPlan) -> bool:
    return isinstance(leaf, ImagePlan) and leaf.span > 1


def _reads_action(leaf: LeafPlan) -> bool:
    return isinstance(leaf, StatePlan) and None in leaf.sources


def _sources(leaf: LeafPlan) -> Sequence[Placed]:
    """The parts of the observation that an input reads. An empty path is the whole of it."""
    if isinstance(leaf, CustomPlan):
        return [Placed(())]
    if isinstance(leaf, ImagePlan):
        return [leaf.camera] if leaf.blank is None else []
    sources = [leaf.source] if isinstance(leaf, TextPlan) else leaf.sources
    return [source for source in sources if source is not None]
