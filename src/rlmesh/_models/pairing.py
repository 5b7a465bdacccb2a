"""A model fitted to one env: its adapter, its horizon, and a port for each lane or episode."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlmesh import spaces
from rlmesh._models.engine import Engine
from rlmesh._models.episode_lock import advice
from rlmesh._models.local_model import Fitting, LocalModel
from rlmesh._models.predictor import Predictor
from rlmesh._models.watched_model import WatchedModel
from rlmesh.adapters import Image
from rlmesh.adapters._projection import ObservationProjection, images_in


class ModelBinding:
    def __init__(
        self,
        engines: Sequence[Engine],
        fitting: Fitting,
        horizon: int,
        *,
        batch: bool,
    ) -> None:
        """There is an engine for each replica. `batch`: more than one episode may ask at once."""
        self._fitting, self._engines, self.horizon = fitting, engines, horizon
        self.contract, self.adapter = contract, adapter = fitting.contract, fitting.adapter
        advisories = adapter.advisories() if adapter else []
        self.notes: list[tuple[str, str]] = [(note.severity, note.message) for note in advisories]
        """Each with its severity, where a "warning" is to be raised as one too."""
        tuples = adapter is None and isinstance(contract.action_space, spaces.Tuple)
        self._predictors = [
            Predictor(engine.parts, horizon, self.warn, tuple_actions=tuples, batch=batch)
            for engine in engines
        ]
        first, parts = self._predictors[0], engines[0].parts
        self.chunked, self.takes_context = first.chunked, first.takes_context
        self.predicts_chunks = any(method.chunked for method in parts.methods.values())
        self.batches, self.watched = first.method.batched, first.watched
        self.native_chunk, self.advice = parts.native_chunk, advice(parts.turns.name)
        self.replicas = len(engines)
        for engine in engines:
            engine.capacity.advice = self.advice
            if self.takes_turns:
                engine.capacity.resize(1)
            elif first.watched and not engine.has_predicted:
                engine.capacity.resize(1, provisional=True)

    @property
    def takes_turns(self) -> bool:
        """Whether each replica holds one episode at a time, as far as is known yet."""
        first = self._predictors[0]
        seen = first.watched and any(one.parts.turns.changes_itself for one in self._engines)
        return first.keeps_state or seen

    @property
    def max_episodes(self) -> float:
        return self.replicas if self.takes_turns else math.inf

    @property
    def unproven(self) -> bool:
        """Whether the first prediction is still to show if episodes may overlap."""
        return all(engine.capacity.provisional for engine in self._engines)

    @property
    def view(self) -> ObservationProjection | None:
        return self._fitting.view

    @property
    def images(self) -> dict[str, Image]:
        return images_in(self._engines[0].parts.inputs) if self.adapter else {}

    def warn(self, message: str) -> None:
        self.notes.append(("warning", message))

    def port(self, replica: int) -> LocalModel:
        engine, predictor = self._engines[replica], self._predictors[replica]
        return (WatchedModel if predictor.watched else LocalModel)(engine, predictor, self._fitting)
