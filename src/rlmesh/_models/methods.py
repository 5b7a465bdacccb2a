"""The four ways in which a model can predict, and what each asks for in its signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlmesh._data.values import Payload

NAMES = ("predict", "predict_batch", "predict_chunk", "predict_chunk_batch")
Context = dict[str, Any]
"""What a predict method gets as `context`, for one episode."""
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some compiled functions have no signature
        return None


@dataclass(frozen=True, slots=True)
class PredictMethod:
    """One of a model's predict methods, with how it wants the horizon and the context passed."""

    name: str
    function: Callable[..., Any]
    positional: tuple[str, ...]
    """What follows the observation, of "execution_horizon" and "context"."""
    keywords: tuple[str, ...]

    @classmethod
    def of(cls, name: str, function: Callable[..., Any]) -> PredictMethod:
        """Read a function's signature, once, and refuse one that could not be called."""
        # A torch module's own signature is (*args, **kwargs), which would ask for the context.
        parameters = parameters_of(getattr(function, "forward", function))
        if parameters is None:
            return cls(name, function, (), ())
        names = [p.name for p in parameters if p.kind in _POSITIONAL][1:]
        offered = {"context", "execution_horizon"} if "chunk" in name else {"context"}
        positional = []
        if "chunk" in name and names and names[0] != "context":
            positional.append("execution_horizon")
            names.pop(0)
        if not names and any(p.kind is p.VAR_POSITIONAL for p in parameters):
            positional.append("context")
        if names == ["context"]:
            positional.append(names.pop())
        named = {*names, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)}
        keywords = sorted(named & offered - set(positional))
        try:
            inspect.Signature(parameters).bind(None, *positional, **dict.fromkeys(keywords))
        except TypeError as error:
            raise TypeError(
                f"{name} must take the observation, and may ask for {' and '.join(sorted(offered))}"
                f", but its signature is {inspect.Signature(parameters)}: {error}"
            ) from None
        return cls(name, function, tuple(positional), tuple(keywords))

    @property
    def chunked(self) -> bool:
        return "chunk" in self.name

    @property
    def batched(self) -> bool:
        return "batch" in self.name

    def takes(self, extra: str) -> bool:
        """Whether it asks for "context", or for "execution_horizon"."""
        return extra in self.positional or extra in self.keywords

    def call(self, payload: Payload, horizon: int, context: object) -> Any:
        extras = {"execution_horizon": horizon, "context": context}
        return self.function(
            payload,
            *[extras[name] for name in self.positional],
            **{name: extras[name] for name in self.keywords},
        )


def choose(methods: Mapping[str, PredictMethod], *, chunk: bool, batch: bool) -> PredictMethod:
    """The method closest to what is wanted. A chunk matters more than a batch."""
    if chunk:
        return min(methods.values(), key=lambda m: (not m.chunked, m.batched != batch))
    if batch:
        return min(methods.values(), key=lambda m: (not m.batched, m.chunked))
    return min(methods.values(), key=lambda m: (m.chunked, m.batched))
