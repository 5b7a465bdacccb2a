"""The server's account of a lane's episodes, which some clients go by instead of the flags."""

from __future__ import annotations

import time
from typing import Any

Record = dict[str, Any]


class Ledger:
    def __init__(self, lane: int) -> None:
        self._lane = lane
        self._open: Record | None = None
        self._ended: list[Record] = []
        self._steps, self._reward = 0, 0.0

    def _end(self, terminated: bool = False, truncated: bool = True, info: Any = None) -> None:
        if self._open is not None:
            totals = {"step_count": self._steps, "cumulative_reward": self._reward}
            ending = {"terminated": terminated, "truncated": truncated, "final_info": info}
            record = self._open | totals | ending | {"end_timestamp_ns": time.time_ns()}
            # Only the latest are kept, so that resets without a step cannot fill the memory.
            self._open, self._ended = None, [*self._ended[-99:], record]

    def start(self, episode_id: str, seed: int | None) -> None:
        self._end()
        self._steps, self._reward = 0, 0.0
        self._open = {
            "episode_id": episode_id,
            "seed": seed,
            "env_index": self._lane,
            "start_timestamp_ns": time.time_ns(),
        }

    def step(self, reward: float, terminated: bool, truncated: bool, info: Any) -> list[Record]:
        """Returns the episodes that have ended since the last step. `info` is encoded."""
        self._steps += 1
        self._reward += reward
        if terminated or truncated:
            self._end(terminated, truncated, info)
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> list[Record]:
        self._end()
        return self._ended
