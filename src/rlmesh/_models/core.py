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
from types import SimpleNamespace
from typing import Any, ClassVar, TypeGuard, TypeVar

from rlmesh._data.arguments import check_horizon, whole_number
from rlmesh._data.contract import choose_edition
from rlmesh._data.frameworks import Framework
from rlmesh._identity.digests import path_digest
from rlmesh._identity.provenance import (
    ContentReader,
    Facts,
    arguments_of,
    defaults_of,
    plain,
    source_digest,
)
from rlmesh._identity.tree import Parameters, text_digest
from rlmesh._models.methods import NAMES, PredictMethod
from rlmesh._origin import qualified_name
from rlmesh._secrets import remember
from rlmesh.adapters import ModelSpec
from rlmesh.params import ParamSpec, validate

M = TypeVar("M", bound="ModelCore")
# These say how a model is run, and not what it is.
_NOT_CONTENT = ("_rlmesh_state", "device", "stateless", "execution_horizon")


class Marker(enum.Enum):
    NO_ADAPTER = "NO_ADAPTER"
    RANDOM_SAMPLE = "RANDOM_SAMPLE"

    def __repr__(self) -> str:
        return f"rlmesh.{self.name}"


NO_ADAPTER = Marker.NO_ADAPTER
"""As a model's spec: take the env's observations as they are, even if it is tagged."""


RANDOM_SAMPLE = Marker.RANDOM_SAMPLE
"""As a model: sample the action space, from each episode's seed."""


Spec = ModelSpec | Marker | None
"""What a model's `spec` may be."""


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
    parameters: dict[str, Any] = field(default_factory=dict)
    """As they stood when it was loaded, since a file of weights may be replaced afterwards."""
    checkpoints: dict[Any, Any] = field(default_factory=dict)
    """Likewise for each label that it has had."""
    given: dict[str, Any] = field(default_factory=dict)
    """The keywords of `load`, with their defaults."""
    files: dict[str, str | None] = field(default_factory=dict)
    """The digests of the files that its parameters name, from when they were first asked for."""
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
    spec: Spec = None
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
    execution_horizon: int | None = None
    """How many actions of each chunk to play, unless a run says otherwise. By default, 1."""
    stateless: bool | None = None
    """True says that its episodes may overlap, and False that they must take turns."""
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
        spec: Spec = None,
        on_episode_end: Callable[..., object] | None = None,
        on_close: Callable[[], object] | None = None,
        trust_entrypoints: bool = False,
        stateless: bool | None = None,
        execution_horizon: int | None = None,
    ) -> None:
        state = state_of(self)
        if source is not None:
            _wrap(self, source)
        settings = {"spec": spec, "stateless": stateless, "execution_horizon": execution_horizon}
        for name, value in settings.items():
            if value is not None:
                setattr(self, name, value)
        state.on_episode_end, state.on_close = on_episode_end, on_close
        state.trust_entrypoints = trust_entrypoints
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


def _build(cls: type[M], config: dict[str, Any]) -> M:
    model = cls.__new__(cls)
    state_of(model).config = config
    cls.__init__(model)
    load_once(model)
    return model


def _owner_of(function: Callable[..., Any]) -> object | None:
    """The object that may keep state for a callable, and have reset() and close() like a policy."""
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    if inspect.ismethod(inner) and not isinstance(inner.__self__, type):
        return inner.__self__
    return None if inspect.isroutine(function) else function


def _wrap(model: ModelCore, source: Any) -> None:
    state = state_of(model)
    is_model = issubclass(source if isinstance(source, type) else type(source), ModelCore)
    if not is_model and any(overridden(source, name) for name in NAMES):
        state.policy = source() if isinstance(source, type) else source
        for name in ("native_chunk", "chunk_start", "ensemble_decay", "execution_horizon"):
            if (value := getattr(state.policy, name, None)) is not None:
                setattr(model, name, value)
        if isinstance(spec := getattr(state.policy, "spec", None), ModelSpec | Marker):
            model.spec = spec
    elif callable(source) and not is_model and not isinstance(source, type):
        state.function, state.policy = source, _owner_of(source)
    else:
        raise TypeError(f"Model wraps a predict callable or a policy object, not {source!r}")
    if isinstance(stateless := getattr(state.policy, "stateless", None), bool):
        model.stateless = stateless


@dataclass(frozen=True, slots=True)
class ModelBuilder:
    """A model that is yet to be built, here or in a worker."""

    source: type
    build: Callable[[], ModelCore]

    def __call__(self) -> ModelCore:
        return self.build()


LocalModel = ModelCore | type[ModelCore] | ModelBuilder
"""A model that runs in this process, or what builds one."""


def is_local_model(model: object) -> TypeGuard[LocalModel]:
    return issubclass(model if isinstance(model, type) else type(model), ModelCore | ModelBuilder)


def _source_of(model: Any) -> Any:
    if isinstance(model, ModelCore):
        state = state_of(model)
        policy = getattr(state.policy, "_rlmesh_wraps", state.policy)
        return next(one for one in (state.function, policy, model) if one is not None)
    return model.source if isinstance(model, ModelBuilder) else model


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


def content_reader(model: ModelCore) -> ContentReader:
    state = state_of(model)
    named = (*state.parameters.values(), _checkpoint_of(model))
    for stamp in (one for one in named if isinstance(one, dict) and "modified_ns" in one):
        if stamp["path"] not in state.files:
            intact = plain(stamp["path"]) == stamp  # else it no longer holds what was loaded
            digest = path_digest(stamp["path"]) if intact else text_digest(repr(stamp))
            state.files[stamp["path"]] = digest

    def roots() -> dict[str, Any]:
        own = {name: x for name, x in vars(model).items() if name not in _NOT_CONTENT}
        return {
            "parameters": Parameters(state.given | {"checkpoint": model.checkpoint}),
            "policy": getattr(state.policy, "_rlmesh_wraps", state.policy),
            "predict": state.function,
            "class": type(model),
            "self": SimpleNamespace(**own),
        }

    return ContentReader(roots, files=state.files)


def load_once(model: ModelCore) -> None:
    if not (state := state_of(model)).loaded:
        state.loaded = True
        config = validate(model.params, model.load, {}) if state.config is None else state.config
        state.given = defaults_of(model.load) | config
        remember(state.given)
        state.parameters = plain(arguments_of(_source_of(model)) | state.given)
        model.load(**config)
        _checkpoint_of(model)
        check_attributes(model)


def check_spec(spec: object) -> None:
    if not (spec is None or spec is NO_ADAPTER or isinstance(spec, ModelSpec)):
        raise TypeError(f"spec must be a ModelSpec, NO_ADAPTER or None, got {spec!r}")


def check_attributes(model: ModelCore) -> None:
    """Check the settings that a subclass or its `load` may have given any value."""
    check_spec(model.spec)
    Framework.of(model._rlmesh_framework, model.device)
    if model.native_chunk is not None:
        whole_number("native_chunk", model.native_chunk, 1)
    if model.execution_horizon is not None:
        check_horizon(model.execution_horizon)
    if not isinstance(model.stateless, bool | None):
        raise TypeError(f"stateless must be True, False or None, got {model.stateless!r}")
    whole_number("chunk_start", model.chunk_start, 0)
    if (decay := model.ensemble_decay) is not None and (
        type(decay) is bool or not math.isfinite(decay)
    ):
        raise ValueError(f"ensemble_decay must be a finite number or None, got {decay!r}")
    choose_edition(None, model.workflow_edition)


def methods_of(model: ModelCore) -> dict[str, PredictMethod]:
    state = state_of(model)
    policy = state.policy if state.function is None else None  # else only that method was given
    functions = {name: overridden(model, name) or overridden(policy, name) for name in NAMES}
    functions["predict"] = functions["predict"] or state.function
    methods = {name: PredictMethod.of(name, found) for name, found in functions.items() if found}
    if not methods:
        raise TypeError(
            f"{type(model).__name__} needs a predict callable or a policy object, or must "
            f"override one of {', '.join(NAMES)}"
        )
    return methods
