"""Copies a `functools.lru_cache` with its entries, which Python has no interface to read or set."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any

CachedFunction: Any = type(functools.cache(int))
Entries = list[tuple[tuple[Any, ...], Any]]


def entries_of(cached: Any) -> Entries:
    """Each key is a call's arguments, with `...` before the names and values of its keywords."""
    held, size = gc.get_referents(cached), cached.cache_info().currsize
    tables = (one for one in held if type(one) is dict and one is not vars(cached))
    table = next((one for one in reversed([*tables]) if len(one) == size), {})
    if cached.cache_parameters()["maxsize"] is not None:  # each result is listed after its key
        results = {id(key): result for key, result in reversed([*itertools.pairwise(held)])}
        table = {key: results[id(key)] for key in table}
    keys = (key if isinstance(key, tuple) else (key,) for key in table)
    marked = (tuple(... if type(part) is object else part for part in key) for key in keys)
    return list(zip(marked, table.values(), strict=True))


def new_cache(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    """A cached function that first looks among its `inherited` entries."""
    inherited: dict[Any, Any] = {}

    def call(*arguments: Any, **keywords: Any) -> Any:
        key = (*arguments, *[...] * bool(keywords), *itertools.chain(*keywords.items()))
        key += tuple(map(type, (*arguments, *keywords.values()))) if typed else ()
        return inherited.pop(key) if key in inherited else function(*arguments, **keywords)

    def cache_clear() -> None:
        inherited.clear()
        CachedFunction.cache_clear(cached)

    cached = functools.update_wrapper(functools.lru_cache(maxsize, typed)(call), function)
    vars(cached).update(inherited=inherited, cache_clear=cache_clear)
    return cached


def fill_cache(cached: Any, entries: Entries) -> None:
    cached.inherited.update(entries)
