"""Recognises the model of a saved run by its first action, as weights can change unseen."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rlmesh._frameworks import to_numpy
from rlmesh._run.lane import Lane, Rules
from rlmesh._values import digest, snapshot, value_leaves

if TYPE_CHECKING:
    from rlmesh.results.store import FirstAction

# Each is a share of the action's largest element.
_FLOAT_SLACK, _BATCH_SLACK = 1e-4, 1 / 64
# A policy that samples from a few choices often gives one twice, so a refusal takes more proof.
_ASKS_BEFORE_REFUSING = 64
_MOST_NUMBERS = 4096


def numbers_of(action: Any) -> list[Any]:
    """An action as a flat list. What is not a finite number is text."""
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


async def probe(
    lane: Lane, kept: FirstAction, seed: int | None, trial: int, refusal: Callable[[str], Exception]
) -> str | None:
    """Raises if the model is another. Returns why that cannot be told, if it cannot."""
    if not lane.env.contract.resets_lanes:
        return "this vector env cannot start an episode again"
    observation, _ = await lane.reset(seed, trial, Rules())
    if digest(observation) != kept.start_digest:
        return f"the env did not start episode {kept.episode} as it did before"

    async def ask() -> list[Any]:
        await lane.forget()
        return numbers_of(await lane.predict(snapshot(observation)))

    first = await ask()
    known = _agree(kept.action, first, _FLOAT_SLACK)
    for _ in range(1 if known else _ASKS_BEFORE_REFUSING - 1):
        if not _agree(first, await ask(), _FLOAT_SLACK):
            return "the policy is random"
    if known:
        return None
    if kept.batched and _agree(kept.action, first, _BATCH_SLACK):
        return "its first action differs, but by no more than batching in half precision can do"
    raise refusal(
        f"the model's first action in episode {kept.episode} was "
        f"{kept.action[:8]} and is now {first[:8]}"
    )
