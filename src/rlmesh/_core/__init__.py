"""The compiled hot paths."""

try:
    from rlmesh._core import tally as tally
except ImportError as error:
    raise ImportError(
        "Failed to import _rlmesh native module: rlmesh._core is not compiled for this Python. "
        "Run `pip install .` in the project's folder."
    ) from error
