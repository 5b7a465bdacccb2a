"""Policy loaders, which turn a word such as `policy.py` or `127.0.0.1:5556` into a model.

Each public module here is a `Loader`. To ship another, add one module with the functions `accepts`
and `load`; nothing else needs an edit. It must import its own library inside `load`, since every
loader is imported whenever a model is named. Other packages declare theirs in the entry-point
group `rlmesh.policies`.
"""

from rlmesh.policies._loader import Loader

__all__ = ["Loader"]
