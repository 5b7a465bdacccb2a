"""Checks one session's values against their spaces, and reports each fault once."""

from __future__ import annotations

from typing import Any

from rlmesh._remote.leaves import Rules

CONFORMANCE_KEY = "rlmesh.conformance.warning"
_MOST = 100  # infos with ever new keys must not grow this without end


class Auditor:
    def __init__(self, policy: str) -> None:
        self.unsent: list[dict[str, str]] = []
        self._policy = policy
        self._reported: set[tuple[str, str]] = set()

    def observed(self, rules: Rules, value: Any) -> None:
        if fault := rules.audit(value):
            self.fault(rules.name, *fault)

    def commanded(self, rules: Rules, value: Any) -> None:
        if fault := rules.audit(value):
            if fault[0] == "nan":
                raise ValueError(f"{rules.name} {fault[1]}")
            self.fault(rules.name, *fault)

    def fault(self, path: str, kind: str, detail: str) -> None:
        if self._policy == "strict":
            raise ValueError(f"{path} {detail} (RLMESH_VALIDATION_POLICY=strict)")
        if self._policy != "off":
            self._note(path, kind, detail)

    def lossy_info(self, key: str, what: str) -> None:
        self._note(f"info[{key!r}]", "info", f"holds {what}, so it is sent as plain data")

    def _note(self, path: str, kind: str, detail: str) -> None:
        if (path, kind) not in self._reported and len(self._reported) < _MOST:
            self._reported.add((path, kind))
            self.unsent.append({"kind": kind, "path": path, "detail": detail})

    def take(self) -> list[dict[str, str]]:
        notes, self.unsent = self.unsent, []
        return notes


def as_sentence(note: dict[str, str]) -> str:
    path, detail = str(note.get("path")), str(note.get("detail"))
    return detail if detail.startswith(path) else f"{path} {detail}"
