"""What resolution reports: errors, and advisories about conversions that lose or invent data."""

from dataclasses import dataclass
from typing import Literal


class AdapterResolutionError(ValueError):
    """An env's tags, its spaces and a model's spec do not fit together."""


@dataclass(frozen=True, slots=True)
class Advisory:
    """A "caution" marks data that is made up or unchecked; "info" marks a choice made for you."""

    severity: Literal["info", "caution"]
    message: str

    def __str__(self) -> str:
        return self.message


class Notes(list[Advisory]):
    def info(self, message: str) -> None:
        self.append(Advisory("info", message))

    def caution(self, message: str) -> None:
        self.append(Advisory("caution", message))
