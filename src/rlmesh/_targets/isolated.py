"""An env that only another interpreter can build, and that this process never imports."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlmesh._options import SessionOptions
from rlmesh._runtime.driver import Driver
from rlmesh._venvs.environment import Environment
from rlmesh._venvs.requirements import Requirements
from rlmesh.launchers._shipping.by_name import ByName

if TYPE_CHECKING:
    from rlmesh.launchers._supervisor import WorkerGroup, WorkerSupervisor

Python = str | os.PathLike[str] | None
"""The user's `python=`."""


def environment_for(requirements: Requirements | None, python: Python) -> Environment | None:
    """The other environment in which an env with these needs runs, or None if it runs here."""
    if requirements is None and python is None:
        return None
    environment = Environment(requirements, None if python is None else os.fspath(python))
    if not environment.is_current():
        return environment
    if python is not None and requirements is not None and requirements.unmet():
        environment.prepare()  # which says how to install any package that is missing altogether
    return None


@dataclass(frozen=True, slots=True, kw_only=True)
class IsolatedEnv:
    """Stands for an env, or its factory, in an environment of its own. It can be pickled."""

    environment: Environment
    source: object
    """The word that names it, or else a benchmark's factory."""
    keywords: Mapping[str, object] = field(default_factory=dict)
    file: Path | None = None
    """The user's file that defines it, if it is named so."""

    def by_name(self, function: Callable[..., object], *arguments: object) -> ByName:
        """A call of `function(source, keywords, *arguments)` that its interpreter can make."""
        call = (function, self.source, dict(self.keywords), *arguments)
        return ByName.of(call, self.environment, self.file)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: object,
        stopped: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Make that call in a process of its own, building the environment first if need be."""
        named = self.by_name(function, *arguments)
        return self.environment.prepare(stopped).call(ByName.load, named, stopped=stopped)


class SoleWorker:
    """The one worker that serves the isolated envs of a session, or of a run without `workers`.

    It starts when it is first needed, and then goes from task to task.
    """

    def __init__(self, options: SessionOptions, driver: Driver) -> None:
        self._options, self._driver = options, driver
        self._group: WorkerGroup | None = None
        self._supervisor: WorkerSupervisor | None = None

    async def serve(self, env: ByName) -> WorkerSupervisor:
        """Have it build that env, in place of the one before."""
        from rlmesh.launchers._local import Local
        from rlmesh.launchers._supervisor import WorkerGroup

        if self._group is None:
            settings = self._options.request_timeout_seconds, self._options.workflow_edition
            self._group = WorkerGroup(Local(), self._driver, *settings)
        if self._supervisor is None:
            await self._group.open()
            self._supervisor = self._group.add("env", 1)
        await self._supervisor.serve(*await self._group.pack([env]))
        return self._supervisor

    async def close(self) -> None:
        if self._group is not None:
            await self._group.close()
