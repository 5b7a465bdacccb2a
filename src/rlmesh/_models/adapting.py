"""Converts between an env's values and a model's, for any model whose spec is known here."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rlmesh import spaces
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Observation, Payload, snapshot, value_leaves
from rlmesh._episode.frames import Reads
from rlmesh._episode.ports import Episode, ModelPort
from rlmesh._models.core import NO_ADAPTER, Spec
from rlmesh._models.episode_state import EpisodeState
from rlmesh.adapters import (
    ENV_METADATA_KEY,
    Adapter,
    AdapterResolutionError,
    Image,
    ModelSpec,
    Text,
    resolve_from_contract,
)
from rlmesh.adapters._projection import ObservationProjection, images_in, split_adapter


def _caster(box: object) -> Callable[[NDArray[np.float32]], Action]:
    """A function that gives an adapter's flat float32 action the dtype and shape of a Box."""
    if not isinstance(box, spaces.Box) or (box.dtype == np.float32 and len(box.shape) == 1):
        return lambda action: action
    if np.issubdtype(box.dtype, np.floating):
        return lambda action: action.astype(box.dtype).reshape(box.shape)

    def to_integers(action: NDArray[np.float32]) -> Action:
        whole = np.rint(action)
        if not np.array_equal(cast := whole.astype(box.dtype), whole):
            raise ValueError(f"the adapted action {action} does not fit the env's {box.dtype}")
        return cast.reshape(box.shape)

    return to_integers


class BoundSpec:
    """A model's spec, resolved against one env. A model with no spec gets no adapter."""

    def __init__(
        self, spec: Spec, contract: EnvContract, instruction: str | None, trust_entrypoints: bool
    ) -> None:
        self.contract, self.adapter = contract, None
        self._spec = spec if isinstance(spec, ModelSpec) else None
        if self._spec is not None:
            self.adapter = resolve_from_contract(
                contract, self._spec, trust_entrypoints=trust_entrypoints, instruction=instruction
            )
        elif spec is not NO_ADAPTER and ENV_METADATA_KEY in contract.metadata:
            raise AdapterResolutionError(
                "the env is tagged, but the model has spec=None; give it a ModelSpec, or "
                "spec=rlmesh.NO_ADAPTER to take the env's observations as they are"
            )
        self.has_tuple_actions = not self.adapter and isinstance(
            contract.action_space, spaces.Tuple
        )
        """Whether a tuple that the model returns is one action, and not several."""
        advisories = self.adapter.advisories() if self.adapter else []
        self.notes: list[tuple[str, str]] = [(one.severity, one.message) for one in advisories]
        """What the user should be told, as pairs of a severity and a message."""
        inputs = value_leaves(self._spec.input) if self._spec else ()
        if instruction is not None and not any(isinstance(leaf, Text) for _, leaf in inputs):
            self.warn("instruction= has no effect, as the model's spec has no Text input")

    def warn(self, message: str) -> None:
        self.notes.append(("warning", message))

    def describe(self) -> str:
        return self.adapter.describe() if self.adapter else ""

    @property
    def images(self) -> dict[str, Image]:
        """The model's image inputs, by name."""
        return images_in(self._spec.input) if self._spec else {}

    @functools.cached_property
    def reads(self) -> Reads:
        """What the model reads of the observations."""
        return self.adapter.lags() if self.adapter else {(): (0,)}

    @functools.cached_property
    def _halves(self) -> tuple[ObservationProjection | None, Adapter | None]:
        halves = (
            self.adapter and self._spec and split_adapter(self.adapter, self._spec, self.contract)
        )
        return halves or (None, None)

    @property
    def projection(self) -> ObservationProjection | None:
        """The part of the adapter that an env's server can apply, to send less."""
        return self._halves[0]

    def adapter_for(self, episode: Episode) -> Adapter | None:
        """The whole adapter or, if the observations come projected, the rest of it."""
        return self._halves[1] if episode.projected else self.adapter


class AdaptingPort(ModelPort):
    """A port that runs the adapter in this process. Subclasses say how the model is asked."""

    _state: EpisodeState

    def __init__(self, spec: BoundSpec) -> None:
        self._spec, self._cast = spec, _caster(spec.contract.action_space)
        self.sees_every_step = spec.adapter is not None and bool(spec.adapter.history_keys())
        self.keeps_observations = spec.adapter is None
        self.adapts_actions = spec.adapter is not None

    @property
    def projection(self) -> ObservationProjection | None:
        return self._spec.projection

    @property
    def reads(self) -> Reads:
        return self._spec.reads

    def _adapt_observation(self, state: EpisodeState, observation: Observation) -> Payload:
        return observation if state.adapter is None else state.adapter.transform_obs(observation)

    def _payload_for(self, state: EpisodeState, observation: Observation) -> Payload:
        """The model's input for a new step. A copy is kept if it may be asked about again."""
        payload = self._adapt_observation(state, observation)
        if state.episode.prefetches:
            state.payload = snapshot(payload)
        return payload

    def observe(self, observation: Observation) -> None:
        if self._state.adapter is not None:
            self._state.adapter.observe(observation)

    def adapt_action(self, action: Action) -> Action:
        adapter = self._state.adapter
        return action if adapter is None else self._cast(adapter.transform_action(action))

    def preview_action(self, action: Action) -> Action:
        adapter = self._spec.adapter  # it belongs to no episode, so nothing is remembered
        return action if adapter is None else self._cast(adapter.transform_action(action))
