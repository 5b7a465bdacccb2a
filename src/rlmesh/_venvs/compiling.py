"""Compiles rlmesh's core for a Python of another version, once."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
import shutil
from pathlib import Path

from rlmesh._rlmesh import RLMeshException
from rlmesh._venvs import extensions
from rlmesh._venvs.cache import Entry, Manifest
from rlmesh._venvs.installer import Installer
from rlmesh._venvs.probe import Python
from rlmesh._venvs.processes import Stopped, how_it_ended, run, say

_CORE = Path(__file__).parents[1] / "_core"
_STEP = re.compile(r"Cythonizing |^building '")


def compiled_core(python: Python, stopped: Stopped) -> Path:
    """A folder of the core's modules, compiled for that Python."""
    sources = sorted(file for file in _CORE.iterdir() if file.suffix in (".pyx", ".pxd", ".h"))
    digests = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest()
        for file in (*sources, Path(extensions.__file__))
    }
    entry = Entry.of("rlmesh-core", [python.suffix, digests])
    return entry.obtain(functools.partial(_compile, python, sources, stopped), stopped) / "modules"


def _check_tools(python: Python, purpose: str) -> None:
    minor = ".".join(python.version.split(".")[:2])
    compiler = shlex.split(os.environ.get("CC", "").strip() or python.compiler)[0]
    if not shutil.which(compiler):
        raise RLMeshException(
            f"cannot {purpose}: the C compiler {compiler!r} is not installed. Install one (on "
            "Debian or Ubuntu: apt install build-essential), or name another in the variable CC"
        )
    if not Path(python.headers, "Python.h").is_file():
        raise RLMeshException(
            f"cannot {purpose}: its headers are not in {python.headers}. Install them (on Debian "
            f"or Ubuntu: apt install python{minor}-dev)"
        )


def _compile(python: Python, sources: list[Path], stopped: Stopped, folder: Path) -> Manifest:
    purpose = f"compile rlmesh for Python {python.version}"
    _check_tools(python, purpose)
    say(f"Compiling rlmesh for Python {python.version}, which is done only once")
    (copy := (work := folder / "work") / extensions.CORE).mkdir(parents=True)
    for source in sources:
        shutil.copyfile(source, copy / source.name)
    for package in (copy, copy.parent):
        (package / "__init__.py").touch()
    shutil.copyfile(extensions.__file__, work / "setup.py")

    installer = Installer(work, purpose, stopped)
    executable = installer.make_venv(python.executable)
    installer.install(extensions.BUILD_REQUIREMENTS, bytecode=False)
    (work / "pyproject.toml").unlink()  # which was for uv, and which setuptools would read

    modules = [source.stem for source in sources if source.suffix == ".pyx"]
    steps = iter(range(1, 2 * len(modules) + 1))  # each becomes C, and then machine code

    def show(line: str) -> None:
        if _STEP.search(line) and (step := next(steps, 0)) and step % 4 == 0:
            say(f"  Step {step} of {2 * len(modules)}")

    status, printed = run(
        [executable, "-u", "setup.py", "build_ext", "--build-lib", "lib"],
        stopped,
        folder=work,
        variables={**os.environ, "TMPDIR": str(work)},  # a killed compiler leaves files there
        on_line=show,
    )
    if status:
        errors = [line for line in printed.splitlines() if re.search(r"\berror\b", line, re.I)]
        said = " ".join(errors[:2] or printed.splitlines()[-2:])[-600:]
        raise RLMeshException(
            f"cannot {purpose}: the build {how_it_ended(status)}, saying: {said}. Check that the "
            "C compiler works, or name another in the variable CC"
        )
    (work / "lib/rlmesh/_core").rename(folder / "modules")
    shutil.rmtree(work)
    return {"python": python.version, "packages": ["(rlmesh's compiled core)"]}
