"""The two seams of a lane. Local and served envs and models all sit behind them."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from rlmesh._data.contract import EnvContract
from rlmesh._episode.resources import Capacity
from rlmesh.adapters._projection import ObservationProjection

SHARED_ENV = (
    "another session has reset this env in the middle of the episode; give each its own env, or "
    "pass a factory"
)
Transition = tuple[Any, Any, Any, Any, dict[str, Any]]
Start = tuple[Any, dict[str, Any]]


def uuid7() -> str:
    """A unique id that sorts by its time of making."""
    noise = os.urandom(10).hex()
    stamp = f"{time.time_ns() // 1_000_000:012x}"
    variant = "89ab"[int(noise[3], 16) % 4]
    return f"{stamp[:8]}-{stamp[8:]}-7{noise[:3]}-{variant}{noise[4:7]}-{noise[7:19]}"


@dataclass(slots=True, eq=False)
class Episode:
    """What the env and the model may know about the episode in progress."""

    seed: int | None = None
    id: str = field(default_factory=uuid7)
    info: dict[str, Any] = field(default_factory=dict)
    projected: bool = False
    """Whether its observations come through the model's view, and not as the env gave them."""
    start_digest: str | None = None
    """If it is viewed, the server's digest of the first observation as the env gave it."""
    prefetches: bool = False
    """Whether `infer_ahead` may follow an `infer` of the same step."""
    keeps_observations: bool = True
    """Whether the model may hold on to an observation after the env's next step."""
    worked: float | None = None
    """If not None, the ports add the seconds that they spend on it, as against on other lanes."""

    def add_work(self, seconds: float) -> None:
        if self.worked is not None:
            self.worked += seconds


class EnvPort(Protocol):
    """One lane of an env."""

    @property
    def contract(self) -> EnvContract: ...

    async def reset(
        self, episode: Episode, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]: ...

    async def step(self, action: Any) -> Transition: ...

    async def render(self) -> Any: ...


@runtime_checkable
class DistantEnv(Protocol):
    """A lane that can save on what crosses to it, in a run where nobody else sees its steps."""

    async def use_projection(self, view: ObservationProjection) -> bool:
        """Returns whether episodes that are `projected` can be had."""

    @property
    def steps_ahead(self) -> bool:
        """Whether the next `step` needs a round trip, which could play more actions."""

    def plan(self, actions: list[Any], *, every_observation: bool, stop_on_success: bool) -> None:
        """These will follow the next step's. Unless asked for, their observations may be None."""


@runtime_checkable
class Served(Protocol):
    """A port, of either kind, whose connection can be lost."""

    async def reconnect(self) -> None:
        """Dial again if need be."""


class ModelPort(Protocol):
    """One lane's use of a model. Its actions are raw until they have been through `ready`."""

    sees_every_step: bool
    """Whether `observe` looks at its observation."""
    adapts_actions: bool
    """Whether `ready` does anything."""
    capacity: Capacity
    """Shared by the lanes that use the same instance of the model."""
    batches: bool
    """Whether its predictions may be computed with other lanes', and so be rounded otherwise."""
    keeps_observations: bool
    """Whether the user's code gets the env's own arrays, and not something made from them."""

    @property
    def view(self) -> ObservationProjection | None:
        """What it reads of an observation, if that is much less than the whole."""

    async def begin(self, episode: Episode) -> None: ...

    async def infer(self, observation: Any) -> list[Any]:
        """The actions to play from this step on: at least one, and at most the horizon."""

    async def infer_ahead(self, observation: Any, *, seen: bool) -> Awaitable[list[Any]]:
        """Start `infer` in the background. `seen`: it has had this very step already."""

    def observe(self, observation: Any) -> None:
        """Note a step that is played without inferring."""

    def ready(self, action: Any) -> Any: ...

    def preview(self, action: Any) -> Any:
        """As `ready`, for an action that is not being played yet."""

    def rest(self) -> None:
        """The episode is done, so another may have the model, if they take turns."""

    async def end(self) -> None: ...


class VectorEnvPort(Protocol):
    """Gymnasium's vector calls."""

    @property
    def contract(self) -> EnvContract: ...

    async def reset_batch(self, seed: Any, options: dict[str, Any] | None) -> Start: ...

    async def step(self, action: Any) -> Transition: ...

    async def render(self, lane: int = 0) -> Any: ...
