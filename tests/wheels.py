"""A package index in a folder, with tiny wheels that the tests make."""

import importlib.metadata
import os
import re
import sys
import zipfile
from pathlib import Path

import lazy_loader
import numpy
import packaging

from rlmesh._venvs.requirements import Requirements


def wheel(folder, name, version, *requires, files=None):
    """Writes a wheel whose one module has the wheel's name and knows its version."""
    module = re.sub(r"[-.]", "_", name)
    info = f"{module}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {one}" for one in requires]
    fields += [f"Provides-Extra: {one}" for one in re.findall(r"extra == '(\w+)'", str(fields))]
    files = ({f"{module}.py": f"VERSION = {version!r}"} if files is None else files) | {
        f"{info}/METADATA": "\n".join(fields),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{module}-{version}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return path


class Index:
    """At first it has a wheel for each package that rlmesh needs.

    They are empty, so that a build takes no time, but lead to the real ones that `import rlmesh`
    and `Requirements.unmet` use.
    """

    def __init__(self, folder):
        self.folder, self.url = folder, folder.as_uri()
        (real := folder / ".real").mkdir(parents=True)
        for module in (lazy_loader, numpy, packaging):
            (real / module.__name__).symlink_to(Path(module.__file__).parent)
        for one in Requirements()._needs().of_rlmesh().packages:
            version = importlib.metadata.version(one.name)
            self.add(one.name, version, files={f"{one.name}.pth": str(real)})

    def add(self, name, version, *requires, files=None):
        path = wheel(self.folder / name, name, version, *requires, files=files)
        links = (f'<a href="{file.name}">{file.name}</a>' for file in path.parent.glob("*.whl"))
        (path.parent / "index.html").write_text("\n".join(links))
        return path


def use_only(index, folder, monkeypatch):
    """Points uv at that index alone, and gives it and rlmesh empty caches in `folder`."""
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_CACHE_DIR", str(folder / "uv"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "settings"))
    monkeypatch.setenv("RLMESH_CACHE_DIR", str(folder / "cache"))


def evaluate(interpreter, expression):
    """The value of an expression there, in which `load` imports a module."""
    return interpreter.call(
        eval, f"(lambda load: ({expression}))(__import__('importlib').import_module)"
    )


def installed_in(interpreter):
    """The version of each package in its own site-packages."""
    version = "python{}.{}".format(*sys.version_info)
    site = Path(interpreter.executable).parents[1] / "lib" / version / "site-packages"
    return {one.name: one.version for one in importlib.metadata.distributions(path=[str(site)])}
