"""Models as users hold them: wrapped, subclassed, or served elsewhere."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, cast

from rlmesh._api.describe import describe
from rlmesh._api.keywords import RunKeywords, SessionKeywords, shows_keywords
from rlmesh._api.run import run, run_async, session
from rlmesh._api.session import Session
from rlmesh._data.frameworks import Framework, to_numpy
from rlmesh._data.values import Payload, map_leaves
from rlmesh._models.core import ModelCore, inherited, methods_of
from rlmesh._models.methods import choose
from rlmesh._models.rows import split_rows, stack_rows
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._remote.client.handles import RemoteModelCore
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.model_server import ModelServer
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.models import ModelLike
from rlmesh.results import RunResult

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Evaluable:
    """Gives a model `run` and `session` as methods."""

    @shows_keywords(RunOptions)
    def run(self, env_or_address: EnvLike, **options: Unpack[RunKeywords]) -> RunResult:
        """Evaluate this model. See `rlmesh.run`."""
        return run(cast(ModelLike, self), env_or_address, **options)

    @shows_keywords(RunOptions)
    async def run_async(self, env_or_address: EnvLike, **options: Unpack[RunKeywords]) -> RunResult:
        return await run_async(cast(ModelLike, self), env_or_address, **options)

    @shows_keywords(SessionOptions)
    def session(self, env_or_address: EnvLike, **options: Unpack[SessionKeywords]) -> Session:
        """Pair this model with an env. See `rlmesh.session`."""
        return session(cast(ModelLike, self), env_or_address, **options)


class RemoteModel(RemoteModelCore, _Evaluable):
    """A served model. Each run or session makes a connection of its own."""


class Model(ModelCore, _Evaluable):
    """Wraps a function or a policy object, or is subclassed with at least one way to predict.

    Any of the four may be `async def`, and may take a last parameter named `context`. The chunk
    forms may take the `execution_horizon` second. A missing form is derived where it can be.
    """

    @inherited
    def predict(self, observation: Payload, *extras: Any, **named: Any) -> Any:
        """One action for one observation."""
        return _derive(self, "predict", observation, extras, named)

    @inherited
    def predict_chunk(self, observation: Payload, *extras: Any, **named: Any) -> Any:
        """The next K actions: a list, or leaves of shape [K, ...]."""
        return _derive(self, "predict_chunk", observation, extras, named)

    @inherited
    def predict_batch(self, observation: Payload, *extras: Any, **named: Any) -> Any:
        """Leaves of shape [N, ...] in, and out."""
        return _derive(self, "predict_batch", observation, extras, named)

    @inherited
    def predict_chunk_batch(self, observation: Payload, *extras: Any, **named: Any) -> Any:
        """Leaves of shape [N, ...] in, and [N, K, ...] out."""
        return _derive(self, "predict_chunk_batch", observation, extras, named)

    def serve(
        self,
        address: str | int,
        *,
        options: ServeOptions | None = None,
        replicas: int = 1,
        protocol: Literal["rlmesh", "openpi"] = "rlmesh",
    ) -> None:
        """Serve until stopped, predicting on this thread, and then close."""
        ModelServer(self, address, options=options, replicas=replicas, protocol=protocol)._serve()

    @classmethod
    def describe(cls) -> dict[str, Any]:
        return describe(cls)


def _derive(
    model: Model, name: str, observation: Payload, extras: Any, named: dict[str, Any]
) -> Any:
    """Answer a call of a predict method that the model lacks, through one that it has.

    This is only for users who call these methods themselves. A run goes straight to the real one.
    """
    methods, chunk, batch = methods_of(model), "chunk" in name, "batch" in name
    method = choose(methods, chunk=chunk, batch=batch)
    if method.name == name:
        return method.function(observation, *extras, **named)
    if (chunk and not method.chunked) or (batch and not method.batched):
        raise NotImplementedError(f"{name} cannot be derived from {', '.join(methods)}")
    given = dict(zip(["execution_horizon", "context"][not chunk :], extras, strict=False), **named)
    horizon, context = given.get("execution_horizon", 1), given.get("context", {})
    if method.batched and not batch:
        observation, context = stack_rows([to_numpy(observation)]), [context]
        if framework := Framework.of(model._rlmesh_framework, model.device):
            observation = framework.from_numpy(observation)
    result = method.call(observation, horizon, context)
    if method.batched and not batch:
        result = split_rows(result, method.name, tuple_is_tree=True)[0]
    if method.chunked and batch:
        return map_leaves(lambda leaf: leaf[:, model.chunk_start], result)
    if method.chunked and not chunk:
        return split_rows(result, method.name, tuple_is_tree=True)[model.chunk_start]
    return result
