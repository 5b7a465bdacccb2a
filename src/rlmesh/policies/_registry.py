"""Chooses the loader for a word, among ours and those that installed packages declare."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from rlmesh._discovery import public_modules
from rlmesh._rlmesh import warn_softly
from rlmesh._targets.models import ModelLike
from rlmesh.policies import openpi, python, server
from rlmesh.policies._loader import Loader, as_model

_GROUP = "rlmesh.policies"
# These are asked last: the first accepts a URL of any scheme, and the second any word at all.
_FALLBACKS: tuple[Loader, ...] = (server, python)


def _loaders() -> Iterator[Loader]:
    for module in public_modules("rlmesh.policies"):
        if isinstance(module, Loader) and module not in _FALLBACKS:
            yield module
    yield from _installed_loaders()
    yield from _FALLBACKS


@functools.cache
def _installed_loaders() -> list[Loader]:
    """Import other packages' loaders. A broken one is skipped, so that it cannot stop every run."""
    from importlib.metadata import entry_points

    loaders = []
    for entry in sorted(entry_points(group=_GROUP), key=lambda entry: entry.name):
        try:
            if not isinstance(loader := entry.load(), Loader):
                raise TypeError("it needs the functions accepts() and load()")
            loaders.append(loader)
        except Exception as error:
            warn_softly(f"the policy loader {entry.name!r} ({entry.value}) is skipped: {error}")
    return loaders


def _loader_for(word: str) -> Loader:
    return next(loader for loader in _loaders() if loader.accepts(word))


def names_server(word: str) -> bool:
    """Whether `word` is a server's address, as against a URL that some other loader accepts."""
    return _loader_for(word) in (server, openpi)


def load_model(word: str, keywords: Mapping[str, object], *, lazily: bool = False) -> ModelLike:
    """Load the model that `word` names, by the first loader that accepts it.

    With `lazily`, a class is left unbuilt, for a run that builds it elsewhere or more than once.
    """
    return as_model(_loader_for(word).load(word, keywords), word, {}, lazily=lazily)
