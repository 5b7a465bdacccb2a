"""Launchers start the workers of a run. Pass one as `launcher=`, or write your own."""

import lazy_loader as _lazy_loader

# The names are those of __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
