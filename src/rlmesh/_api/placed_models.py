"""A model whose replicas a launcher places, as it does a run's envs."""

from __future__ import annotations

import dataclasses
from typing import Any

from rlmesh._api.model_core import code_digest
from rlmesh._api.model_targets import Fitted, ServedModels
from rlmesh._api.orders import orders_for
from rlmesh._api.placement import Launcher, Placement, end_all
from rlmesh._contract import EnvContract
from rlmesh._provenance import Provenance
from rlmesh._run.driver import Driver
from rlmesh._run.joint import Joint
from rlmesh._run.options import RunOptions, SessionOptions
from rlmesh._run.ports import Surroundings
from rlmesh._run.scheduler import together


class PlacedModels:
    """Replicas of a model, each served by a worker of its own."""

    def __init__(self, model: Any, launcher: Launcher, options: RunOptions, driver: Driver) -> None:
        self._model, self._launcher, self._options, self._driver = model, launcher, options, driver
        self._placements: list[Placement] = []
        self._served: ServedModels | None = None
        self._placing = Joint()

    async def _place(self) -> None:
        (order,) = await self._driver.aside(orders_for, [self._model], self._launcher.shares_files)
        while len(self._placements) < self._options.replicas:
            self._placements.append(Placement(self._launcher, "model", self._options))
        await together(placement.serve(order) for placement in self._placements)
        self._served = ServedModels([one.way_in for one in self._placements], self._driver)

    async def place(self) -> None:
        """Call this before any env is placed, as the envs could take all the room that there is."""
        if self._served is None:
            await self._placing.do(self._place)

    async def open(
        self, contract: EnvContract, lanes: int, options: SessionOptions, around: Surroundings
    ) -> Fitted:
        await self.place()
        assert self._served is not None
        fitted = await self._served.open(contract, lanes, options, around)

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
