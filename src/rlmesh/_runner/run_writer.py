"""Saves one task's run in its folder, and makes sure that a resumed run is the same run."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from rlmesh._episode.frames import NO_FRAMES
from rlmesh._episode.lane import Lane
from rlmesh._identity.provenance import Facts, Provenance, brief, software_differences
from rlmesh._identity.tree import Content, ContentTracker, pruned
from rlmesh._options import PlayOptions
from rlmesh._rlmesh import ProtocolException, RetryableError
from rlmesh._runner.bound_task import BoundTask
from rlmesh._runner.result_builder import CUT_SHORT, Attempt
from rlmesh._runner.resuming import (
    Replay,
    ReplayVerdict,
    Trace,
    comparable,
    content_differences,
    identity_differences,
)
from rlmesh._secrets import redact
from rlmesh.results import EpisodeResult, RunResult
from rlmesh.results.journal import Journal
from rlmesh.results.run import Advisories
from rlmesh.results.store import VERSION, FirstAction, Header

_MOST_REASONS = 4
_LABEL_IT = "Such a run resumes if it names its weights with checkpoint= from the start"


def _as_saved(facts: Facts) -> Facts:
    """The facts as they would read after being saved and loaded."""
    return redact(msgspec.json.decode(msgspec.json.encode(facts), type=dict[str, Any]))


class RunWriter:
    """Appends each episode to the folder as it ends. Saved episodes count only after `begin`."""

    def __init__(
        self,
        out: str | os.PathLike[str],
        options: PlayOptions,
        advisories: Advisories,
        model_content: ContentTracker,
        *,
        lock: bool,
    ) -> None:
        self._options, self._advisories, self._told = options, advisories, 0
        self._journal = journal = Journal(out, lock=lock)
        self.saved, self.wants_trace, self._begun = journal.saved, False, False
        self.overruled = list(journal.header.overruled) if journal.header else []
        self._trackers = {"model": model_content, "env": ContentTracker()}
        self._trackers["success_rule"] = ContentTracker()
        self._traces: dict[int, tuple[Trace, bool]] = {}
        self._forced = False
        if journal.header is None:
            return
        for severity, message in journal.header.advisories:
            if message != CUT_SHORT:  # those are about to be played again
                advisories.add(message, severity=severity)
        # A served benchmark tells its settings only later, when its identity is checked too.
        options.use_official_settings(journal.header.fingerprint.get("benchmark"))
        known = _as_saved(options.identity())
        if options.seeds_are_default:  # they stand only if the env turns out to take them
            del known["seeds"]
        try:  # now, before anything is built
            self._refuse(identity_differences(journal.header, known, {}))
        except BaseException:
            journal.close()
            raise

    def _refuse(self, reasons: Iterable[str]) -> None:
        """Raise if there is a reason not to resume, or with `force_resume`, note it for good."""
        if not (found := [one for one in reasons if not (self._forced and one in self.overruled)]):
            return
        if not self._options.force_resume:
            more = f"; and {len(found) - _MOST_REASONS} more" * (len(found) > _MOST_REASONS)
            raise self._journal.refusal("; ".join(found[:_MOST_REASONS]) + more, may_force=True)
        self.overruled += found[:_MOST_REASONS]
        self._forced = True

    async def _read_contents(self) -> dict[str, Content]:
        for side, content in (await self._bound.contents(self._options.success)).items():
            self._trackers[side].update(content)
        found = {side: tracker.content() for side, tracker in self._trackers.items()}
        return {side: content for side, content in found.items() if content is not None}

    async def begin(
        self, provenance: Provenance, rule_declared: bool, bound: BoundTask, lanes: Sequence[Lane]
    ) -> None:
        """Check that a saved run is this one, and only then write the header.

        Episode i can be played on `lanes[i % len(lanes)]`.
        """
        journal, identity, self._bound = self._journal, _as_saved(provenance.identity), bound
        contents, saved = await self._read_contents(), journal.header
        if saved is not None:
            self._upgrades = _new_software(saved.fingerprint, provenance.fingerprint)
            contents = await self._check_same_run(saved, identity, contents, lanes)
            if upgrades := "; ".join(self._upgrades):
                self._advisories.warn(f"the run was resumed on other software: {upgrades}")
        header = saved or Header(
            created=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            identity=identity,
            fingerprint=provenance.fingerprint,
            success_rule_declared=rule_declared,
            planned=self._options.count,
        )
        if self._forced:  # from now on, it is a run of what plays it now
            header = msgspec.structs.replace(header, content={}, first_action=None)
        header = msgspec.structs.replace(
            header,
            version=VERSION,
            identity=identity,
            content=_to_save(header.content, contents),
            overruled=self.overruled,
            shares=len(lanes),
            execution_horizon=bound.horizon or header.execution_horizon,
            planned=self._options.count,
            until_width=self._options.until_width,
            stopped_at=None,
        )
        journal.begin(header)
        kept = header.first_action
        self.wants_trace = kept is None or kept.episode not in self.saved
        self._begun, self._has_played = True, False

    async def _check_same_run(
        self, saved: Header, identity: Facts, contents: dict[str, Content], lanes: Sequence[Lane]
    ) -> dict[str, Content]:
        """Refuse to resume another run. Returns the contents as they are known after the replay."""

        def differences_in_content(*, soft: bool) -> list[str]:
            pairs = ((side, saved.content[side], contents[side]) for side in sides)
            upgraded = any(".packages." in change for change in self._upgrades)
            found = (content_differences(*one, soft=soft, upgraded=upgraded) for one in pairs)
            return [reason for reasons in found for reason in reasons]

        def gap_in_content() -> str | None:
            if "model" not in sides:
                return "the model's content is not known for both runs"
            if unread := contents["model"].unread:
                return f"the model holds a {unread[0]}, which cannot be read"
            return next(iter(differences_in_content(soft=True)), None)

        sides = [side for side in contents if comparable(saved.content.get(side), contents[side])]
        self._refuse(identity_differences(saved, identity, {x: contents[x] for x in sides}))
        # The episode comes first, as playing it shows which parts of the content are mere state.
        verdict = await self._replay(saved.first_action, lanes, once_is_enough=not gap_in_content())
        contents = await self._read_contents()
        if reasons := [*filter(None, [verdict.difference]), *differences_in_content(soft=False)]:
            # A file's size or digest may now help to say what has changed.
            self._refuse([*reasons[:2], *identity_differences(saved, identity, {}), *reasons[2:]])
        if verdict.doubt and (gap := gap_in_content()) and not self._forced:
            labelled = identity["checkpoint"] or identity["model"].get("checkpoint")
            why = f"{gap}, and {verdict.doubt}"
            if not (labelled or saved.version == 1):
                self._refuse([f"nothing shows that the model is the same: {why}. {_LABEL_IT}"])
            else:
                self._advisories.warn(
                    f"that the resumed run has the same model rests on its identity alone, as {why}"
                )
        return contents

    async def _replay(
        self, kept: FirstAction | None, lanes: Sequence[Lane], *, once_is_enough: bool
    ) -> ReplayVerdict:
        if kept is None or (episode := self.saved.get(kept.episode)) is None:
            return ReplayVerdict(doubt="no episode was kept to be played again")
        options, lane = self._options, lanes[kept.episode % len(lanes)].unobserved_copy()
        rules = dataclasses.replace(
            options.rules(chunked=self._bound.model.chunked),
            max_seconds=math.inf,
            unwatched=True,
            watched_frames=NO_FRAMES,
        )
        if options.max_episode_seconds and episode.truncated:  # the clock may have ended it
            rules = dataclasses.replace(rules, max_steps=episode.steps)
        replay = Replay(lane, rules, options.trial_index_base + kept.episode, episode, kept)
        seed = options.seed(kept.episode) if kept.episode < options.count else episode.seed
        return await replay.check(
            seed if kept.seeded else episode.seed, once_is_enough=once_is_enough
        )

    def trace(self, attempt: Attempt, *, batched: bool) -> Trace:
        """For an episode to fill in. That of the first to finish is kept, to check a resume by."""
        self._traces[attempt.index] = (trace := Trace(attempt.start_digest)), batched
        return trace

    async def add(self, episode: EpisodeResult) -> None:
        counts = episode.error is None and not episode.cut_short
        if self.wants_trace and counts:
            trace, batched = self._traces[episode.index]
            kept = FirstAction(
                episode=episode.index,
                start_digest=trace.start_digest,
                action=trace.first_action or [],
                batched=batched,
                actions_digest=trace.actions_digest,
                seeded=self._options.seed(episode.index) is not None,
            )
            self._journal.update(first_action=kept)
            self.wants_trace = False
        if self._told != len(self._advisories):
            self._told = len(self._advisories)
            self._journal.update(advisories=self._notes())
        self._journal.append(episode)
        if counts and not self._has_played:  # now too, as the process may be killed
            self._has_played = True
            await self.note_what_changes()

    async def note_what_changes(self) -> None:
        """Save which parts of the model and the env have been changed by playing."""
        if self._begun and (header := self._journal.header):
            with contextlib.suppress(RetryableError, ProtocolException):  # a server may have gone
                self._journal.update(content=_to_save(header.content, await self._read_contents()))

    def _notes(self) -> list[tuple[str, str]]:
        return [(note.severity, str(note)) for note in self._advisories]

    def close(self, result: RunResult, stopped_at: int | None) -> None:
        """Save what is known only at the end, and unlock the folder."""
        try:
            if self._begun and (header := self._journal.header):
                played = any(row.op == "env.step" for row in result.telemetry)
                telemetry = list(result.telemetry) if played else header.telemetry
                notes = self._notes()
                self._journal.update(
                    advisories=notes,
                    telemetry=telemetry,
                    stopped_at=stopped_at,
                    execution_horizon=result.execution_horizon or header.execution_horizon,
                )
        finally:
            self._journal.close()


def _new_software(saved: Facts, now: Facts) -> list[str]:
    found = software_differences(saved, now)
    return [f"{name} from {brief(old)} to {brief(new)}" for name, old, new in found]


def _to_save(saved: dict[str, Content], now: dict[str, Content]) -> dict[str, Content]:
    """The present contents, in which whatever has ever been seen to change is marked."""
    merged = dict(saved)
    for side, content in now.items():
        before = saved.get(side, content)
        changing = sorted({*content.changing, *before.changing})
        states = sorted({*content.states, *before.states})
        tree = pruned(content.tree, changing)
        merged[side] = dataclasses.replace(content, tree=tree, changing=changing, states=states)
    return merged
