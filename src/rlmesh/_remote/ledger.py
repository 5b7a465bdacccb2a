"""The server's account of a lane's episodes, which some clients go by instead of the flags."""

from __future__ import annotations

import time
from typing import Any

from rlmesh._remote.schema import env_pb


class Ledger:
    def __init__(self) -> None:
        self._open: Any = None
        self._cut_short: list[Any] = []
        self._steps, self._reward = 0, 0.0

    def _end(self, *, terminated: bool = False, truncated: bool = True) -> Any:
        record, self._open = self._open, None
        record.step_count, record.cumulative_reward = self._steps, self._reward
        record.terminated, record.truncated = terminated, truncated
        record.end_timestamp_ns = time.time_ns()
        return record

    def start(self, reset: Any) -> None:
        if self._open is not None:
            # Only the latest are kept, so that resets without a step cannot fill the memory.
            self._cut_short = [*self._cut_short[-99:], self._end()]
        self._steps, self._reward = 0, 0.0
        self._open = env_pb.EpisodeMetadata(
            episode_id=reset.episode_ids[0] if reset.episode_ids else "",
            seed=reset.seeds[0] if reset.seeds else None,
            start_timestamp_ns=time.time_ns(),
        )

    def step(self, reward: float, terminated: bool, truncated: bool, reply: Any) -> None:
        self._steps += 1
        self._reward += reward
        if self._cut_short:
            reply.completed_episodes.extend(self._cut_short)
            self._cut_short = []
        if (terminated or truncated) and self._open is not None:
            record = self._end(terminated=terminated, truncated=truncated)
            record.final_info.CopyFrom(reply.infos)
            reply.completed_episodes.append(record)

    def close(self, reply: Any) -> None:
        reply.final_episodes.extend(self._cut_short)
        if self._open is not None:
            reply.final_episodes.append(self._end())
