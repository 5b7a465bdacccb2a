"""Tells whether a saved run may be resumed: by identity, by content, and by a replayed episode."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rlmesh._data.frameworks import to_numpy
from rlmesh._data.values import Action, digest, value_leaves
from rlmesh._episode.lane import EpisodeRules, Lane
from rlmesh._identity.provenance import Facts, brief, differences
from rlmesh._identity.tree import Content, Node, changes, digest_of, hard_part
from rlmesh._origin import module_name
from rlmesh._rlmesh import Cancelled, RetryableError
from rlmesh._secrets import redact
from rlmesh.results import EpisodeResult
from rlmesh.results.store import Header

if TYPE_CHECKING:
    from rlmesh.results.store import FirstAction

DEFAULT_SEEDS = "from base 0"
# These stand in for content where one of the two runs has none that can be compared.
_STAND_INS = {"source_digest", "success_rule_digest", "size", "modified_ns"}
# Each is a share of the action's largest element.
_FLOAT_SLACK, _BATCH_SLACK = 1e-4, 1 / 64
# A random policy often plays a short episode the same way twice, so those are played more often.
_MOST_PLAYS, _ENOUGH_STEPS, _ENOUGH_SECONDS = 64, 2000, 3.0
_MOST_NUMBERS = 4096


def comparable(saved: Content | None, now: Content | None) -> bool:
    """Whether both contents are known, and of one Python version, as bytecode differs by that."""
    return saved is not None and now is not None and saved.python == now.python


def identity_differences(
    header: Header, identity: Facts, contents: Mapping[str, Content]
) -> Iterator[str]:
    """A sentence for each field of `identity` that is not as the saved run has it.

    `contents` are those of the sides that can be compared, which makes some fields redundant.
    """
    saved = redact({name: header.identity.get(name) for name in identity})
    if header.version == 1:
        identity = _as_in_version_1(saved, identity)
    for path, before, after in differences(saved, identity):
        side, name = path.partition(".")[0].removesuffix("_digest"), path.rpartition(".")[2]
        argument = path.partition(".parameters.")[2].partition(".")[0] or name
        if side in contents and (
            name in _STAND_INS or _is_changing(argument, header.content[side])
        ):
            continue
        yield f"{path} was {brief(before)} and is now {brief(after)}"


def _is_changing(name: str, content: Content) -> bool:
    """An argument that an object keeps under its own name may be state that episodes change."""
    return any(name == part.lstrip("_") for path in content.changing for part in path.split("."))


def _as_in_version_1(saved: Any, now: Any, name: str = "") -> Any:
    """That version had fewer fields, no seeds by default, and rlmesh's private module names."""
    if name == "seeds" and (saved, now) == (None, DEFAULT_SEEDS):
        return None
    if isinstance(saved, str) and module_name(saved) == now:
        return saved
    if isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        return [*map(_as_in_version_1, saved, now)]
    if not (isinstance(saved, Mapping) and isinstance(now, Mapping)):
        return now
    kept = (key for key in now if key in saved or name == "wrappers")
    return {key: _as_in_version_1(saved.get(key), now[key], key) for key in kept}


def _lanes(node: Node, path: str = "") -> dict[str, Node]:
    """The envs of a vector env or of a server's list, by path, within any wrappers."""
    for name in ("envs", "object", "env", "venv") if isinstance(node, dict) else ():
        if isinstance(inner := node.get(name), dict):  # type: ignore[union-attr]
            below = f"{path}.{name}".lstrip(".")
            if name != "envs":
                return _lanes(inner, below)
            return {f"{below}.{place}": lane for place, lane in inner.items() if place}
    return {}


def _lanes_are_alike(tree: Node, ignored: set[str]) -> bool:
    """Whether all the envs inside a vector env are the same, apart from their changing state."""
    lanes = _lanes(tree)
    state = {name.removeprefix(lane) for lane in lanes for name in ignored if name.startswith(lane)}
    state = {name.lstrip(".") for name in state}
    first = next(iter(lanes.values()), None)
    return not any(any(changes(first, lane, state)) for lane in lanes.values())


def content_differences(
    side: str, saved: Content, now: Content, *, soft: bool, upgraded: bool
) -> Iterator[str]:
    """A sentence for each part of one side, such as "model", that is not as it was saved.

    It gives either the differences that make it another thing or, with `soft`, those that may not.
    `upgraded` says that some package has another version, so its objects may have other attributes.
    """
    ignored = {*saved.changing, *now.changing}
    if all(_lanes_are_alike(one.tree, ignored) for one in (saved, now)):  # so any number will do
        ignored |= {path for one in (saved, now) for path in list(_lanes(one.tree))[1:]}
    growing = {path.rpartition(".[")[0] for path in ignored if path.endswith("]")}
    # A model's changing parts should at least begin as they once have, but it may have been used.
    if soft and side == "model" and digest_of(now.tree) not in saved.states:
        ignored = set()
    state = {*saved.changing, *now.changing}
    for path, before, after in changes(saved.tree, now.tree, ignored):
        in_cache = path.rpartition(".[")[0] in growing - {""}
        entry = None in (before, after) and (in_cache or upgraded)
        marked = hard_part(before) == hard_part(after)
        if soft == (marked or entry or path in state):
            name = f"the {side.replace('_', ' ')}'s {path.replace('.[', '[')}"
            if before is None or after is None:
                yield f"{name} is {'new' if before is None else 'gone'}"
            elif before[0] in "#(~" or after[0] in "#(~":
                yield f"{name} has changed"
            else:
                yield f"{name} was {before} and is now {after}"


def numbers_of(action: Action) -> list[Any]:
    """An action as a flat list, in which whatever is not a finite number is text."""
    items: list[Any] = []
    for _, leaf in sorted(value_leaves(to_numpy(action)), key=lambda item: repr(item[0])):
        numeric = np.asarray(leaf).dtype.kind in "biuf"
        items += np.ravel(leaf)[:_MOST_NUMBERS].tolist() if numeric else [digest(leaf)]
    return [x if not isinstance(x, float) or np.isfinite(x) else str(x) for x in items]


def _agree(one: list[Any], other: list[Any], slack: float) -> bool:
    scale = max((abs(x) for x in one if isinstance(x, float)), default=0.0)
    return len(one) == len(other) and all(
        x == y or (isinstance(x, float) and not isinstance(y, str) and abs(x - y) <= slack * scale)
        for x, y in zip(one, other, strict=True)
    )


@dataclass(slots=True)
class Trace:
    """How one episode began, and what the model did in it."""

    start_digest: str | None
    first_action: list[Any] | None = None
    actions_digest: str = ""

    def add(self, action: Action) -> None:
        if self.first_action is None:
            self.first_action = numbers_of(action)
        self.actions_digest = digest((self.actions_digest, to_numpy(action)))


@dataclass(frozen=True, slots=True)
class _Outcome:
    """What came of playing an episode again, in a form that can be compared."""

    trace: Trace
    steps: int
    reward: str  # as text, so that NaN equals NaN
    succeeded: bool | None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplayVerdict:
    """What a replay has shown. With neither field, the episode came out as it was saved."""

    difference: str | None = None
    """How the episode now differs, every time that it is played."""
    doubt: str | None = None
    """Why playing it again cannot tell."""


class Replay:
    """Plays one saved episode again, to see whether the model and the env still do the same."""

    def __init__(
        self, lane: Lane, rules: EpisodeRules, trial: int, saved: EpisodeResult, kept: FirstAction
    ) -> None:
        """`lane` is one that no hook or viewer watches."""
        self._lane, self._rules, self._trial = lane, rules, trial
        self._saved, self._kept = saved, kept

    async def check(self, seed: int | None, *, once_is_enough: bool) -> ReplayVerdict:
        """Play it until that is clear. Unless `once_is_enough`, a match must also repeat."""
        if not self._lane.env.contract.resets_lanes:
            return ReplayVerdict(doubt="this vector env cannot start an episode again")
        try:
            began, first = time.monotonic(), await self._play(seed)
            difference = self._difference(first)
            for plays in range(1, 1 if once_is_enough and not difference else _MOST_PLAYS):
                enough = plays * first.steps > _ENOUGH_STEPS
                if plays > 1 and (enough or time.monotonic() - began > _ENOUGH_SECONDS):
                    break
                if await self._play(seed) != first:
                    return ReplayVerdict(doubt="the policy or the env is random beyond its seed")
        except (RetryableError, Cancelled):
            raise
        except Exception as error:
            return ReplayVerdict(doubt=f"episode {self._saved.index} now fails with {error!r}")
        doubt = difference and self._harmless_cause(first.trace)
        return ReplayVerdict(doubt=doubt) if doubt else ReplayVerdict(difference=difference)

    async def _play(self, seed: int | None) -> _Outcome:
        lane = self._lane
        try:
            observation, _ = await lane.reset(seed, self._trial, self._rules)
            trace = Trace(lane.start_digest(observation))
            while not lane.done:
                trace.add(action := await lane.predict(observation))
                observation, *_ = await lane.step(action)
        except Exception:
            await lane.end()
            raise
        await lane.end()
        return _Outcome(trace, lane.tally.steps, repr(lane.tally.reward), lane.tally.success_any)

    def _difference(self, now: _Outcome) -> str | None:
        saved, kept, trace = self._saved, self._kept, now.trace
        name, action = f"episode {saved.index}", trace.first_action or []
        if trace.start_digest != kept.start_digest:
            return f"the env now begins {name} with another observation"
        if not _agree(kept.action, action, _FLOAT_SLACK):
            return (
                f"the model's first action in {name} was {kept.action[:8]} and is now {action[:8]}"
            )
        same_reward = now.reward == repr(saved.reward) or math.isclose(
            float(now.reward), saved.reward, rel_tol=_FLOAT_SLACK
        )
        if not same_reward or (now.steps, now.succeeded) != (saved.steps, saved.success_any):
            return (
                f"{name} had {saved.steps} steps, reward {saved.reward:.6g} and success flag "
                f"{saved.success_any}, and now has {now.steps}, {float(now.reward):.6g} and "
                f"{now.succeeded}"
            )
        exact = kept.actions_digest is not None and not self._may_round(action)
        if exact and trace.actions_digest != kept.actions_digest:
            return f"the model now takes other actions in {name}"
        return None

    def _may_round(self, action: list[Any]) -> bool:
        """Whether the model's sums may be rounded otherwise than they were."""
        kept = self._kept
        slack = _BATCH_SLACK if kept.batched else _FLOAT_SLACK
        return (kept.batched or action != kept.action) and _agree(kept.action, action, slack)

    def _harmless_cause(self, trace: Trace) -> str | None:
        """Why the episode could differ although nothing has changed, if it could."""
        contract = self._lane.env.contract
        if trace.start_digest != self._kept.start_digest:
            cameras = contract.frames
            return "the env's frames differ, as they do on another renderer" if cameras else None
        if self._may_round(trace.first_action or []):
            return "the episode differs, as rounding in a batch or on another device can make it"
        return None
