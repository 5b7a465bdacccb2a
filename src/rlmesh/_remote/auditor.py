"""Checks one session's values against their spaces, and reports each fault once."""

from __future__ import annotations

from typing import Any

from rlmesh._remote.leaves import Leaf
from rlmesh._remote.meta import MetaWriter

CONFORMANCE_KEY = "rlmesh.conformance.warning"
_MOST = 100  # infos with ever new keys must not grow this without end


class Auditor:
    def __init__(self, policy: str, *, exact: bool) -> None:
        self._policy, self._exact = policy, exact
        self._reported: set[tuple[str, str]] = set()
        self._unsent: list[dict[str, str]] = []

    def observed(self, leaf: Leaf, value: Any) -> None:
        if fault := leaf.audit(value):
            self.fault(leaf.name, *fault)

    def commanded(self, leaf: Leaf, value: Any) -> None:
        if fault := leaf.audit(value):
            if fault[0] == "nan":
                raise ValueError(f"{leaf.name} {fault[1]}")
            self.fault(leaf.name, *fault)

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
            self._unsent.append({"kind": kind, "path": path, "detail": detail})

    def report(self, response: Any, arm: str) -> None:
        """Our own clients get advisories. Others expect to find them in the info."""
        if not self._unsent or not (self._exact or arm in ("reset", "step")):
            return
        notes, self._unsent = self._unsent, []
        if self._exact:
            response.advisories.extend(f"{note['path']} {note['detail']}" for note in notes)
        else:
            writer = MetaWriter(exact=False, lossy=self.lossy_info)
            writer.write_map({CONFORMANCE_KEY: notes}, getattr(response, arm).infos)
