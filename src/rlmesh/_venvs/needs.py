"""Requirements in parsed form, and those of rlmesh itself."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from rlmesh._rlmesh import RLMeshException
from rlmesh._version import __version__


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _parsed(texts: Iterable[str]) -> list[Requirement]:
    found = []
    for text in texts:
        try:
            found.append(Requirement(text))
        except InvalidRequirement as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{text!r} is not written as for pip: {reason}") from None
    return found


@dataclass(frozen=True, slots=True)
class Needs:
    """What an environment must hold."""

    packages: list[Requirement]
    """rlmesh is never among them: that name on PyPI is another project's."""
    python: SpecifierSet = field(default_factory=SpecifierSet)
    exclude: frozenset[str] = frozenset()
    overrides: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    rlmesh_extras: frozenset[str] = frozenset()
    uv: Mapping[str, Any] = field(default_factory=dict)
    """The settings for uv, as an inline block's `[tool.uv]` has them."""

    @classmethod
    def parse(
        cls, packages: Iterable[str], python: str, exclude: Iterable[str], uv: Mapping[str, Any]
    ) -> Needs:
        asked, left_out = _parsed(packages), frozenset(map(canonicalize_name, exclude))
        if both := sorted(left_out.intersection(map(name_of, asked)) - {"rlmesh"}):
            raise ValueError(f"{both[0]} is both asked for and excluded")
        return cls(
            [one for one in asked if name_of(one) != "rlmesh"],
            SpecifierSet(python),
            left_out,
            _parsed(uv.get("override-dependencies", ())),
            _parsed(uv.get("constraint-dependencies", ())),
            frozenset(extra for one in asked if name_of(one) == "rlmesh" for extra in one.extras),
            uv,
        )

    def sources(self, requirement: Requirement) -> list[Mapping[str, Any]]:
        """Where `[tool.uv.sources]` says that a package comes from."""
        named = {canonicalize_name(name): one for name, one in self.uv.get("sources", {}).items()}
        return list(named.get(canonicalize_name(requirement.name), ()))

    def urls(self, requirement: Requirement) -> list[str]:
        """The places that a package may come from, written as for pip. With none, any will do."""
        urls = []
        for source in self.sources(requirement):
            if "git" in source:
                revision = source.get("rev") or source.get("tag") or source.get("branch")
                url = f"git+{source['git']}" + (f"@{revision}" if revision else "")
            else:
                url = Path(source["path"]).as_uri() if "path" in source else source.get("url", "")
            inner = source.get("subdirectory")
            urls += [url + (f"#subdirectory={inner}" if inner else "")] if url else []
        return urls or ([requirement.url] if requirement.url else [])

    def left_out(self) -> list[str]:
        """The packages not to install. One that rlmesh needs is installed all the same."""
        return sorted(self.exclude - set(map(name_of, self.of_rlmesh().packages)))

    def of_rlmesh(self) -> Needs:
        """What rlmesh needs in such an environment. It builds no others from there, so not uv."""
        packages = {str(one): one for one in _own_packages(self.rlmesh_extras)}
        return Needs(
            [one for one in packages.values() if one.name != "uv"],
            SpecifierSet(own_metadata()["Requires-Python"]),
        )


@functools.cache
def own_metadata() -> metadata.PackageMetadata:
    for found in metadata.distributions(name="rlmesh"):
        if found.version == __version__:
            return found.metadata
    raise RLMeshException(
        f"rlmesh {__version__} was imported without being installed, so it cannot tell what "
        "another environment needs; in its clone, run: pip install ."
    )


def _own_packages(extras: Iterable[str]) -> Iterator[Requirement]:
    for one in _parsed(own_metadata().get_all("Requires-Dist") or ()):
        if one.marker is None or any(one.marker.evaluate({"extra": extra}) for extra in extras):
            one.marker = None
            yield from _own_packages(one.extras) if one.name == "rlmesh" else [one]
