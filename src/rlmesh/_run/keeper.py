"""Keeps one evaluation in its folder, and makes sure that a resumed one is the same."""

from __future__ import annotations

import datetime
import os
from typing import Any

import msgspec

from rlmesh._provenance import Facts, Provenance
from rlmesh._run.lane import Lane
from rlmesh._run.options import PlayOptions
from rlmesh._run.probe import numbers_of, probe
from rlmesh._run.scorecard import CUT_SHORT
from rlmesh.results import EpisodeResult, RunResult
from rlmesh.results.advisories import Advisories
from rlmesh.results.differences import brief, differences
from rlmesh.results.journal import Journal
from rlmesh.results.store import FirstAction, Header


def _as_saved(facts: Facts) -> Facts:
    return msgspec.json.decode(msgspec.json.encode(facts), type=dict[str, Any])


class Keeper:
    def __init__(
        self,
        out: str | os.PathLike[str],
        options: PlayOptions,
        advisories: Advisories,
        *,
        lock: bool,
    ) -> None:
        self._options, self._advisories, self._told = options, advisories, 0
        self._journal = journal = Journal(out, _as_saved(options.identity()), lock=lock)
        self.saved, self.wants_first_action, self._begun = journal.saved, False, False
        self._first_actions: dict[int, FirstAction] = {}
        for severity, message in journal.header.advisories if journal.header else ():
            if message != CUT_SHORT:  # those are about to be played again
                advisories.add(message, severity=severity)

    async def begin(self, provenance: Provenance, rule_declared: bool, spare: Lane) -> None:
        """`spare` is a lane that nobody watches. Nothing is written before all checks pass."""
        journal, identity = self._journal, _as_saved(provenance.identity)
        journal.check(identity)
        header = journal.header or Header(
            created=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            identity=identity,
            fingerprint=provenance.fingerprint,
            success_rule_declared=rule_declared,
            planned=self._options.count,
        )
        if self.saved:
            await self._recognise(header.first_action, spare)
            self._note_changes(header.fingerprint, provenance.fingerprint)
        aims = {"planned": self._options.count, "until_width": self._options.until_width}
        journal.begin(msgspec.structs.replace(header, **aims, stopped_at=None))
        self.wants_first_action, self._begun = header.first_action is None, True

    async def _recognise(self, kept: FirstAction | None, lane: Lane) -> None:
        doubt: str | None = "no first action was kept"
        if kept is not None:
            options = self._options
            seed, trial = options.seed(kept.episode), options.trial_index_base + kept.episode
            doubt = await probe(lane, kept, seed, trial, self._journal.refusal)
            await lane.end()
        if doubt:
            self._advisories.warn(
                f"that the resumed run has the same model rests on its identity alone, as {doubt}"
            )

    def _note_changes(self, saved: Facts, now: Facts) -> None:
        found = differences(saved, now, shared_only=True)
        if changes := [f"{name} from {brief(old)} to {brief(new)}" for name, old, new in found]:
            self._advisories.warn(f"the run was resumed on other software: {'; '.join(changes)}")

    def note_first_action(
        self, episode: int, start: str | None, action: Any, batched: bool
    ) -> None:
        if self.wants_first_action:
            self._first_actions[episode] = FirstAction(
                episode=episode, start_digest=start, action=numbers_of(action), batched=batched
            )

    def add(self, episode: EpisodeResult) -> None:
        if self.wants_first_action and episode.error is None:
            self._journal.update(first_action=self._first_actions[episode.index])
            self.wants_first_action = False
        if self._told != len(self._advisories):
            self._told = len(self._advisories)
            self._journal.update(advisories=self._notes())
        self._journal.append(episode)

    def _notes(self) -> list[tuple[str, str]]:
        return [(note.severity, str(note)) for note in self._advisories]

    def close(self, result: RunResult, stopped_at: int | None) -> None:
        try:
            if self._begun and (header := self._journal.header):
                played = any(row.op == "env.step" for row in result.telemetry)
                telemetry = list(result.telemetry) if played else header.telemetry
                notes = self._notes()
                self._journal.update(advisories=notes, telemetry=telemetry, stopped_at=stopped_at)
        finally:
            self._journal.close()
