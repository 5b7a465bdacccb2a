"""A model's own side: what it wraps or overrides, its loading, and its closing."""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from rlmesh._contract import choose_edition
from rlmesh._run.methods import NAMES, PredictMethod, parameters_of
from rlmesh._run.options import whole_number
from rlmesh._run.predictor import ModelParts
from rlmesh._run.turns import turns_of
from rlmesh._run.worker import Worker, worker_of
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


class ModelCore:
    spec: ModelSpec | Marker | None = None
    params: ClassVar[ParamSpec | None] = None
    workflow_edition: str | None = None
    device: Any = None
    native_chunk: int | None = None
    """The length of every chunk that the model returns."""
    chunk_start: int = 0
    """The row of each chunk from which to play."""
    ensemble: float | None = None
    """Predict at every step, and average the chunks that reach it with weights exp(-k * i)."""

    # Set on the class as well, for a subclass whose __init__ does not call ours.
    _policy: Any = None
    _function: Callable[..., Any] | None = None
    _episode_end: Callable[..., object] | None = None
    _on_close: Callable[[], object] | None = None
    _config: dict[str, Any] | None = None
    _trust_entrypoints = _loaded = _closed = _close_announced = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "reset" in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines reset(), which nothing would call; clear an episode's "
                "state in on_episode_end()"
            )

    def __init__(
        self,
        source: Any = None,
        *,
        spec: ModelSpec | Marker | None = None,
        on_episode_end: Callable[..., object] | None = None,
        on_close: Callable[[], object] | None = None,
        trust_entrypoints: bool = False,
    ) -> None:
        if source is not None:
            self._wrap(source)
        if spec is not None:
            self.spec = spec
        self._episode_end, self._on_close = on_episode_end, on_close
        self._trust_entrypoints = trust_entrypoints
        self._methods()
        self._load_once()

    @classmethod
    def from_config(cls: type[M], **config: Any) -> M:
        """Build the model, passing `config` to `load` once it has been checked against `params`."""
        model = cls.__new__(cls)
        model._config = validate(cls.params, model.load, config)
        cls.__init__(model)
        model._load_once()
        return model

    def load(self) -> None:
        """Load weights here. It runs once, before any prediction, and may take keywords."""

    @inherited
    def on_episode_end(self, episode_id: str = "") -> Any:
        """Called once for each episode, however it ended."""

    def close(self) -> Any:
        """Close the wrapped policy. Later calls do nothing."""
        if self._closed:
            return None
        self._closed = True
        try:
            return close() if (close := overridden(self._policy, "close")) else None
        finally:
            if not self._close_announced:
                self._announce_close()

    def _announce_close(self) -> object:
        self._close_announced = True
        return self._on_close() if self._on_close else None

    def _wrap(self, source: Any) -> None:
        is_model = issubclass(source if isinstance(source, type) else type(source), ModelCore)
        if not is_model and any(overridden(source, name) for name in NAMES):
            self._policy = source() if isinstance(source, type) else source
            for name in ("native_chunk", "chunk_start", "ensemble"):
                if (value := getattr(self._policy, name, None)) is not None:
                    setattr(self, name, value)
            if isinstance(spec := getattr(self._policy, "spec", None), ModelSpec | Marker):
                self.spec = spec
        elif callable(source) and not is_model and not isinstance(source, type):
            self._function = source
            # A callable object may keep state, and have reset() and close() like any policy.
            self._policy = None if inspect.isroutine(source) else source
        else:
            raise TypeError(f"Model wraps a predict callable or a policy object, not {source!r}")

    def _load_once(self) -> None:
        if not self._loaded:
            self._loaded = True
            config = validate(self.params, self.load, {}) if self._config is None else self._config
            self.load(**config)
            self._check_attributes()

    def _check_attributes(self) -> None:
        if not (self.spec is None or self.spec is NO_ADAPTER or isinstance(self.spec, ModelSpec)):
            raise TypeError(f"spec must be a ModelSpec, NO_ADAPTER or None, got {self.spec!r}")
        if self.device is not None:
            raise ValueError(f"device=... requires a torch/jax model, got {self.device!r} on NumPy")
        if self.native_chunk is not None:
            whole_number("native_chunk", self.native_chunk, 1)
        whole_number("chunk_start", self.chunk_start, 0)
        if self.ensemble is not None and not math.isfinite(self.ensemble):
            raise ValueError(f"ensemble must be a finite decay rate, got {self.ensemble!r}")
        choose_edition(None, self.workflow_edition)

    def _methods(self) -> dict[str, PredictMethod]:
        functions = {
            name: overridden(self, name) or overridden(self._policy, name) for name in NAMES
        }
        functions["predict"] = functions["predict"] or self._function
        methods = {
            name: PredictMethod.of(name, found) for name, found in functions.items() if found
        }
        if not methods:
            raise TypeError(
                f"{type(self).__name__} needs a predict callable or a policy object, or must "
                f"override one of {', '.join(NAMES)}"
            )
        return methods

    def _episode_end_hook(self) -> Callable[[str], object] | None:
        own = self._episode_end or overridden(self, "on_episode_end")
        hook = (
            own or overridden(self._policy, "reset") or overridden(self._policy, "on_episode_end")
        )
        if hook is None:
            return None
        first = next(iter(parameters_of(hook) or ()), None)
        if first is not None and first.kind is first.KEYWORD_ONLY and first.name == "episode_id":
            return lambda episode_id: hook(episode_id=episode_id)
        positional = first is not None and first.kind not in (first.KEYWORD_ONLY, first.VAR_KEYWORD)
        # The optional argument of a policy's reset(seed=None) is not for an episode's id.
        if first and positional and (own or first.name == "episode_id" or _is_required(first)):
            return hook
        return lambda episode_id: hook()

    def _owner(self) -> object:
        # Several Models may wrap one policy object, whose thread and state they then share.
        return self if self._policy is None else self._policy

    def _worker(self) -> Worker:
        return worker_of(self._owner())

    def _parts(self, worker: Worker) -> ModelParts:
        self._check_attributes()
        return ModelParts(
            methods=self._methods(),
            on_episode_end=self._episode_end_hook(),
            native_chunk=self.native_chunk,
            chunk_start=self.chunk_start,
            ensemble=self.ensemble,
            worker=worker,
            turns=turns_of(self._owner()),
        )


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
