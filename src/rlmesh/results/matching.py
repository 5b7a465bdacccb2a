"""Lines up two runs' episodes, and reads their successes or rewards."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from rlmesh.results.episode import EpisodeResult, counted_mask, distinct, ended_by_itself
from rlmesh.results.intervals import Sample, mean_of
from rlmesh.results.run import RunResult

Episodes = Sequence[EpisodeResult]
EpisodePair = tuple[EpisodeResult, EpisodeResult]


@dataclass(frozen=True, slots=True)
class Outcomes:
    """One task's successes or rewards on each side and, if they are paired, A's less B's."""

    a: Sample
    b: Sample
    gaps: Sample | None

    @property
    def difference(self) -> float:
        return mean_of(self.a) - mean_of(self.b)


@dataclass(frozen=True, slots=True)
class Side:
    """One run's part in a comparison."""

    compared: Episodes
    """The episodes that are compared, errored ones included. If paired, the sides line up."""
    unpaired: Episodes
    """The episodes of paired runs that have no partner."""
    unseen: int
    """How many never showed a first observation, so that their partners are unknown."""


@dataclass(frozen=True, slots=True)
class Matched:
    """The episodes of two runs of one task, lined up in pairs if they can be."""

    a: Side
    b: Side
    paired: bool
    note: str | None

    @property
    def _unseen(self) -> tuple[int, int, int]:
        """How many pairs the unseen episodes could still form.

        These are A's with B's unpaired ones, B's with A's unpaired ones, and A's with B's.
        """
        a, b = self.a, self.b
        ours, theirs = min(a.unseen, len(b.unpaired)), min(b.unseen, len(a.unpaired))
        return ours, theirs, min(a.unseen - ours, b.unseen - theirs)

    @property
    def num_unknown(self) -> int:
        """How many episodes that would be compared have no ending of their own."""
        ours, theirs, both = self._unseen
        unseen = ours + theirs + 2 * both if self.paired else self.a.unseen + self.b.unseen
        return unseen + sum(not ended_by_itself(x) for x in (*self.a.compared, *self.b.compared))

    def outcomes(self, metric: str, *, once: bool, assume: float | None = None) -> Outcomes:
        """Read each side's "success" or "reward". With `once`, repeats count once.

        Errored episodes are left out, unless we `assume` a success (1) or a failure (0) for each of
        A's episodes that has no ending of its own, and the opposite for B's.
        """

        def read(episodes: Iterable[EpisodeResult], assumed: float | None) -> list[float]:
            return [
                float(getattr(one, metric)) if assumed is None or ended_by_itself(one) else assumed
                for one in episodes
            ]

        opposite = None if assume is None else 1 - assume
        first, second = self._counted(once=once, errored=assume is not None)
        ours, theirs = read(first, assume), read(second, opposite)
        if not self.paired:
            a, b = Counter(ours), Counter(theirs)
            if assume is not None:
                a += Counter({assume: self.a.unseen})
                b += Counter({1 - assume: self.b.unseen})
            return Outcomes(a, b, None)
        pairs = Counter(zip(ours, theirs, strict=True))
        if assume is not None:  # unseen episodes meet the partners that widen the gap the most
            with_b, with_a, both = self._unseen
            unpaired_a = sorted(read(self.a.unpaired, assume), reverse=bool(assume))
            unpaired_b = sorted(read(self.b.unpaired, opposite), reverse=not assume)
            pairs.update((assume, other) for other in unpaired_b[:with_b])
            pairs.update((one, 1 - assume) for one in unpaired_a[:with_a])
            pairs += Counter({(assume, 1 - assume): both})
        a, b, gaps = Counter[float](), Counter[float](), Counter[float]()
        for (one, other), times in pairs.items():
            a[one] += times
            b[other] += times
            gaps[one - other] += times
        return Outcomes(a, b, gaps)

    def _counted(self, *, once: bool, errored: bool) -> tuple[Episodes, Episodes]:
        """Each side's episodes, less the repeats with `once`, and less errors unless `errored`."""
        a, b = self.a.compared, self.b.compared
        if not self.paired:
            a, b = ([one for one in side if errored or one.error is None] for side in (a, b))
            return (distinct(a), distinct(b)) if once else (a, b)
        kept = [errored or x.error is y.error is None for x, y in zip(a, b, strict=True)]
        a, b = list(compress(a, kept)), list(compress(b, kept))
        if once:  # a pair is a copy only if both of its episodes are
            kept = list(map(operator.or_, counted_mask(a), counted_mask(b)))
            return list(compress(a, kept)), list(compress(b, kept))
        return a, b


def _pair_by(
    a: Episodes, b: Episodes, key: Callable[[EpisodeResult], Hashable]
) -> tuple[list[EpisodePair], Episodes, Episodes]:
    """The pairs with equal keys, in order where there are several, and the rest of each side."""
    waiting: dict[Hashable, list[EpisodeResult]] = {}
    for other in reversed(b):
        waiting.setdefault(key(other), []).append(other)
    pairs, rest = [], []
    for one in a:
        if (start := key(one)) != (None, None, None) and (partners := waiting.get(start)):
            pairs.append((one, partners.pop()))
        else:
            rest.append(one)
    paired = {id(other) for _, other in pairs}
    return pairs, rest, [other for other in b if id(other) not in paired]


def _trials_may_be_unused(run: RunResult) -> bool:
    """Older saved runs list a trial for each episode, in order, even if the env took none."""
    base = run.identity.get("trial_index_base", 0)
    return all(episode.trial == base + episode.index for episode in run.episodes)


def _begun(run: RunResult) -> list[EpisodeResult]:
    """The episodes that got as far as a first observation."""
    return [one for one in run.episodes if one.error is None or one.start_digest is not None]


def match(a: RunResult, b: RunResult) -> Matched:
    """Line up two runs of one task.

    Episodes are paired by what the envs were given and showed, unless that leaves out most of the
    shorter run. A seed or a trial that only one run lists says nothing about whether two episodes
    are alike.
    """
    runs, begun = (a, b), (_begun(a), _begun(b))
    seeded = all(any(one.seed is not None for one in side) for side in begun)
    in_trials = all(any(one.trial is not None for one in side) for side in begun)

    def start(one: EpisodeResult, trial: bool = in_trials, shown: bool = True) -> Hashable:
        given = one.seed if seeded else None, one.trial if trial else None
        return *given, one.start_digest if shown else None

    pairs, unpaired_a, unpaired_b = _pair_by(*begun, start)
    if in_trials and all(map(_trials_may_be_unused, runs)):
        in_trials = False
        more, unpaired_a, unpaired_b = _pair_by(
            unpaired_a, unpaired_b, lambda one: start(one, trial=False)
        )
        pairs += more
    unlike = _pair_by(
        unpaired_a, unpaired_b, lambda one: start(one, in_trials and not seeded, False)
    )[0]
    why = (
        f"{len(unlike)} episodes that were given the same {'seed' if seeded else 'trial'} began "
        "differently, so the env ignores its seed, had other trials, or is not the same"
        if unlike
        else "the runs' seeds or trials differ"
        if seeded or in_trials
        else "they began differently, and an env was given no seed"
    )
    unseen = [
        run.num_missing + run.num_episodes - len(side)
        for run, side in zip(runs, begun, strict=True)
    ]
    scored = sum(one.error is None and other.error is None for one, other in pairs)
    if not scored or 2 * scored < min(len(run.scored) for run in runs):
        sides = Side(begun[0], (), unseen[0]), Side(begun[1], (), unseen[1])
        if 2 * len(pairs) >= min(map(len, begun)):
            why = "most pairs have an error on one side"
        return Matched(*sides, False, f"the episodes cannot be paired: {why}")
    note = None
    if unpaired_a or unpaired_b:
        left = f"{len(unpaired_a)} episodes of A and {len(unpaired_b)} of B"
        note = f"{left} have no partner and are left out" + f": {why}" * bool(unlike)
    ours, theirs = [one for one, _ in pairs], [other for _, other in pairs]
    return Matched(
        Side(ours, unpaired_a, unseen[0]), Side(theirs, unpaired_b, unseen[1]), True, note
    )
