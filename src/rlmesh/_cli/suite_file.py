"""Reads a suite.toml, which docs/suites.md describes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import click
import msgspec

from rlmesh._api.suite import Task, list_tasks
from rlmesh._cli.arguments import load_env, parse_seeds, servers_or_name
from rlmesh._rlmesh import unknown_name
from rlmesh._targets.isolated import Python

S = TypeVar("S", bound="_TaskSettings")
_MAX_BYTES = 16 << 20


class _TaskSettings(msgspec.Struct, kw_only=True):
    """The keys of one task's table. At the top of the file they apply to every task."""

    env: str | None = None
    params: dict[str, Any] = {}
    episodes: int | None = None
    seeds: str | int | list[int] | None = None
    base_seed: int | None = None
    trial_index_base: int | None = None
    max_episode_steps: int | None = None
    max_episode_seconds: float | None = None
    success: Literal["final", "any"] | None = None
    stop_on_success: bool | None = None
    instruction: str | None = None
    execution_horizon: int | None = None
    prefetch_lead: int | None = None
    until_width: float | None = None
    python: str | None = None

    def keywords(self) -> dict[str, Any]:
        """Return the settings that were given, as keywords of `run`."""
        if isinstance(self.seeds, int):
            raise ValueError(
                f'seeds = {self.seeds} could be a count or a seed; write "0..{self.seeds - 1}" or '
                f"[{self.seeds}]"
            )
        given = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        given |= {"seeds": parse_seeds(self.seeds)} if isinstance(self.seeds, str) else {}
        return {k: v for k, v in given.items() if k not in ("env", "params", "tasks", "python")}


class _SuiteSettings(_TaskSettings, kw_only=True):
    """The keys at the top of the file."""

    workers: int | Literal["auto"] | None = None
    retries: int | None = None
    on_error: Literal["raise", "record"] | None = None
    tasks: dict[str, dict[str, Any]] = {}


def _checked(table: Mapping[str, object], kind: type[S]) -> S:
    """Convert a table to `kind`, with a hint for a key that is unknown or in the wrong place."""
    for key in table:
        if key not in kind.__struct_fields__:
            misplaced = key in _SuiteSettings.__struct_fields__
            raise ValueError(
                f"{key!r} is for the whole suite, so it must come before the first [tasks...] line"
                if misplaced
                else unknown_name("key", key, kind.__struct_fields__)
            )
    return msgspec.convert(table, kind)


def _relative_to_suite(word: str, file: Path) -> str:
    """If `word` names a Python file, take its path from the suite's own folder."""
    is_file = re.fullmatch(r"(.*\.py)(:.*)?", word := word.strip())
    return f"{file.parent / Path(is_file[1]).expanduser()}{is_file[2] or ''}" if is_file else word


def _parse(file: Path) -> dict[str, object]:
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    try:
        return msgspec.toml.decode(file.read_text("utf-8-sig"), type=dict[str, Any])
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        hint = '. Text needs straight quotes, as does a name with spaces or accents: [tasks."a b"]'
        raise ValueError(f"{error}{hint}") from None


def _python_in(settings: _TaskSettings, file: Path) -> str | None:
    """The interpreter that it names. A path is taken from the suite's own folder."""
    if (python := settings.python) is None:
        return None
    path = file.parent / Path(python).expanduser()
    return str(path.absolute()) if "/" in python or path.exists() else python


def _as_keyword(python: Python) -> dict[str, Any]:
    return {} if python is None else {"python": python}


def read_suite(file: Path, python: Python = None) -> tuple[dict[str, Task], dict[str, Any]]:
    """Read a suite's tasks, and the keywords of `run` for them all. `python` is the flag's."""
    where, tasks = "", dict[str, Task]()
    try:
        top = _checked(_parse(file), _SuiteSettings)
        shared, planned, python = top.keywords(), {}, python or _python_in(top, file)
        for typed, table in top.tasks.items():
            where, name = f", task {typed!r}", unicodedata.normalize("NFC", typed).strip()
            own = _checked(table, _TaskSettings)
            if not (word := own.env or top.env) or name in planned:
                raise ValueError("there is another of that name" if word else "it has no `env`")
            keywords = own.keywords() | _as_keyword(_python_in(own, file) or python)
            planned[name] = word, top.params | own.params, keywords
        if not (planned or top.env):
            raise ValueError("it has no [tasks.NAME], and no `env` whose variants to take")
    except (OSError, ValueError, msgspec.ValidationError, RecursionError) as error:
        raise click.UsageError(f"{file}{where}: {getattr(error, 'strerror', error)}") from None
    for name, (word, params, keywords) in planned.items():
        env = load_env(_relative_to_suite(word, file), params, keywords.get("python"))
        tasks[name] = Task(env, **keywords)
    if not planned:
        tasks = list_tasks(servers_or_name(_relative_to_suite(top.env or "", file)), python)
        for task in tasks.values():
            task.params = top.params | task.params
            task.options.update(_as_keyword(python))  # type: ignore[typeddict-item]
    return tasks, shared
