"""The episodes of one task that are waiting for a lane."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Collection


class EpisodeQueue:
    """With N `shares`, episode i belongs to share i mod N, and only that share's lane plays it.

    Otherwise a lane with short episodes would play more of them, and weigh more in the result.
    """

    def __init__(self, count: int, saved: Collection[int] = (), shares: int = 1) -> None:
        self.shares = shares
        played = Counter(index % shares for index in saved if index < count)
        indices = [range(share, count, shares) for share in range(shares)]
        self._fresh = [itertools.filterfalse(saved.__contains__, one) for one in indices]
        self._again = [deque[tuple[int, int]]() for _ in indices]
        self._left = [len(one) - played[share] for share, one in enumerate(indices)]
        self._total = sum(self._left)

    def __len__(self) -> int:
        return self._total

    def left(self, share: int) -> int:
        return self._left[share]

    def take(self, share: int) -> tuple[int, int]:
        """The index of the next episode, and which attempt at it this is."""
        self._left[share] -= 1
        self._total -= 1
        return again.popleft() if (again := self._again[share]) else (next(self._fresh[share]), 1)

    def put_back(self, index: int, attempt: int) -> None:
        self._again[index % self.shares].append((index, attempt))
        self._left[index % self.shares] += 1
        self._total += 1
