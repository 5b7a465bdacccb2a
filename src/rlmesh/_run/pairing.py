"""A model fitted to one env: its adapter, its horizon, and a port for each lane or episode."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rlmesh import spaces
from rlmesh._run.engine import Engine
from rlmesh._run.local_model import Fitting, LocalModel
from rlmesh._run.predictor import Predictor
from rlmesh._run.turns import advice
from rlmesh.adapters import Image
from rlmesh.adapters._view import View, images_in


class Pairing:
    def __init__(
        self,
        engines: Sequence[Engine],
        fitting: Fitting,
        horizon: int,
        *,
        batch: bool,
    ) -> None:
        """There is an engine for each replica. `batch`: more than one episode may ask at once."""
        self._fitting, self._engines = fitting, engines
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
        self.native_chunk, self.advice = parts.native_chunk, advice(parts.turns.name)
        self.replicas = len(engines)
        self.max_episodes = len(engines) if first.keeps_state else math.inf

    @property
    def view(self) -> View | None:
        return self._fitting.view

    @property
    def images(self) -> dict[str, Image]:
        return images_in(self._engines[0].parts.inputs) if self.adapter else {}

    def warn(self, message: str) -> None:
        self.notes.append(("warning", message))

    def port(self, replica: int) -> LocalModel:
        engine, predictor = self._engines[replica], self._predictors[replica]
        return LocalModel(engine, predictor, self._fitting)
