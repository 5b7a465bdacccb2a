"""Makes a folder from which another Python can import this rlmesh, and nothing else of ours.

It holds links, so an environment stays valid as rlmesh is edited or installed again.
"""

from __future__ import annotations

import sysconfig
from pathlib import Path

from rlmesh._venvs.cache import Entry, Manifest
from rlmesh._venvs.compiling import compiled_core
from rlmesh._venvs.needs import own_metadata
from rlmesh._venvs.probe import Python
from rlmesh._venvs.processes import Stopped, run
from rlmesh._version import __version__

_PACKAGE = Path(__file__).absolute().parents[1]


def linked_package(python: Python, stopped: Stopped) -> Path:
    """The folder to put on that Python's path."""
    same_abi = python.suffix == sysconfig.get_config_var("EXT_SUFFIX")
    links = {"rlmesh": str(_PACKAGE)} if same_abi else _each_file(compiled_core(python, stopped))
    # With this, `importlib.metadata` there tells of this rlmesh, even if another is installed.
    fields = ("Metadata-Version", "Name", "Version", "Requires-Python", "Requires-Dist")
    metadata = [f"{name}: {text}\n" for name in fields for text in own_metadata().get_all(name, ())]

    def build(folder: Path) -> Manifest:
        for name, target in links.items():
            (link := folder / "path" / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        (info := folder / f"path/rlmesh-{__version__}.dist-info").mkdir()
        (info / "METADATA").write_text("".join(metadata), "utf-8")
        if not same_abi:
            run([python.executable, "-B", "-m", "compileall", "-q", "path"], stopped, folder=folder)
        return {}

    return Entry.of("rlmesh-links", [links, metadata]).obtain(build, stopped) / "path"


def _each_file(core: Path) -> dict[str, str]:
    """A link for each file, so that the other Python writes its bytecode in the cache."""
    ours = {
        str(file.relative_to(_PACKAGE.parent)): str(file)
        for file in _PACKAGE.rglob("*")
        if file.is_file() and file.suffix not in (".pyc", ".so")
    }
    return ours | {f"rlmesh/_core/{file.name}": str(file) for file in core.iterdir()}
