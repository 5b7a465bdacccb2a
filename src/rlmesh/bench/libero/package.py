"""Imports LIBERO without a prompt or a trace on the machine, and reads its files without torch."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlmesh._envs.rendering import require_renderer

_ARRAY_PARTS = {
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): codecs.encode,
}
_importing = threading.Lock()


def import_libero(assets: Path) -> Any:
    """Import and return `libero.libero`, with its `envs`, and have it use these assets."""
    require_renderer()
    with _importing:
        if "robosuite" not in sys.modules:
            _import_robosuite()
        libero: Any = sys.modules.get("libero.libero") or _import_without_config()
        libero._assets_path_cache = str(assets)
        import_module("libero.libero.envs")
    return libero


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for a while."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _import_robosuite() -> None:
    from rlmesh._venvs.cache import cache_folder

    # robosuite takes its settings from this module, and warns if there is none. By default it logs
    # to a file in /tmp, which another user may own, and overrules the choice of renderer.
    settings = ModuleType("robosuite.macros_private")
    vars(settings).update(FILE_LOGGING_LEVEL=None, MUJOCO_GPU_RENDERING=False)
    sys.modules[settings.__name__] = settings
    # By default Numba keeps what it compiles inside the package.
    with _variable(
        "NUMBA_CACHE_DIR", os.getenv("NUMBA_CACHE_DIR") or str(cache_folder() / "numba")
    ):
        import_module("robosuite")


def _import_without_config() -> Any:
    """LIBERO's import asks a question unless it finds a config, which its envs never read."""
    with tempfile.TemporaryDirectory() as folder, _variable("LIBERO_CONFIG_PATH", folder):
        Path(folder, "config.yaml").touch()
        libero: Any = import_module("libero.libero")
    # Other code in this process may want the user's own.
    libero.libero_config_path = os.environ.get("LIBERO_CONFIG_PATH", str(Path.home() / ".libero"))
    libero.config_file = os.path.join(libero.libero_config_path, "config.yaml")
    return libero


def task_files(libero: Any, suite: str, task: str) -> tuple[Path, Path]:
    """The task's BDDL file, and the file of its start states."""
    root, folder = Path(libero.__file__).parent, suite.replace("-", "_")
    return (
        root / "bddl_files" / folder / f"{task}.bddl",
        root / "init_files" / folder / f"{task}.pruned_init",
    )


class _ArrayUnpickler(pickle.Unpickler):
    """Loads a NumPy array, and refuses anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"start states must be an array, not {module}.{name}")
        return _ARRAY_PARTS[module, name]


def read_start_states(file: Path) -> NDArray[np.float64]:
    """Read what `torch.save` made of a NumPy array, which is a plain pickle in a zip file."""
    with zipfile.ZipFile(file) as archive, archive.open("archive/data.pkl") as data:
        return np.asarray(_ArrayUnpickler(data).load())
