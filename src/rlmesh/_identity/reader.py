"""Reads a model, an env or a success rule on demand. A run that is not saved never asks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlmesh._identity.arrays import TensorDigests
from rlmesh._identity.tree import Content


@dataclass(frozen=True, slots=True)
class Parameters:
    """Values that a user passed by name. Any text among them may name a file or a folder."""

    values: Mapping[str, Any]


class ContentReader:
    """Each call gives the content of the objects that `roots` names, as they are then."""

    def __init__(
        self, roots: Callable[[], Mapping[str, Any]], *, files: Mapping[str, str | None] = {}
    ) -> None:
        """`files` gives the digest to use for some paths, whatever they hold by now."""
        self._roots, self._files, self._tensors = roots, files, TensorDigests()

    def __call__(self) -> Content:
        from rlmesh._identity.walk import Walk

        return Walk(self._tensors, self._files).read(self._roots())
