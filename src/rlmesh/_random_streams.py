"""Gives each episode its own stream of the global generators of `random`, NumPy and torch.

`_core/streams.pyx` sees to the first two. torch's generators cannot tell us when they are used, so
their state is swapped around the calls of an env or a model until it is seen never to draw.
"""

from __future__ import annotations

import logging
import random
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rlmesh._core.streams import Stream, numpy_seed
from rlmesh._origin import refers_to_package

T = TypeVar("T")
_log = logging.getLogger("rlmesh")
_CALLS_WATCHED, _CALLS_EXCLUSIVE = 1000, 32
_MAX_WAIT_SECONDS = 60.0


def _torch_generators() -> list[Any]:
    """torch's global generators for the CPU and each GPU, if it has been imported."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "default_generator"):  # it is not imported, or not fully yet
        return []
    return [torch.default_generator, *torch.cuda.default_generators]  # type: ignore[union-attr]


def seed_globally(seed: int) -> None:
    """Seed this whole process as a stream with that seed begins."""
    random.seed(seed)
    np.random.seed(numpy_seed(seed))
    for generator in _torch_generators():
        generator.manual_seed(seed)


@dataclass(eq=False, slots=True)
class _Loan:
    """One call's use of one of torch's generators."""

    exclusive: bool
    thread: int
    callers_state: Any
    first_state: Any


class _Lender:
    """Lends one of torch's generators to one call at a time, and then restores the caller's state.

    Calls that may well draw are exclusive, and take turns. Any other has the generator only while
    nobody else wants it, so it neither waits nor makes others wait.
    """

    def __init__(self) -> None:
        self._loan: _Loan | None = None
        self._returned = threading.Condition()

    def _is_available(self) -> bool:
        loan = self._loan
        return loan is None or not loan.exclusive or loan.thread == threading.get_ident()

    def lend(self, generator: Any, load: Callable[[], Any], *, exclusive: bool) -> _Loan | None:
        """Lend the generator, or return None if it is in use and this call is not exclusive.

        `load` puts the borrower's state into the generator, and returns it.
        """
        with self._returned:
            if exclusive:
                self._returned.wait_for(self._is_available, _MAX_WAIT_SECONDS)  # it may be stuck
            elif self._loan is not None:
                return None
            callers = generator.get_state() if self._loan is None else self._loan.callers_state
            self._loan = _Loan(exclusive, threading.get_ident(), callers, load())
            return self._loan

    def take_back(self, generator: Any, loan: _Loan) -> Any:
        """End a loan. Returns the borrower's new state, or None if it has drawn nothing."""
        with self._returned:
            if self._loan is not loan:  # another has taken over, and will restore the state
                return None
            state, self._loan = generator.get_state(), None
            generator.set_state(loan.callers_state)
            self._returned.notify_all()
            return None if state.equal(loan.first_state) else state


_lenders: dict[int, _Lender] = defaultdict(_Lender)


class RandomStreams:
    """Makes the streams of one env or one model, and learns which of torch's generators it uses."""

    def __init__(self, owners: Iterable[object] = ()) -> None:
        """`owners` are the objects and functions whose code will be called."""
        self._may_draw = "torch" in sys.modules and refers_to_package(owners, "torch")
        self._uses: set[int] = set()  # by place in `_torch_generators`
        self._calls, self._watch_until, self._stopped_watching = 0, _CALLS_WATCHED, False
        self._callers_state: Any = None

    def new(self, seed: int | None) -> Stream:
        """A stream that begins from this seed.

        With no seed, it goes on from the caller's own state, and leaves that as it is.
        """
        stream = Stream(seed)
        suspected = self._may_draw or self._uses or not self._stopped_watching
        if suspected and "torch" in sys.modules:
            stream.wrapper = _TorchStates(self, stream)
        return stream

    def _call(
        self, own: _TorchStates, function: Callable[..., T], arguments: tuple[object, ...]
    ) -> T:
        """Make one call with a stream's states in torch's generators, and note which it used."""
        self._calls += 1
        loans = self._borrow(own)
        try:
            return function(*arguments)
        finally:
            for place, generator, loan in loans:
                if (state := _lenders[place].take_back(generator, loan)) is not None:
                    self._note_use(place)
                    own.keep(place, state)
            if not self._uses and self._calls >= self._watch_until:
                self._stopped_watching = True
                own.stop_swapping()

    def _borrow(self, own: _TorchStates) -> list[tuple[int, Any, _Loan]]:
        """Borrow the generators that are known to be used, or all while they are being watched."""
        first, own.begun, loans = not own.begun, True, []
        is_early = self._may_draw and self._calls <= _CALLS_EXCLUSIVE
        for place, generator in enumerate(_torch_generators()):
            if first or place in self._uses or self._calls <= self._watch_until:
                load, exclusive = own.loader(place, generator), is_early or place in self._uses
                if loan := _lenders[place].lend(generator, load, exclusive=exclusive):
                    loans.append((place, generator, loan))
        if first and loans:
            before, self._callers_state = self._callers_state, loans[0][2].callers_state
            if before is not None and not before.equal(self._callers_state):
                self._watch_until = self._calls + _CALLS_WATCHED  # an unwatched call may have drawn
        return loans

    def _note_use(self, place: int) -> None:
        if self._stopped_watching and not self._uses:
            _log.warning(
                "an env or a model has begun to draw from torch's global generator after more than "
                "%d calls, so one of its episodes may not have followed its seed",
                _CALLS_WATCHED,
            )
        self._uses.add(place)


class _TorchStates:
    """One stream's states of torch's generators. It is the stream's `wrapper`."""

    def __init__(self, streams: RandomStreams, stream: Stream) -> None:
        self.begun = False
        self._streams, self._stream = streams, weakref.proxy(stream)
        self._states: dict[int, Any] = {}

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        return self._streams._call(self, function, arguments)

    def loader(self, place: int, generator: Any) -> Callable[[], Any]:
        """A function that puts this stream's state into the generator, seeding it at first."""

        def load() -> Any:
            if place in self._states:
                generator.set_state(self._states[place])
            else:
                if self._stream.seed is not None:
                    generator.manual_seed(self._stream.seed)
                self._states[place] = generator.get_state()
            return self._states[place]

        return load

    def keep(self, place: int, state: Any) -> None:
        self._states[place], self._stream.used = state, True

    def stop_swapping(self) -> None:
        self._stream.wrapper = None


def predict_seed(episode_seed: int, predict_index: int) -> int:
    """A seed for one prediction that is the same wherever and in whatever batch it runs."""
    seed, index = (
        int(n % 2**64).to_bytes(8, "little") for n in map(int, (episode_seed, predict_index))
    )
    state = 0xCBF29CE484222325  # FNV-1a, of which only the low 32 bits are wanted
    for byte in seed + b"\xfe" + index:
        state = (state ^ byte) * 0x100000001B3 & 0xFFFFFFFF
    return state
