"""The classes whose arrays are NumPy's. They are also the top-level ones."""

from rlmesh._api.env_factory import EnvFactory
from rlmesh._api.model import Model
from rlmesh._api.remote_env import RemoteEnv

__all__ = ["EnvFactory", "Model", "RemoteEnv"]
