"""The bookkeeping of every step: clocks, reward, success flags and latency histograms."""

from collections.abc import Callable, Mapping
from typing import Any

class Series:
    """The count, mean and quantiles of non-negative samples, in constant memory."""
    @property
    def count(self) -> int: ...
    @property
    def total(self) -> float: ...
    def add(self, value: float) -> None: ...
    def quantile(self, q: float) -> float: ...

def as_reward(value: object) -> float:
    """A reward as a float. Envs also return arrays and tensors of one element."""

def truth(value: object) -> int:
    """1 or 0 for true, false, 1 or 0, alone or as the one element of an array. Otherwise -1."""

def succeeded(info: Mapping[Any, Any]) -> bool:
    """Whether the info holds a success flag that is true."""

class Meter:
    """Records the sizes of one kind of request and its reply, and the server's own times."""
    def __init__(self, series: Callable[[str], Series]) -> None: ...
    def record(self, sent: int, received: int, response: Any) -> None: ...

class Tally:
    """The running totals of one episode.

    Call `start`, then `predicted` or `stepped`, around each piece of work. Durations also go, in
    nanoseconds, into the three series, which outlive the episode.
    """

    max_steps: int
    steps: int
    reward: float
    last_reward: float
    success_final: bool | None
    success_any: bool | None
    first_success_step: int | None
    bad_flag: tuple[str, Any] | None
    def __init__(
        self,
        predict_series: Series,
        step_series: Series,
        round_series: Series,
        max_steps: int,
        max_seconds: float,
        stop_on_success: bool,
    ) -> None: ...
    def excuse(self) -> None:
        """Leave the time since `start`, which was spent watching, out of the cap on seconds."""
    def start(self) -> None: ...
    def predicted(self, replayed: bool) -> None: ...
    def stepped(self, reward: object, info: Mapping[Any, Any]) -> bool:
        """Record a step. Returns whether the episode has reached a limit and must end."""
    @property
    def seconds(self) -> float:
        """The time from the end of the reset to the end of the latest step."""
    @property
    def last_ms(self) -> tuple[float, float]:
        """How long the latest prediction and the latest step took."""
    @property
    def mean_ms(self) -> tuple[float, float] | tuple[None, None]:
        """The time spent predicting and stepping, per step."""
