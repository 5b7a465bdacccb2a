"""Checks that an interpreter which the user has named can run an env. It is never changed."""

from __future__ import annotations

import shlex

from packaging.requirements import Requirement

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
    absent = [gap for gap in installed.gaps(needs) if gap.missing]
    if not (gaps := absent + installed.gaps(own)):
        return python
    names = dict.fromkeys(str(gap.requirement) for gap in gaps if gap.missing)
    problems = [f"it lacks {', '.join(names)}"] * bool(names)
    problems += [gap.sentence for gap in gaps if not gap.missing]
    command = _install_command(python, needs, [gap.requirement for gap in gaps if gap.requirement])
    raise TargetError(
        redact(
            f"{executable} cannot run the env: {'; '.join(problems)}. To mend it, run: {command}"
        )
    )


def _install_command(python: Python, needs: Needs, lacking: list[Requirement]) -> str:
    installed = Installed(python.version, python.path)
    differing = {name_of(gap.requirement) for gap in installed.gaps(needs) if gap.requirement}
    chosen = differing - set(map(name_of, lacking))
    # The other pins are repeated, so that installing one package does not move another.
    pins = [
        one
        for one in filter(installed.applies, needs.packages)
        if one.specifier and name_of(one) not in chosen
    ]
    packages = dict.fromkeys(
        f"{one.name} @ {urls[0]}" if (urls := needs.urls(one)) else str(one)
        for one in (*lacking, *pins)
    )
    indexes = [f"--index={index['url']}" for index in needs.uv.get("index", ()) if "url" in index]
    exclude = needs.left_out()
    if installed.find("pip") and not exclude and not indexes:
        return shlex.join([python.executable, "-m", "pip", "install", *packages])
    command = [
        uv_executable(),
        "pip",
        "install",
        "--python",
        python.executable,
        *indexes,
        *packages,
    ]
    if not exclude:
        return shlex.join(command)
    # pip cannot leave out some dependencies and keep the rest.
    listing = shlex.join(["printf", r"%s\n", *exclude])
    return f"{listing} | {shlex.join([*command, '--excludes', '/dev/stdin'])}"
