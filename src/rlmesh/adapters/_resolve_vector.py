"""The steps that state inputs and actuators have in common."""

from typing import Any, Final

import numpy as np

from rlmesh.adapters._actions import Actuator
from rlmesh.adapters._encodings import ROTATION_DIMS, CustomEncoding, known_encodings
from rlmesh.adapters._errors import AdapterResolutionError
from rlmesh.adapters._inputs import State
from rlmesh.adapters._offers import Offer
from rlmesh.adapters._plan import Op, Scale, Shift

DTYPES: Final = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_PROBES: Final = {
    "quat_xyzw": (0, 0, 0, 1),
    "quat_wxyz": (1, 0, 0, 0),
    "gravity_xyz": (0, 0, -1),
    "rot6d": (1, 0, 0, 0, 1, 0),
    "rot6d_rows": (1, 0, 0, 0, 1, 0),
    "rot6d_rowmajor": (1, 0, 0, 1, 0, 0),
}


def encodings_of(what: str, encoding: Any) -> list[str]:
    known = known_encodings(encoding)
    if encoding is not None and not known:
        raise AdapterResolutionError(
            f"{what} has the unknown encoding {encoding!r}; use one of {list(ROTATION_DIMS)}"
        )
    return known


def paired_encodings(what: str, encoding: Any, env: Offer[Any, Any]) -> tuple[str, str] | None:
    """The env's encoding and the model's, or None if neither side has one."""
    wanted, offered = encodings_of(what, encoding), encodings_of(env.what, env.tag.encoding)
    if bool(wanted) != bool(offered):
        raise AdapterResolutionError(
            f"{what} has encoding {wanted[0] if wanted else None!r}, but {env.what} has "
            f"{offered[0] if offered else None!r}; declare a rotation's encoding on both sides"
        )
    if not wanted:
        return None
    return offered[0], offered[0] if offered[0] in wanted else wanted[0]


def scale_and_offset(what: str, declaration: State | Actuator, width: int) -> list[Op]:
    ops: list[Op] = []
    for name, op in (("scale", Scale), ("offset", Shift)):
        values = getattr(declaration, name)
        if isinstance(values, tuple) and len(values) != width:
            raise AdapterResolutionError(
                f"{what} has {len(values)} values for {name} but {width} elements; "
                "give one number, or one for each element"
            )
        if values is not None:
            ops.append(op(values))
    return ops


def check_custom(what: str, encoding: CustomEncoding, arm: str, check_inverse: bool) -> None:
    what = f"custom encoding {encoding.name!r} of {what}"
    if not callable(getattr(encoding, arm)):
        raise AdapterResolutionError(
            f"{what} needs a callable {arm}, got {getattr(encoding, arm)!r}; code does not travel "
            "in JSON, so resolve where the model's spec is defined"
        )
    if not (check_inverse and callable(encoding.from_base) and callable(encoding.to_base)):
        return
    probe = np.array(_PROBES.get(encoding.base, (0.1, -0.2, 0.3)), float)
    back = np.asarray(encoding.to_base(np.asarray(encoding.from_base(probe.copy()))))
    if back.shape != probe.shape or not np.allclose(back, probe, atol=1e-5):
        raise AdapterResolutionError(
            f"{what} is not its own inverse: to_base(from_base({probe})) gives {back}; "
            "correct it, or pass check_inverse=False"
        )
