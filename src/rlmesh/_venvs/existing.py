"""Checks that an interpreter which the user has named can run an env. It is never changed."""

from __future__ import annotations

import shlex

from rlmesh._rlmesh import TargetError
from rlmesh._secrets import redact
from rlmesh._venvs.installed import Installed
from rlmesh._venvs.installer import uv_executable
from rlmesh._venvs.needs import Needs, name_of
from rlmesh._venvs.probe import Python, probe
from rlmesh._venvs.processes import Stopped


def checked_python(executable: str, needs: Needs, stopped: Stopped) -> Python:
    """Another version of one of the env's own packages is allowed: the user has chosen it."""
    python, own = probe(executable, stopped), needs.of_rlmesh()
    if not own.python.contains(python.version, prereleases=True):
        raise TargetError(f"{executable} is Python {python.version}, but rlmesh needs {own.python}")
    if not python.is_standard:
        raise TargetError(f"{executable} is not CPython with the GIL, which rlmesh needs")
    installed = Installed(python.version, python.path)
    gaps = [gap for gap in installed.gaps(needs) if gap.missing] + installed.gaps(own)
    if not gaps:
        return python
    lacking = list(dict.fromkeys(str(gap.requirement) for gap in gaps))
    absent = [str(gap.requirement) for gap in gaps if gap.missing]
    problems = [f"it lacks {', '.join(dict.fromkeys(absent))}"] * bool(absent)
    problems += [gap.sentence for gap in gaps if not gap.missing]
    # Mending one package must not move another away from its pin.
    met = set(map(name_of, needs.packages)) - {
        name_of(gap.requirement) for gap in installed.gaps(needs) if gap.requirement
    }
    pins = [str(one) for one in needs.packages if one.specifier and name_of(one) in met]
    exclude = needs.exclude - set(map(name_of, own.packages))
    command = _install_command(python, installed, [*lacking, *pins], sorted(exclude))
    raise TargetError(
        redact(
            f"{executable} cannot run the env: {'; '.join(problems)}. To mend it, run: {command}"
        )
    )


def _install_command(
    python: Python, installed: Installed, packages: list[str], exclude: list[str]
) -> str:
    if installed.find("pip") and not exclude:
        return shlex.join([python.executable, "-m", "pip", "install", *packages])
    command = [uv_executable(), "pip", "install", "--python", python.executable, *packages]
    if not exclude:
        return shlex.join(command)
    # pip cannot leave out some dependencies and keep the rest.
    listing = shlex.join(["printf", r"%s\n", *exclude])
    return f"{listing} | {shlex.join([*command, '--excludes', '/dev/stdin'])}"
