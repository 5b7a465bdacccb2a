"""Serve envs and policies over gRPC, match them by role, and evaluate one on the other."""

import lazy_loader as _lazy_loader

from rlmesh import _core as _core  # now, so that a missing build is the error that users see

# The names are those of __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
