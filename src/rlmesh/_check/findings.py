"""The results of checks, and how one is run so that its failure hides no other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check: what was seen and, if that is a fault, what to do about it."""

    verdict: Verdict
    detail: str
    advice: str = ""
    notes: tuple[str, ...] = ()


class CheckFailed(Exception):
    """A rule is broken. The message says which, and needs no traceback."""


def require(condition: object, otherwise: str) -> None:
    """Fail the running check with the message `otherwise`, unless `condition` holds."""
    if not condition:
        raise CheckFailed(otherwise)


class Report:
    """The findings of all checks, by name, in the order in which they first ran."""

    def __init__(self, explain: Callable[[BaseException], str]) -> None:
        """`explain` turns an exception into a finding's text."""
        self.findings: dict[str, Finding] = {}
        self.explain = explain

    def run(self, name: str, check: Callable[[], Finding | str], advice: str = "") -> bool:
        """Run a check and note its finding. Returns False if it failed.

        A check may pass by returning what it saw, as text. If it raises, it fails with `advice`.
        """
        try:
            found = check()
        except (ConnectionError, TimeoutError) as error:
            found = Finding("fail", self.explain(error), "see the server's log, or raise --timeout")
        except Exception as error:
            found = Finding("fail", self.explain(error), advice)
        self.findings[name] = found = Finding("pass", found) if isinstance(found, str) else found
        return found.verdict != "fail"

    def skip(self, why: str, *names: str) -> None:
        self.findings |= dict.fromkeys(names, Finding("skip", why))

    def count(self, verdict: Verdict) -> int:
        return sum(finding.verdict == verdict for finding in self.findings.values())
