"""A model whose replicas a launcher places, as it does a run's envs."""

from __future__ import annotations

import dataclasses
from typing import Any

from rlmesh._data.contract import EnvContract
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance
from rlmesh._models.core import code_digest
from rlmesh._options import RunOptions, SessionOptions
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.scheduler import gather
from rlmesh._targets.models import BoundModel, ServedModels
from rlmesh.launchers._protocol import Launcher
from rlmesh.launchers._supervisor import WorkerSupervisor, end_all, orders_for


class PlacedModels:
    """Replicas of a model, each served by a worker of its own."""

    def __init__(self, model: Any, launcher: Launcher, options: RunOptions, driver: Driver) -> None:
        self._model, self._launcher, self._options, self._driver = model, launcher, options, driver
        self._placements: list[WorkerSupervisor] = []
        self._served: ServedModels | None = None
        self._placing = SingleFlight()

    async def _place(self) -> None:
        (order,) = await self._driver.to_thread(
            orders_for, [self._model], self._launcher.shares_files
        )
        while len(self._placements) < self._options.replicas:
            self._placements.append(WorkerSupervisor(self._launcher, "model", self._options))
        await gather(placement.serve(order) for placement in self._placements)
        self._served = ServedModels([one.way_in for one in self._placements], self._driver)

    async def place(self) -> None:
        """Call this before any env is placed, as the envs could take all the room that there is."""
        if self._served is None:
            await self._placing.run(self._place)

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, resources: TaskResources
    ) -> BoundModel:
        await self.place()
        assert self._served is not None
        fitted = await self._served.open(contract, lanes, options, resources)

        async def provenance() -> Provenance:
            found = await fitted.provenance()  # of code that came by value, and has no file there
            own = {"source_digest": code_digest(self._model)}
            return Provenance(found.identity | own, found.fingerprint)

        return dataclasses.replace(fitted, provenance=provenance)

    async def close(self) -> None:
        try:
            if self._served is not None:
                await self._served.close()
        finally:
            await end_all(self._placements, self._driver)
