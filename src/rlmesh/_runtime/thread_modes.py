"""Carries the settings that torch and jax keep for each thread to a model's or an env's thread."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")
CallWrapper = Callable[..., Any]
"""Makes a call in some setting, as `wrapper(function, *arguments)`."""
_TorchModes = tuple[bool, bool, tuple[tuple[str, object], ...]]
"""Whether gradients are on, whether inference mode is, and each device's autocast dtype."""
_TORCH_DEFAULTS: _TorchModes = (True, False, ())
_DEVICES = ("cpu", "cuda")


def _torch_modes(torch: Any) -> _TorchModes:
    if hasattr(torch, "get_autocast_dtype"):
        casts = [(d, torch.get_autocast_dtype(d)) for d in _DEVICES if torch.is_autocast_enabled(d)]
    else:  # before torch 2.4
        casts = [("cpu", torch.get_autocast_cpu_dtype())] * torch.is_autocast_cpu_enabled()
        casts += [("cuda", torch.get_autocast_gpu_dtype())] * torch.is_autocast_enabled()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(casts)


@functools.cache
def _jax_settings() -> list[Any]:
    """jax's per-thread settings. Each has a `value`, and called with one is a context manager."""
    jax = sys.modules["jax"]
    kind = type(jax.default_matmul_precision)
    # `jax.disable_jit` is a function over the setting, which has no public name.
    return [x for x in vars(jax).values() if type(x) is kind] + [jax._src.config.disable_jit]


def capture() -> CallWrapper | None:
    """A wrapper that applies this thread's settings on another, or None if there are none."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    modes = _torch_modes(torch) if hasattr(torch, "autocast") else _TORCH_DEFAULTS
    values = [x.value for x in _jax_settings()] if hasattr(jax, "disable_jit") else None
    if modes == _TORCH_DEFAULTS and values is None:
        return None
    return functools.partial(_apply, modes, values)


def _apply(
    modes: _TorchModes, values: list[object] | None, function: Callable[..., T], *arguments: object
) -> T:
    """Make a call with torch's `modes`, and with jax's settings at `values`."""
    settings = zip(_jax_settings(), values, strict=True) if values else ()
    contexts = [setting(value) for setting, value in settings if setting.value != value]
    if not contexts and modes == _TORCH_DEFAULTS:
        return function(*arguments)
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        if modes != _TORCH_DEFAULTS:
            torch, (grad, inference, casts) = sys.modules["torch"], modes
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for device, dtype in casts:
                stack.enter_context(torch.autocast(device, dtype))
        return function(*arguments)


@types.coroutine
def _advance_through(
    wrapper: CallWrapper, coroutine: Coroutine[Any, Any, T]
) -> Generator[Any, Any, Any]:
    resume: Callable[[Any], object] = coroutine.send
    value = None
    try:
        while True:
            try:
                waiting = wrapper(resume, value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = coroutine.send, (yield waiting)
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, value = coroutine.throw, error
    finally:
        coroutine.close()


async def wrapped(wrapper: CallWrapper, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine, running each stretch between two of its awaits through `wrapper`.

    The settings cannot stay on throughout, as other tasks share the thread.
    """
    result: T = await _advance_through(wrapper, coroutine)
    return result
