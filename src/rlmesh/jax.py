"""The classes whose arrays are jax's. On the CPU they share NumPy's memory where they can."""

from rlmesh import numpy as _numpy
from rlmesh._data.frameworks import require as _require

__all__ = ["EnvFactory", "Model", "RemoteEnv", "RemoteModel", "RemoteVectorEnv"]

_require("jax")


class _Tensors:
    """Says which framework the classes below convert their arrays to."""

    _rlmesh_framework = "jax"


class Model(_Tensors, _numpy.Model):
    """Its inputs are put on `device`, if that is set."""


class EnvFactory(_Tensors, _numpy.EnvFactory):
    """Its envs take their actions as tensors."""


class RemoteEnv(_Tensors, _numpy.RemoteEnv):  # type: ignore[misc]
    """Its observations are put on `device`, if that is given."""


class RemoteVectorEnv(_Tensors, _numpy.RemoteVectorEnv):
    """Its observations, rewards and flags are put on `device`, if that is given."""


RemoteModel = _numpy.RemoteModel  # its actions are in the env's framework, whichever that is
