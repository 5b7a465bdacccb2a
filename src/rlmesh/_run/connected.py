"""What a run needs of an env and a model once they are connected."""

from __future__ import annotations

from typing import Any, Protocol

from rlmesh._provenance import Provenance
from rlmesh._run.hooks import RunContext
from rlmesh._run.lane import Lane
from rlmesh._run.ports import Surroundings


class Connected(RunContext, Protocol):
    lanes: list[Lane]
    chunked: bool
    around: Surroundings

    def shown(self, value: Any) -> Any:
        """In the env's own framework."""

    async def provenance(self) -> Provenance:
        """Of both sides. From then on, a server that comes back as something else is refused."""
