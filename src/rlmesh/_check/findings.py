"""What checks find, and running one so that its failure hides no other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    detail: str
    advice: str = ""
    notes: tuple[str, ...] = ()


class Fault(Exception):
    """A broken rule, in words that need no traceback."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Fault(otherwise)


class Report:
    def __init__(self, explain: Callable[[BaseException], str]) -> None:
        self.findings: dict[str, Finding] = {}
        self.explain = explain

    def run(self, name: str, check: Callable[[], Finding | str], advice: str = "") -> bool:
        """Returns whether it did not fail. A check passes by returning what it saw, as text.

        `advice` is for when it raises.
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
