"""The server's account of each lane's episodes, which some clients go by instead of the flags."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rlmesh._core.wire import Writer
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Info
from rlmesh._envs.autoreset import DISABLED, NEXT_STEP
from rlmesh._envs.vector import info_of, split_ending
from rlmesh._remote.wire.messages import Fields


class EpisodeTracker:
    """Writes an EpisodeMetadata record of each episode, for a client that is not rlmesh's own."""

    def __init__(self, contract: EnvContract) -> None:
        self._mode = contract.autoreset_mode
        self._open: dict[int, Fields] = {}
        # Only the latest are kept, so that resets without a step cannot fill the memory.
        self._ended = [deque[Fields](maxlen=100) for _ in range(contract.num_envs)]

    def _end(self, lane: int, **ending: object) -> None:
        if record := self._open.pop(lane, None):
            self._ended[lane].append(record | ending | {"end_timestamp_ns": time.time_ns()})

    def _start(self, lane: int, ids: Sequence[str], row: int, seed: int | None) -> None:
        self._end(lane, truncated=True)
        self._open[lane] = {
            "episode_id": ids[row] if row < len(ids) else "",
            "seed": seed if seed is not None and -(2**63) <= seed < 2**63 else None,
            "env_index": lane,
            "step_count": 0,
            "cumulative_reward": 0.0,
            "start_timestamp_ns": time.time_ns(),
        }

    def start(
        self,
        lanes: Sequence[int],
        ids: Sequence[str],
        seeds: list[int | None],
        mask: NDArray[np.bool_],
    ) -> None:
        """Note a reset of those of the lanes that `mask` picks. It cuts their episodes short."""
        for row, lane in enumerate(lanes):
            if mask[row]:
                self._start(lane, ids, row, seeds[row])

    def step(
        self,
        lanes: Sequence[int],
        ids: Sequence[str],
        reply: Fields,
        infos: Info,
        encode: Callable[[Info], Writer],
    ) -> list[Fields]:
        """Note a step. Returns the episodes that have ended on these lanes since their last."""
        for row, lane in enumerate(lanes):
            if lane not in self._open:
                if self._mode != DISABLED:
                    self._start(lane, ids, row, None)
                if self._mode in (DISABLED, NEXT_STEP):  # this step belongs to no episode
                    continue
            self._open[lane]["step_count"] += 1
            self._open[lane]["cumulative_reward"] += reply["rewards"][row]
            flags = {flag: reply[f"{flag}_mask"][row] for flag in ("terminated", "truncated")}
            if any(flags.values()):
                info = infos or {}
                if len(lanes) > 1:
                    info = split_ending(None, info_of(info, row, len(lanes)))[1]
                self._end(lane, **flags, final_info=encode(info))
        return self._take(lanes)

    def _take(self, lanes: Sequence[int]) -> list[Fields]:
        ended = (self._ended[lane] for lane in lanes)
        return [records.popleft() for records in ended for _ in range(len(records))]

    def close(self) -> list[Fields]:
        """Cut every open episode short. Returns all that have not yet been reported."""
        for lane in list(self._open):
            self._end(lane, truncated=True)
        return self._take(range(len(self._ended)))
