"""What an interpreter has installed, and where that falls short of what is needed."""

from __future__ import annotations

import json
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion

from rlmesh._venvs.needs import Needs, name_of


@dataclass(frozen=True, slots=True)
class Gap:
    """One need that is not met."""

    sentence: str
    requirement: Requirement | None = None
    """None if it is the version of Python that is wrong."""
    missing: bool = False
    """Whether the package is absent, rather than another version of itself."""


@dataclass(frozen=True, slots=True)
class Installed:
    """The packages of an interpreter on this machine, which are read from its `sys.path`."""

    version: str
    path: Sequence[str]

    @classmethod
    def here(cls) -> Installed:
        return cls(platform.python_version().rstrip("+"), sys.path)

    def find(self, name: str) -> metadata.Distribution | None:
        return next(iter(metadata.distributions(name=name, path=list(self.path))), None)

    def gaps(self, needs: Needs) -> list[Gap]:
        found = []
        if not needs.python.contains(self.version, prereleases=True):
            found.append(Gap(f"Python {needs.python} is needed, but this is {self.version}"))
        limits = [*needs.overrides, *needs.constraints]  # which bind only what is there anyway
        wanted = [*needs.packages, *(one for one in limits if self.find(one.name))]
        seen = set[str]()
        for requirement in filter(self.applies, wanted):
            found += self._gaps_of(requirement, needs, seen)
        return found

    def applies(self, requirement: Requirement, extra: str = "") -> bool:
        markers = {
            "extra": extra,
            "implementation_version": self.version,
            "python_full_version": self.version,
            "python_version": ".".join(self.version.split(".")[:2]),
        }
        return requirement.marker is None or requirement.marker.evaluate(markers)

    def _gaps_of(self, asked: Requirement, needs: Needs, seen: set[str]) -> Iterator[Gap]:
        name = name_of(asked)
        overrides = (one for one in needs.overrides if name_of(one) == name and self.applies(one))
        wanted = Requirement(str(next(overrides, asked)))
        wanted.marker = None
        if name in {"rlmesh", *needs.exclude} or str(wanted) in seen:
            return
        seen.add(str(wanted))
        if (found := self.find(name)) is None:
            yield Gap(f"{wanted} is needed, but it is not installed", wanted, missing=True)
        elif not _is_allowed(found.version, wanted):
            yield Gap(f"{wanted} is needed, but {found.version} is installed", wanted)
        elif (urls := needs.urls(wanted)) and not any(_came_from(found, url) for url in urls):
            yield Gap(f"{name} is needed from {urls[0]}, but another copy is installed", wanted)
        else:
            for one in self._added_by(wanted.extras, found):
                yield from self._gaps_of(one, needs, seen)

    def _added_by(self, extras: set[str], package: metadata.Distribution) -> Iterator[Requirement]:
        for text in package.requires or () if extras else ():
            try:
                one = Requirement(text)
            except InvalidRequirement:  # old packages have some, which installers put up with
                continue
            if not self.applies(one) and any(self.applies(one, extra) for extra in extras):
                yield one


def _is_allowed(version: str | None, requirement: Requirement) -> bool:
    try:
        allowed = requirement.specifier
        return not allowed or allowed.contains(version or "", prereleases=True)
    except InvalidVersion:
        return False


def _came_from(package: metadata.Distribution, url: str) -> bool:
    """Whether the installer's note of a package's origin (PEP 610) names that URL."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    wanted, actual = urlsplit(url), urlsplit(origin.get("url", ""))
    path, revision, vcs = wanted.path, "", origin.get("vcs_info", {})
    if "+" in wanted.scheme and "@" in path:
        path, _, revision = path.rpartition("@")

    def plain(path: str) -> str:
        return unquote(path).rstrip("/").removesuffix(".git")

    return (wanted.hostname, plain(path)) == (actual.hostname, plain(actual.path)) and (
        revision in (vcs.get("requested_revision", ""), vcs.get("commit_id"))
    )
