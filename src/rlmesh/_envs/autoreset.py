"""How a vector env restarts a lane whose episode has ended. It is never guessed.

A wrong mode loses the first step of each episode, or invents an episode of one step.
"""

from __future__ import annotations

import gymnasium

from rlmesh._data.contract import metadata_of
from rlmesh._envs.foreign import comes_from, layers_of, unwrap_env

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"
UNDECLARED = "Undeclared"
KEYWORDS = {NEXT_STEP: "next_step", SAME_STEP: "same_step", DISABLED: "disabled"}
"""Each mode as `autoreset=` spells it."""
# The modules whose vector envs have one mode only, unless they have an `autoreset_mode` attribute.
_LIBRARY_MODES = {
    "stable_baselines3": SAME_STEP,
    "isaaclab": SAME_STEP,
    "envpool": NEXT_STEP,
    "gymnasium.vector.sync_vector_env": NEXT_STEP,
    "gymnasium.vector.async_vector_env": NEXT_STEP,
}
_HOW_TO_DECLARE = (
    'pass autoreset="next_step" if the step after an ending restarts the lane, "same_step" if the '
    'ending step does, or "disabled" if only reset(options={"reset_mask": ...}) does (--autoreset '
    'on the command line); or give the env a metadata dict of its own with an "autoreset_mode". '
    "`rlmesh check` shows how the env behaves"
)


def parse_mode(mode: object) -> str:
    """The mode that a keyword, a name or one of Gymnasium's AutoresetMode stands for."""
    spelt = str(getattr(mode, "value", mode)).replace("_", "").lower()
    for known in KEYWORDS:
        if known.lower() == spelt:
            return known
    raise ValueError(f"the autoreset mode must be one of {list(KEYWORDS.values())}, got {mode!r}")


def library_mode(env: object) -> str | None:
    """The mode of a vector env from a known library, whatever its metadata says."""
    layers = layers_of(env)
    for layer in layers:
        if comes_from(layer, "mani_skill") and getattr(layer, "auto_reset", False):
            return SAME_STEP
        for module, mode in _LIBRARY_MODES.items():
            if comes_from(layer, module):
                return parse_mode(vars(layer).get("autoreset_mode") or mode)
    if comes_from(layers[-1], "mani_skill"):  # its wrapper declares SameStep all the same
        raise ValueError(
            "this ManiSkill env has no autoreset, and its reset() takes no reset_mask; wrap it in "
            "ManiSkillVectorEnv(env, auto_reset=True)"
        )
    return None


def _mode_of_old_release(core: object) -> str | None:
    """The mode of a native vector env of Gymnasium 1.0 or ale-py 0.11.0, which declare none."""
    is_native = comes_from(core, "gymnasium.envs") or comes_from(core, "ale_py")
    return NEXT_STEP if is_native and isinstance(core, gymnasium.vector.VectorEnv) else None


def autoreset_mode(env: object, given: str | None = None) -> str:
    """The env's own mode, else the one `given` as `autoreset=`, else UNDECLARED."""
    own = (
        library_mode(env)
        or getattr(core := unwrap_env(env), "autoreset_mode", None)
        or metadata_of(env).get("autoreset_mode")
        or _mode_of_old_release(core)
    )
    return agreed_mode(parse_mode(own) if own else UNDECLARED, given)


def agreed_mode(own: str, given: str | None) -> str:
    """The mode to use, from the env's `own` and the one `given` by its user.

    If they name different modes, nobody can tell which of them is right, so that is an error.
    """
    if given is None:
        return own
    if own not in (UNDECLARED, mode := parse_mode(given)):
        raise ValueError(
            f"autoreset={given!r} was passed, but the vector env's own mode is {KEYWORDS[own]!r}; "
            'leave autoreset= out, or correct the env\'s metadata["autoreset_mode"]'
        )
    return mode


def refuse_undeclared(mode: str) -> None:
    if mode == UNDECLARED:
        raise ValueError(f"the vector env declares no autoreset mode; {_HOW_TO_DECLARE}")
