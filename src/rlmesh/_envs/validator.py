"""Checks one session's values against their spaces, and reports each fault once."""

from __future__ import annotations

import os
from collections.abc import Callable

from rlmesh._envs.leaf_rules import LeafRules

CONFORMANCE_KEY = "rlmesh.conformance.warning"
_MAX_REPORTED = 100  # infos with ever new keys must not grow this without end
_POLICIES = ("warn", "strict", "off")


def validation_policy() -> str:
    """This process's choice of what to do with out-of-bounds values; empty if it has none."""
    policy = os.environ.get("RLMESH_VALIDATION_POLICY", "").strip().lower()
    if policy and policy not in _POLICIES:
        raise ValueError(f"RLMESH_VALIDATION_POLICY must be one of {_POLICIES}, got {policy!r}")
    return policy


class ValueValidator:
    """Deals with faults in values as the policy says: it warns of them, raises or ignores them."""

    def __init__(self, policy: str, warn: Callable[[str], None] | None = None) -> None:
        """Without `warn`, faults wait in `unsent` for a server's next reply."""
        self.unsent: list[dict[str, str]] = []
        self._policy, self._warn = policy, warn
        self._reported: set[tuple[str, str]] = set()

    def check_observation(self, rules: LeafRules, value: object) -> bool:
        """Check one leaf of an observation. Returns whether it has a fault that may pass."""
        if fault := rules.audit(value):
            self.fault(rules.name, *fault)
        return fault is not None

    def check_action(self, rules: LeafRules, value: object) -> bool:
        """As `check_observation`, for a leaf of an action, in which NaN never passes."""
        if fault := rules.audit(value):
            if fault[0] == "nan":
                raise ValueError(f"{rules.name} {fault[1]}")
            self.fault(rules.name, *fault)
        return fault is not None

    def check_reward(self, total: float) -> None:
        """Check a reward, or the sum of a batch of them, for NaN."""
        if total != total:
            self.fault("reward", "nan", "is NaN")

    def fault(self, path: str, kind: str, detail: str) -> None:
        if self._policy == "strict":
            raise ValueError(f"{path} {detail} (RLMESH_VALIDATION_POLICY=strict)")
        if self._policy != "off":
            self._note(path, kind, detail)

    def lossy_info(self, key: str, what: str) -> None:
        """Report that an info's entry cannot be sent as it is. This is never an error."""
        self._note(f"info[{key!r}]", "info", f"holds {what}, so it is sent as plain data")

    def _note(self, path: str, kind: str, detail: str) -> None:
        if (path, kind) not in self._reported and len(self._reported) < _MAX_REPORTED:
            self._reported.add((path, kind))
            note = {"kind": kind, "path": path, "detail": detail}
            if self._warn is None:
                self.unsent.append(note)
            else:
                self._warn(as_sentence(note))

    def take(self) -> list[dict[str, str]]:
        """The faults that are waiting to be sent, which are then forgotten."""
        notes, self.unsent = self.unsent, []
        return notes


def as_sentence(note: dict[str, str]) -> str:
    """A reported fault as a message that begins with the path of its leaf."""
    path, detail = str(note.get("path")), str(note.get("detail"))
    return detail if detail.startswith(path) else f"{path} {detail}"
