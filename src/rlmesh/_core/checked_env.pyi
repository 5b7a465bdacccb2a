"""The compiled part of stepping an env in this process."""

from collections.abc import Callable
from typing import Any

class EnvStepper:
    """The `step` of an `Env`, compiled so that the usual step runs none of our Python."""

    _step: Callable[[Any], Any]
    _caller: object
    _steps_plainly: bool
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the env. The flags are bools or, with many lanes, arrays of them."""

class CheckedEnv:
    """An `Env` whose values are checked, and are never shared between it and its caller.

    Each check takes a value, and raises or reports what is wrong with it.
    """

    copies_observations: bool
    def __init__(
        self,
        env: EnvStepper,
        check_observation: Callable[[Any], None] | None,
        check_action: Callable[[Any], None] | None,
        check_reward: Callable[[Any], None],
        snapshot: Callable[[Any], Any],
    ) -> None: ...
    def reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]: ...
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]: ...
