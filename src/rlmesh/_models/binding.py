"""Binds a loaded model to one env."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rlmesh._models.adapting import BoundSpec
from rlmesh._models.instance import ModelInstance
from rlmesh._models.local_port import LocalModelPort, WatchingModelPort
from rlmesh._models.predictor import Predictor


class ModelBinding:
    """A local model's replicas, set up for one env and one horizon. It makes each lane's port."""

    def __init__(
        self, instances: Sequence[ModelInstance], spec: BoundSpec, horizon: int, *, many_lanes: bool
    ) -> None:
        """`many_lanes` says that more than one episode may ask at once."""
        self.spec, self.horizon, self.replicas = spec, horizon, len(instances)
        self._instances, self._many_lanes = instances, many_lanes
        tuples = spec.has_tuple_actions
        self._predictors = [
            Predictor(one.model, one.methods, horizon, tuple_actions=tuples, many_lanes=many_lanes)
            for one in instances
        ]
        first, predictor = instances[0], self._predictors[0]
        self.chunked, self.takes_context = predictor.chunked, predictor.takes_context
        self.batches, self.native_chunk = predictor.method.batched, first.model.native_chunk
        self.predicts_chunks = any(method.chunked for method in first.methods.values())
        self.advice = first.capacity.advice
        self.watched = first.changes is not None and not self.batches
        """Whether its predictions are watched, to learn if it keeps an episode's state."""
        if horizon > 1 and not predictor.method.chunked:
            spec.warn(
                f"execution_horizon={horizon}, but the model has no predict_chunk or "
                "predict_chunk_batch: running un-chunked"
            )
        for instance in instances:
            if self.takes_turns:
                instance.capacity.resize(1)
            elif self.watched and not instance.has_predicted:
                instance.capacity.resize(1, provisional=True)

    @property
    def takes_turns(self) -> bool:
        """Whether each replica holds one episode at a time, as far as is known yet."""
        for instance in self._instances:
            if instance.keeps_state or (self.watched and instance.lock.changes_itself):
                return True
        return False

    @property
    def max_episodes(self) -> float:
        """How many episodes may be open at once."""
        return self.replicas if self.takes_turns else math.inf

    @property
    def unproven(self) -> bool:
        """Whether the first prediction is still to show if episodes may overlap."""
        return all(one.capacity.provisional for one in self._instances)

    def port(self, replica: int, has_siblings: Callable[[], bool] | None = None) -> LocalModelPort:
        """A new port on that replica. A server says whether a client has several episodes open."""
        parts = self._instances[replica], self._predictors[replica], self.spec
        if not self.watched:
            return LocalModelPort(*parts)
        return WatchingModelPort(*parts, always=self._many_lanes, has_siblings=has_siblings)
