"""Lends a dataclass's fields to a function as its keywords, for type checkers and for `help`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def _lend(options: Callable[..., object]) -> Any:
    def decorate(function: Any) -> Any:
        own = inspect.signature(function)
        leading = list(own.parameters.values())[:-1]
        lent = inspect.signature(options).parameters.values()
        function.__signature__ = own.replace(parameters=[*leading, *lent])
        return function

    return decorate


def like(original: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """For a function that passes all its arguments on to `original`."""

    def decorate(function: Any) -> Any:
        returns = inspect.signature(function).return_annotation
        function.__signature__ = inspect.signature(original).replace(return_annotation=returns)
        return function

    return decorate


def after_one(
    options: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """For `f(first, **keywords)`."""
    return _lend(options)  # type: ignore[no-any-return]


def after_two(
    options: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, Any, P], R]]:
    """For `f(first, second, **keywords)`."""
    return _lend(options)  # type: ignore[no-any-return]
