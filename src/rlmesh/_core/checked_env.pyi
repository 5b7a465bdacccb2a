from collections.abc import Callable
from typing import Any

class EnvStepper:
    _step: Callable[[Any], Any]
    _caller: Any
    _steps_plainly: bool
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]: ...

class CheckedEnv:
    copies_observations: bool
    def __init__(
        self,
        env: Any,
        check_observation: Callable[[Any], None] | None,
        check_action: Callable[[Any], None] | None,
        check_reward: Callable[[Any], None],
        snapshot: Callable[[Any], Any],
    ) -> None: ...
    def reset(self, seed: Any, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]: ...
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]: ...
