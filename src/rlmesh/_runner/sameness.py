"""Compares a saved run's identity and content with those of the run that would resume it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rlmesh._identity.provenance import Facts, brief, differences
from rlmesh._identity.tree import Content, Node, changes, digest_of, hard_part
from rlmesh._origin import module_name
from rlmesh._secrets import redact
from rlmesh.results.store import Header

DEFAULT_SEEDS = "from base 0"
# These stand in for content where one of the two runs has none that can be compared.
_STAND_INS = {"source_digest", "success_rule_digest", "size", "modified_ns"}


def comparable(saved: Content | None, now: Content | None) -> bool:
    return saved is not None and now is not None and saved.python == now.python


def identity_differences(
    header: Header, identity: Facts, contents: Mapping[str, Content]
) -> Iterator[str]:
    """Over the fields that `identity` has. `contents` are of the sides that can be compared."""
    saved = redact({name: header.identity.get(name) for name in identity})
    if header.version == 1:
        identity = _as_in_version_1(saved, identity)
    for path, before, after in differences(saved, identity):
        side, name = path.partition(".")[0].removesuffix("_digest"), path.rpartition(".")[2]
        argument = path.partition(".parameters.")[2].partition(".")[0] or name
        if side in contents and (
            name in _STAND_INS or _is_changing(argument, header.content[side])
        ):
            continue
        yield f"{path} was {brief(before)} and is now {brief(after)}"


def _is_changing(name: str, content: Content) -> bool:
    """An argument that an object keeps under its own name may be state that episodes change."""
    return any(name == part.lstrip("_") for path in content.changing for part in path.split("."))


def _as_in_version_1(saved: Any, now: Any, name: str = "") -> Any:
    """That version had fewer fields, no seeds by default, and rlmesh's private module names."""
    if name == "seeds" and (saved, now) == (None, DEFAULT_SEEDS):
        return None
    if isinstance(saved, str) and module_name(saved) == now:
        return saved
    if isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        return [*map(_as_in_version_1, saved, now)]
    if not (isinstance(saved, Mapping) and isinstance(now, Mapping)):
        return now
    kept = (key for key in now if key in saved or name == "wrappers")
    return {key: _as_in_version_1(saved.get(key), now[key], key) for key in kept}


def _lanes(node: Node, path: str = "") -> dict[str, Node]:
    """The envs of a vector env or of a server's list, by path, within any wrappers."""
    for name in ("envs", "object", "env", "venv") if isinstance(node, dict) else ():
        if isinstance(inner := node.get(name), dict):  # type: ignore[union-attr]
            below = f"{path}.{name}".lstrip(".")
            if name != "envs":
                return _lanes(inner, below)
            return {f"{below}.{place}": lane for place, lane in inner.items() if place}
    return {}


def _lanes_are_alike(tree: Node, ignored: set[str]) -> bool:
    lanes = _lanes(tree)
    state = {name.removeprefix(lane) for lane in lanes for name in ignored if name.startswith(lane)}
    state = {name.lstrip(".") for name in state}
    first = next(iter(lanes.values()), None)
    return not any(any(changes(first, lane, state)) for lane in lanes.values())


def content_differences(
    side: str, saved: Content, now: Content, *, soft: bool, upgraded: bool
) -> Iterator[str]:
    """Either those that make it another thing or, with `soft`, those that may not.

    `upgraded`: some package has another version, so its objects may have other attributes.
    """
    ignored = {*saved.changing, *now.changing}
    if all(_lanes_are_alike(one.tree, ignored) for one in (saved, now)):  # so any number will do
        ignored |= {path for one in (saved, now) for path in list(_lanes(one.tree))[1:]}
    growing = {path.rpartition(".[")[0] for path in ignored if path.endswith("]")}
    # A model's changing parts should at least begin as they once have, but it may have been used.
    if soft and side == "model" and digest_of(now.tree) not in saved.states:
        ignored = set()
    state = {*saved.changing, *now.changing}
    for path, before, after in changes(saved.tree, now.tree, ignored):
        in_cache = path.rpartition(".[")[0] in growing - {""}
        entry = None in (before, after) and (in_cache or upgraded)
        marked = hard_part(before) == hard_part(after)
        if soft == (marked or entry or path in state):
            name = f"the {side.replace('_', ' ')}'s {path.replace('.[', '[')}"
            if before is None or after is None:
                yield f"{name} is {'new' if before is None else 'gone'}"
            elif before[0] in "#(~" or after[0] in "#(~":
                yield f"{name} has changed"
            else:
                yield f"{name} was {before} and is now {after}"
