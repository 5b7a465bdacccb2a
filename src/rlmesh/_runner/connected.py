"""What a run needs of an env and a model once they are connected."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from rlmesh._episode.lane import Lane
from rlmesh._episode.resources import TaskResources
from rlmesh._identity.provenance import Provenance
from rlmesh._identity.tree import Content
from rlmesh._watch.hooks import RunContext
from rlmesh.adapters import Image


class Connected(RunContext, Protocol):
    lanes: list[Lane]
    lanes_alike: bool
    """Whether an episode is known to come out the same on any lane."""
    chunked: bool
    resources: TaskResources

    @property
    def horizon(self) -> int | None:
        """How many actions of each chunk are played, if the model predicts chunks."""

    @property
    def quitting(self) -> bool:
        """Whether somebody has asked, from the viewer, for the run to end."""

    def model_images(self) -> Mapping[str, Image]:
        """The model's image inputs, by name."""

    def shown(self, value: Any) -> Any:
        """In the env's own framework."""

    async def provenance(self) -> Provenance:
        """Of both sides. From then on, a server that comes back as something else is refused."""

    async def contents(self, success_rule: object) -> dict[str, Content | None]:
        """Of "model", "env" and "success_rule", as they are now. A server may not tell its own."""
