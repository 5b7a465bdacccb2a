"""The outcome of a run, and how it is shown."""

from __future__ import annotations

import html
from dataclasses import dataclass

from rlmesh.results.advisories import RunAdvisory
from rlmesh.results.episode import EpisodeResult
from rlmesh.results.telemetry import TelemetryRow, format_rows

_TABLE_COLUMNS = ("index", "seed", "steps", "reward", "terminated", "truncated", "success")
_TABLE_ROWS = 20


@dataclass(frozen=True, slots=True, repr=False)
class RunResult:
    """The finished episodes of a run, in order of index."""

    episodes: tuple[EpisodeResult, ...] = ()
    telemetry: tuple[TelemetryRow, ...] = ()
    advisories: tuple[RunAdvisory, ...] = ()
    """What could make these numbers mean something else than they seem to."""
    success_rule: str = "final"
    """"final", "any", or the name of the function that judged the episodes."""
    success_rule_declared: bool = True
    """False if nobody chose the rule and it is merely the default."""

    @property
    def num_episodes(self) -> int:
        return len(self.episodes)

    @property
    def total_steps(self) -> int:
        return sum(episode.steps for episode in self.episodes)

    @property
    def mean_reward(self) -> float:
        return sum(episode.reward for episode in self.episodes) / (len(self.episodes) or 1)

    @property
    def success_rate(self) -> float | None:
        """None if there are no episodes, or if any of them has no verdict."""
        count = self._count("success")
        return None if count is None else count / len(self.episodes)

    @property
    def success_is_ambiguous(self) -> bool:
        """Whether the rate depends on a choice of rule that nobody made."""
        return not self.success_rule_declared and any(
            episode.success_any != episode.success_final for episode in self.episodes
        )

    def format_telemetry(self) -> str:
        return format_rows(self.telemetry)

    def _count(self, flag: str) -> int | None:
        flags = [getattr(episode, flag) for episode in self.episodes]
        return None if not flags or None in flags else sum(flags)

    def _rate(self, flag: str, rule: str) -> str:
        count, total = self._count(flag), len(self.episodes)
        if count is not None:
            return f"{count / total:.1%} ({count}/{total}, rule: {rule})"
        missing = sum(getattr(episode, flag) is None for episode in self.episodes)
        return f"unknown (no success flag in {missing} of {total} episodes)"

    def _summary(self) -> list[tuple[str, str]]:
        lines = [
            ("episodes", f"{self.num_episodes} ({self.total_steps} steps)"),
            ("mean reward", f"{self.mean_reward:.6g}"),
            ("success", self._rate("success", self.success_rule)),
        ]
        if self.success_is_ambiguous:
            lines.append(("", self._rate("success_any", "any")))
        return lines + [("caution", note) for note in self.advisories if note.severity != "info"]

    def __str__(self) -> str:
        return "\n".join(f"{name:13}{printable(text)}" for name, text in self._summary())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cell: str, items: tuple[object, ...]) -> str:
            cells = "".join(f"<{cell}>{html.escape(str(item))}</{cell}>" for item in items)
            return f"<tr>{cells}</tr>"

        summary = "".join(row("td", line) for line in self._summary())
        episodes = row("th", _TABLE_COLUMNS) + "".join(
            row("td", tuple(getattr(episode, column) for column in _TABLE_COLUMNS))
            for episode in self.episodes[:_TABLE_ROWS]
        )
        hidden = self.num_episodes - _TABLE_ROWS
        more = f"<p>and {hidden} more</p>" if hidden > 0 else ""
        return f"<table>{summary}</table><table>{episodes}</table>{more}"


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
