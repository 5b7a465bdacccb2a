"""The interfaces through which a lane reaches an env and a model, whether local or served.

A port declares what it can do. Each optional ability has a default here that does nothing.
"""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Action, Info, Observation
from rlmesh._episode.frames import NO_FRAMES, Frames, Reads
from rlmesh._episode.resources import Capacity
from rlmesh.adapters._projection import ObservationProjection

Start = tuple[Observation, Info]
"""What Gymnasium's `reset` returns."""
Transition = tuple[Observation, Any, Any, Any, Info]
"""What Gymnasium's `step` returns. A vector env's reward and flags are arrays."""
ResetOptions = dict[str, Any] | None

SHARED_ENV = (
    "another session has reset this env in the middle of the episode; give each its own env, or "
    "pass a factory"
)


def uuid7() -> str:
    """A unique id that sorts by its time of making."""
    noise = os.urandom(10).hex()
    stamp = f"{time.time_ns() // 1_000_000:012x}"
    variant = "89ab"[int(noise[3], 16) % 4]
    return f"{stamp[:8]}-{stamp[8:]}-7{noise[:3]}-{variant}{noise[4:7]}-{noise[7:19]}"


@dataclass(slots=True, eq=False)
class Episode:
    """The episode in progress. Its lane shares this with both ports, and keeps it up to date."""

    seed: int | None = None
    id: str = field(default_factory=uuid7)
    info: Info = field(default_factory=dict)
    """That of the latest reset or step."""
    projected: bool = False
    """Whether a server sends only what the model reads of each observation."""
    start_digest: str | None = None
    """If it is projected, the server's digest of the first observation as the env gave it."""
    prefetches: bool = False
    """Whether `infer_ahead` may follow an `infer` of the same step."""
    keeps_observations: bool = True
    """Whether the model may hold on to an observation after the env's next step."""
    unread: Frames = NO_FRAMES
    """The frames of the coming step that nobody will read, if its env can skip any."""
    worked: float | None = None
    """If not None, the ports add the seconds that they spend on it, as against on other lanes."""

    def add_work(self, seconds: float) -> None:
        if self.worked is not None:
            self.worked += seconds


class Port:
    """What the ports of envs and of models have in common."""

    async def reconnect(self) -> None:
        """Connect again if this port had a connection, and has lost it."""


class EnvPort(Port, ABC):
    """One env, or one lane of a vector env, as a lane steps it."""

    contract: EnvContract
    is_thread_bound = False
    """Whether every call must be made on the caller's own thread."""
    can_project = False
    """Whether it is worth calling `use_projection`."""
    can_step_ahead = False
    """Whether it is worth calling `plan`."""

    @abstractmethod
    async def reset(self, episode: Episode, options: ResetOptions) -> Start: ...

    @abstractmethod
    async def step(self, action: Action) -> Transition: ...

    @abstractmethod
    async def render(self) -> object: ...

    def step_eagerly(self, action: Action) -> Transition | Awaitable[Transition]:
        """As `step`, but a port that need not wait may give its result, which is faster."""
        return self.step(action)

    async def use_projection(self, projection: ObservationProjection) -> bool:
        """Offer to take observations cut down in this way. Returns whether the env agrees."""
        return False

    @property
    def wants_plan(self) -> bool:
        """Whether the next `step` needs a round trip, in which more actions could be played."""
        return False

    def plan(
        self,
        actions: list[Action],
        unread: list[Frames],
        *,
        every_observation: bool,
        stop_on_success: bool,
    ) -> None:
        """Say which actions will follow the next step's, so that a server can play them at once.

        `unread` is empty, or has the unread frames of each. Without `every_observation`, the
        observations between them may be None.
        """

    async def explain(self, error: Exception) -> None:
        """Add to an episode's error what is known of its cause, such as how a worker died."""


class VectorEnvPort(Port, ABC):
    """All the lanes of a vector env at once, with Gymnasium's vector calls."""

    contract: EnvContract

    @abstractmethod
    async def reset_batch(
        self, seed: int | list[int | None] | None, options: ResetOptions
    ) -> Start: ...

    @abstractmethod
    async def step(self, action: Action) -> Transition: ...

    @abstractmethod
    async def render(self, lane: int = 0) -> object: ...


class ModelPort(Port, ABC):
    """One lane's use of a model. It has one episode at a time."""

    capacity: Capacity
    """Shared by the lanes that use the same instance of the model."""
    sees_every_step = False
    """Whether `observe` looks at its observation, as it does to stack frames."""
    adapts_actions = False
    """Whether `adapt_action` does anything."""
    batches = False
    """Whether its predictions may be computed with other lanes', and so be rounded otherwise."""
    keeps_observations = False
    """Whether the user's code gets the env's own arrays, and not something made from them."""
    chunk_length: int | None = None
    """How many actions each prediction gives, if that never varies."""

    @property
    def reads(self) -> Reads:
        """What it may read of the observations. By default that is all that it is given."""
        return {(): None if self.sees_every_step else (0,)}

    @property
    def projection(self) -> ObservationProjection | None:
        """What it reads of an observation, if that is much less than the whole."""
        return None

    @abstractmethod
    async def begin_episode(self, episode: Episode) -> None: ...

    @abstractmethod
    async def infer(self, observation: Observation) -> list[Action]:
        """The actions to play from this step on, before they are adapted. There is at least one."""

    def infer_eagerly(self, observation: Observation) -> list[Action] | Awaitable[list[Action]]:
        """As `infer`, but a port that need not wait may give the actions at once."""
        return self.infer(observation)

    async def infer_ahead(self, observation: Observation, *, seen: bool) -> Awaitable[list[Action]]:
        """Start `infer` in the background. `seen` says that it has had this very step already.

        Only a port that gives chunks is asked to.
        """
        raise NotImplementedError

    def observe(self, observation: Observation) -> None:
        """Note a step that is played from an earlier chunk, without inferring."""

    def adapt_action(self, action: Action) -> Action:
        """Turn the action that is about to be played into the env's form."""
        return action

    def preview_action(self, action: Action) -> Action:
        """As `adapt_action`, for an action that is not being played yet."""
        return action

    def episode_done(self) -> None:
        """The last step has been played, so another episode may have the model at once."""

    async def end_episode(self) -> None:
        """Called once for each episode that was begun, however it ended."""
