"""The classes whose arrays are NumPy's. They are also the top-level ones."""

from rlmesh._api.env_factory import EnvFactory
from rlmesh._api.model import Model, RemoteModel
from rlmesh._api.remote_env import RemoteEnv, RemoteVectorEnv

__all__ = ["EnvFactory", "Model", "RemoteEnv", "RemoteModel", "RemoteVectorEnv"]
