"""Plays an episode one step at a time, and shows hooks as much of each as they have asked for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from rlmesh._data.values import Action, Observation, replace_leaves, snapshot
from rlmesh._episode.frames import NO_FRAMES, Frames
from rlmesh._episode.lane import EpisodeRules, Lane, Step
from rlmesh._runner.bound_task import BoundTask
from rlmesh._watch.hooks import HookCaller, Render, StepEvent
from rlmesh.adapters import ENV_METADATA_KEY, ReadItem
from rlmesh.adapters._resolve import paths_of_roles


class HookedSteps:
    """Gives one task's steps to its hooks."""

    def __init__(self, hooks: HookCaller, bound: BoundTask) -> None:
        self._hooks, self._bound, self._roles = hooks, bound, hooks.roles
        self._reads = hooks.roles != frozenset()
        self._watched: Frames | None = None if hooks.roles is None else NO_FRAMES
        self._hidden: dict[tuple[object, ...], None] = {}
        if hooks.roles:
            contract = bound.contract
            is_tagged = ENV_METADATA_KEY in contract.metadata
            paths = paths_of_roles(contract, hooks.roles) if is_tagged else set()
            self._watched = contract.frames & paths
            # On any env, so that a hook which reads more than it says cannot work on some only.
            self._hidden = dict.fromkeys(contract.frames - paths)

    def rules(self, rules: EpisodeRules) -> EpisodeRules:
        """Those rules, with what the hooks read."""
        return dataclasses.replace(rules, unwatched=not self._reads, watched_frames=self._watched)

    async def finish(
        self,
        lane: Lane,
        observation: Observation,
        index: int,
        action_takers: Sequence[Callable[[Action], object]] = (),
    ) -> Step:
        """As `lane.finish`, for the episode of that index. Each action goes to the takers too."""
        hooks = self._hooks
        while True:
            # Copied first: a policy may change its observation, and an env its action.
            shown = replace_leaves(observation, self._hidden) if self._hidden else observation
            seen = snapshot(shown) if self._reads else None
            action = await lane.predict(observation)
            for take in action_takers:
                take(action)
            sent = snapshot(action) if hooks.want_steps else None
            last = await lane.step(action)
            if hooks.want_steps:
                firing = hooks.fire("on_step", self._event(lane, index, seen, sent, last))
                await (lane.off_the_clock(firing) if hooks.films else firing)
            if lane.done:
                return last
            observation = last[0]

    def _event(
        self, lane: Lane, index: int, seen: Observation, sent: Action, last: Step
    ) -> StepEvent:
        bound, (_, reward, terminated, truncated, info) = self._bound, last
        assert lane.episode is not None
        return StepEvent(
            index,
            lane.episode.seed,
            lane.tally.steps - 1,
            bound.to_env_framework(seen),
            bound.to_env_framework(sent),
            reward,
            terminated,
            truncated,
            snapshot(info),
            *lane.tally.last_ms,
            functools.partial(self._read, seen),
            Render(lane.env) if self._roles is None and bound.contract.renders_rgb else None,
        )

    def _read(self, observation: Observation, item: ReadItem) -> object:
        role = item if isinstance(item, str) else item.role
        if self._roles is not None and role not in self._roles:
            said = f"only {', '.join(sorted(self._roles))}" if self._roles else "nothing"
            raise ValueError(
                f"cannot read {role!r}, as the hooks have said that they read {said}; add it to "
                "needed_roles"
            )
        return self._bound.read(observation, item)
