"""A model's own side: its attributes, its loading, and its closing.

Users subclass it and choose their own attribute names, so all our state is under one of them.
"""

from __future__ import annotations

import enum
import inspect
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

from rlmesh._contract import choose_edition
from rlmesh._frameworks import Framework
from rlmesh._provenance import (
    Facts,
    arguments_of,
    defaults_of,
    plain,
    qualified_name,
    source_digest,
)
from rlmesh._run.methods import NAMES, PredictMethod
from rlmesh._run.options import whole_number
from rlmesh.adapters import ModelSpec
from rlmesh.params import ParamSpec, validate

M = TypeVar("M", bound="ModelCore")


class Marker(enum.Enum):
    NO_ADAPTER = "NO_ADAPTER"
    RANDOM_SAMPLE = "RANDOM_SAMPLE"

    def __repr__(self) -> str:
        return f"rlmesh.{self.name}"


NO_ADAPTER = Marker.NO_ADAPTER
"""As a model's spec: take the env's observations as they are, even if it is tagged."""
RANDOM_SAMPLE = Marker.RANDOM_SAMPLE
"""As a model: sample the action space, from each episode's seed."""


def inherited(method: Any) -> Any:
    """Marks a method that does nothing unless a subclass overrides it."""
    method.inherited = True
    return method


def overridden(owner: Any, name: str) -> Any:
    method = getattr(owner, name, None)
    return method if callable(method) and getattr(method, "inherited", False) is not True else None


@dataclass(slots=True)
class ModelState:
    policy: Any = None
    function: Callable[..., Any] | None = None
    on_episode_end: Callable[..., object] | None = None
    on_close: Callable[[], object] | None = None
    trust_entrypoints: bool = False
    config: dict[str, Any] | None = None
    rebuild: Callable[[], ModelCore] | None = None
    """Makes another instance like this one, if that is possible."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """As they stood when it was loaded, since a file of weights may be replaced afterwards."""
    checkpoints: dict[Any, Any] = field(default_factory=dict)
    """Likewise for each label that it has had."""
    loaded: bool = False
    closed: bool = False
    close_announced: bool = False

    def announce_close(self) -> object:
        self.close_announced = True
        return self.on_close() if self.on_close else None


def state_of(model: ModelCore) -> ModelState:
    # Made on demand, for a subclass whose __init__ does not call ours.
    state: ModelState = vars(model).setdefault("_rlmesh_state", ModelState())
    return state


class ModelCore:
    spec: ModelSpec | Marker | None = None
    params: ClassVar[ParamSpec | None] = None
    workflow_edition: str | None = None
    device: Any = None
    """Where a torch or jax model's inputs are put."""
    native_chunk: int | None = None
    """The length of every chunk that the model returns."""
    chunk_start: int = 0
    """The row of each chunk from which to play."""
    ensemble_decay: float | None = None
    """Predict at every step, and average the chunks that reach it with weights exp(-decay * i)."""
    checkpoint: Any = None
    """A label for its weights, or their path. A saved run resumes only with the same."""

    _rlmesh_framework: ClassVar[str] = "numpy"

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if hasattr(cls, "reset"):
            raise TypeError(
                f"{cls.__name__} has a reset(), which nothing would call; clear an episode's "
                "state in on_episode_end()"
            )
        if inspect.iscoroutinefunction(cls.load):
            raise TypeError(f"{cls.__name__}.load cannot be async: it runs as the model is built")

    def __init__(
        self,
        source: Any = None,
        *,
        spec: ModelSpec | Marker | None = None,
        on_episode_end: Callable[..., object] | None = None,
        on_close: Callable[[], object] | None = None,
        trust_entrypoints: bool = False,
    ) -> None:
        state = state_of(self)
        if source is not None:
            _wrap(self, source)
        if spec is not None:
            self.spec = spec
        state.on_episode_end, state.on_close = on_episode_end, on_close
        state.trust_entrypoints = trust_entrypoints
        if type(self).__init__ is ModelCore.__init__ and isinstance(source, type | None):
            keywords = {"spec": spec, "on_episode_end": on_episode_end}
            state.rebuild = partial(_build, type(self), state.config, source, **keywords)
        elif source is None and state.config is not None:
            state.rebuild = partial(_build, type(self), state.config)
        methods_of(self)
        load_once(self)

    @classmethod
    def from_config(cls: type[M], **config: Any) -> M:
        """Build the model, passing `config` to `load` once it has been checked against `params`."""
        return _build(cls, validate(cls.params, cls.load, config))

    def load(self) -> None:
        """Load weights here. It runs once, before any prediction, and may take keywords."""

    @inherited
    def on_episode_end(self, episode_id: str = "") -> Any:
        """Called once for each episode, however it ended."""

    def close(self) -> Any:
        """Close the wrapped policy. Later calls do nothing."""
        state = state_of(self)
        if state.closed:
            return None
        state.closed = True
        try:
            return close() if (close := overridden(state.policy, "close")) else None
        finally:
            if not state.close_announced:
                state.announce_close()


def _build(cls: type[M], config: dict[str, Any] | None, *arguments: Any, **keywords: Any) -> M:
    model = cls.__new__(cls)
    state_of(model).config = config
    cls.__init__(model, *arguments, **keywords)
    load_once(model)
    return model


def _wrap(model: ModelCore, source: Any) -> None:
    state = state_of(model)
    is_model = issubclass(source if isinstance(source, type) else type(source), ModelCore)
    if not is_model and any(overridden(source, name) for name in NAMES):
        state.policy = source() if isinstance(source, type) else source
        for name in ("native_chunk", "chunk_start", "ensemble_decay"):
            if (value := getattr(state.policy, name, None)) is not None:
                setattr(model, name, value)
        if isinstance(spec := getattr(state.policy, "spec", None), ModelSpec | Marker):
            model.spec = spec
    elif callable(source) and not is_model and not isinstance(source, type):
        state.function = source
        # A callable object may keep state, and have reset() and close() like any policy.
        state.policy = None if inspect.isroutine(source) else source
    else:
        raise TypeError(f"Model wraps a predict callable or a policy object, not {source!r}")


@dataclass(frozen=True, slots=True)
class Blueprint:
    """A model that is yet to be built, here or in a worker."""

    source: type
    build: Callable[[], ModelCore]

    def __call__(self) -> ModelCore:
        return self.build()


def is_local_model(model: Any) -> bool:
    return issubclass(model if isinstance(model, type) else type(model), ModelCore | Blueprint)


def _source_of(model: Any) -> Any:
    if isinstance(model, ModelCore):
        state = state_of(model)
        policy = getattr(state.policy, "_rlmesh_wraps", state.policy)
        return policy if policy is not None else state.function or model
    return model.source if isinstance(model, Blueprint) else model


def code_digest(model: Any) -> str | None:
    """The same for a class, its blueprint and its instances."""
    source = _source_of(model)
    return source_digest([source, *filter(None, (overridden(source, name) for name in NAMES))])


def _checkpoint_of(model: ModelCore) -> Any:
    state = state_of(model)
    labels = (getattr(owner, "checkpoint", None) for owner in (model, _source_of(model)))
    label = next((one for one in labels if isinstance(one, str | int | os.PathLike)), None)
    return state.checkpoints.setdefault(label, plain(label))


def identity_of(model: ModelCore) -> Facts:
    state = state_of(model)
    return {
        "name": qualified_name(_source_of(model)),
        "source_digest": code_digest(model),
        "parameters": state.parameters,
        "checkpoint": _checkpoint_of(model),
        "chunk_start": int(model.chunk_start),
        "ensemble_decay": plain(model.ensemble_decay),
    }


def load_once(model: ModelCore) -> None:
    if not (state := state_of(model)).loaded:
        state.loaded = True
        config = validate(model.params, model.load, {}) if state.config is None else state.config
        state.parameters = plain(arguments_of(_source_of(model)) | defaults_of(model.load) | config)
        model.load(**config)
        _checkpoint_of(model)
        check_attributes(model)


def check_attributes(model: ModelCore) -> None:
    if not (model.spec is None or model.spec is NO_ADAPTER or isinstance(model.spec, ModelSpec)):
        raise TypeError(f"spec must be a ModelSpec, NO_ADAPTER or None, got {model.spec!r}")
    Framework.of(model._rlmesh_framework, model.device)
    if model.native_chunk is not None:
        whole_number("native_chunk", model.native_chunk, 1)
    whole_number("chunk_start", model.chunk_start, 0)
    if (decay := model.ensemble_decay) is not None and (
        type(decay) is bool or not math.isfinite(decay)
    ):
        raise ValueError(f"ensemble_decay must be a finite number or None, got {decay!r}")
    choose_edition(None, model.workflow_edition)


def methods_of(model: ModelCore) -> dict[str, PredictMethod]:
    state = state_of(model)
    functions = {name: overridden(model, name) or overridden(state.policy, name) for name in NAMES}
    functions["predict"] = functions["predict"] or state.function
    methods = {name: PredictMethod.of(name, found) for name, found in functions.items() if found}
    if not methods:
        raise TypeError(
            f"{type(model).__name__} needs a predict callable or a policy object, or must "
            f"override one of {', '.join(NAMES)}"
        )
    return methods
