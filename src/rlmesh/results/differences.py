"""Where two identities or fingerprints disagree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rlmesh._rlmesh import ProtocolException

_LONGEST = 100


def differences(
    one: Any, other: Any, *, shared_only: bool = False, path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """The dotted name of each field that differs, and its two values. A missing one is None."""
    if not (isinstance(one, Mapping) and isinstance(other, Mapping)):
        if one != other:
            yield path, one, other
        return
    for key in {**one, **other}:
        if not shared_only or (key in one and key in other):
            name = f"{path}.{key}" if path else str(key)
            yield from differences(one.get(key), other.get(key), shared_only=shared_only, path=name)


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."


def refuse_another(server: object, before: Any, now: Any) -> None:
    """Given a server's identity as it was, and as it is after dialling again."""
    for name, old, new in differences(before, now):
        raise ProtocolException(
            f"{server} now serves something else: its {name} was {brief(old)} and is now "
            f"{brief(new)}"
        )
