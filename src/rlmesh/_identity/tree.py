"""Trees of digests: building, comparing and pruning them."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

Node = str | dict[str, Any]
"""A leaf is a digest or a short number. A branch has its own digest under "", and its children."""
SOFT = "~"
"""Separates the hard part of a digest from the soft part, which follows it.

The soft part may differ for an innocent reason, such as a renewed key.
"""
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
MAX_CHILDREN, _MAX_SAVED_NODES = 20_000, 1000


def text_digest(text: str) -> str:
    return "#" + xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def digest_of(node: Node) -> str:
    return node if isinstance(node, str) else str(node[""])


def hard_part(digest: str | None) -> str:
    """The part of a digest that must match, without what may differ innocently."""
    return (digest or "").partition(SOFT)[0]


def branch(children: Mapping[str, Node], *, whole: bool = False) -> Node:
    """The node with these children. With very many it becomes a leaf, unless it is `whole`."""
    digests = sorted((name, digest_of(node)) for name, node in children.items())
    total = text_digest(repr([(name, hard) for name, one in digests if (hard := hard_part(one))]))
    if soft := [(name, one) for name, one in digests if SOFT in one]:
        total += SOFT + text_digest(repr(soft))
    return {**children, "": total} if whole or len(children) <= MAX_CHILDREN else total


def _child_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def changes(
    old: Node | None, new: Node | None, ignored: Collection[str] = (), path: str = ""
) -> Iterator[tuple[str, str | None, str | None]]:
    """The dotted path of each part that differs, and its two digests. A missing one is None."""
    before, after = (None if node is None else digest_of(node) for node in (old, new))
    if before == after or path in ignored:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in filter(None, {**old, **new}):
            yield from changes(old.get(name), new.get(name), ignored, _child_path(path, name))
    else:
        yield path, before, after


def pruned(root: Node, kept: Collection[str]) -> Node:
    """The top of a tree, to be saved. It still reaches down to each of the `kept` paths."""
    depth, count, level = 0, 0, [root]
    while level := [x for n in level if isinstance(n, dict) for name, x in n.items() if name]:
        if (count := count + len(level)) > _MAX_SAVED_NODES and depth:
            break
        depth += 1
    above = {path[:end] for path in kept for end, mark in enumerate(path) if mark == "."}

    def prune(node: Node, path: str, room: int) -> Node:
        if isinstance(node, str) or not (room > 0 or path in above):
            return digest_of(node)
        return {name: prune(x, _child_path(path, name), room - 1) for name, x in node.items()}

    return prune(root, "", depth)


@dataclass(frozen=True, slots=True, kw_only=True)
class Content:
    """What one model, env or success rule consists of, as a tree of digests."""

    tree: Node
    unread: list[str] = field(default_factory=list)
    """The classes of any objects in it whose insides could not be read."""
    changing: list[str] = field(default_factory=list)
    """The paths of the parts that change as episodes are played, and so do not count."""
    states: list[str] = field(default_factory=list)
    """The whole tree's digest as each start or resume of the run began and ended.

    It includes the changing parts.
    """
    python: str = PYTHON
    """Code is read as bytecode, which only the same version of Python compiles alike."""


class ContentTracker:
    """Keeps the content that something had as a run began, and learns which parts of it change."""

    def __init__(self) -> None:
        self._first: Content | None = None
        self._changing: set[str] = set()
        self._states: list[str] = []

    def update(self, now: Content | None) -> None:
        """Take a reading. The first is kept, and later ones show which parts change."""
        self._first = self._first or now
        if self._first is not None and now is not None:
            self._changing.update(path for path, *_ in changes(self._first.tree, now.tree))
            self._states = [digest_of(self._first.tree), digest_of(now.tree)]

    def content(self) -> Content | None:
        """The first reading, with what has been learnt since. None if there has been none."""
        return self._first and replace(
            self._first, changing=sorted(self._changing), states=self._states
        )


@dataclass(frozen=True, slots=True)
class Parameters:
    """Values that a user passed by name. Any text among them may name a file or a folder."""

    values: Mapping[str, object]
