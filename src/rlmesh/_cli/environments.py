"""`rlmesh environments`, which lists and removes the environments that were built for envs."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

import click

from rlmesh._rlmesh import RLMeshException, unknown_name
from rlmesh.results.text import aligned


@click.group(invoke_without_command=True)
@click.pass_context
def environments(context: click.Context) -> None:
    """List or remove the Python environments built for envs.

    They are kept in RLMESH_CACHE_DIR, or else in the user's cache folder. One that is removed is
    built again when it is next needed.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_environments)


def _megabytes(folder: Path) -> str:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # a build or a removal is going on
                size += os.lstat(os.path.join(parent, name)).st_size
    return f"{size / 1e6:,.0f} MB"


@environments.command("list")
def list_environments() -> None:
    """Show each environment, with its size, its Python and the packages that were asked for."""
    from rlmesh._venvs.cache import Entry, cache_folder

    rows = []
    for entry in Entry.every():
        build = next(iter(entry.builds()), None)
        if build is None:
            rows.append([entry.name, _megabytes(entry.folder), "", "", "(unfinished)"])
        elif build.manifest:  # a folder of links to rlmesh has nothing to show
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(build.last_used))
            python, packages = build.manifest["python"], ", ".join(build.manifest["packages"])
            rows.append([entry.name, _megabytes(entry.folder), python, used, packages])
    if rows:
        click.echo(aligned([["Name", "Size", "Python", "Last used", "Packages"], *rows], names=5))
    else:
        click.echo(f"There are no environments in {cache_folder()}.")


@environments.command("remove")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Remove every environment.")
def remove_environments(names: tuple[str, ...], everything: bool) -> None:
    """Remove environments. One that is in use, or is being built, is left alone."""
    from rlmesh._venvs.cache import Entry

    if bool(names) == everything:
        raise click.UsageError("give either names from `rlmesh environments list`, or --all")
    entries = {entry.name: entry for entry in Entry.every()}
    for name in names:
        if name not in entries:
            raise click.UsageError(
                unknown_name("environment", name, entries)
                if entries
                else "there are no environments"
            )
    refusals = []
    for name in dict.fromkeys(names or entries):
        try:
            entries[name].remove()
        except RLMeshException as error:
            refusals.append(str(error))
        else:
            click.echo(f"Removed {name}")
    if refusals:
        raise RLMeshException(f"{'; '.join(refusals)}; try again once that has ended")
