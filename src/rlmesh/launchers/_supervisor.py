"""A run's side of its workers: it starts them through a launcher, replaces them and ends them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import secrets
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Literal

from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_GRACE, ConnectOptions, ServerLocation
from rlmesh._rlmesh import EnvironmentException
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh.launchers._protocol import (
    Launcher,
    LaunchRequest,
    LaunchResult,
    WorkerHandle,
    WorkerInfo,
)
from rlmesh.launchers._shipping.by_name import ByName
from rlmesh.launchers._shipping.packing import pack

_SECONDS_AFTER_INTERRUPTION = 0.1
_CONNECT_SECONDS = 60  # a worker is listening already, but may be one of many on a busy machine


class WorkerSupervisor:
    """Has one worker serve an env or a model, and starts another in its place if it is lost."""

    def __init__(
        self,
        launcher: Launcher,
        info: WorkerInfo,
        timeout: float | None,
        edition: str | None,
    ) -> None:
        self._create = partial(launcher.create_worker, info)
        self.handles = [self._create()]
        """The present worker is the last. The one before it may still be exiting."""
        self.thread = OwnerThread("launcher")
        self._info, self._timeout, self._edition = info, timeout, edition
        self._replacing = SingleFlight()
        self._healthy, self._serving = True, False
        self._supplied: tuple[WorkerHandle, str] | None = None

    async def serve(self, request: LaunchRequest) -> LaunchResult:
        """Have the worker serve this in place of what it was serving."""
        if not self._healthy:
            self.handles[-1].kill()
            self.handles[:] = [self.handles[-1], self._create()]
        self._request, self._healthy, self._serving = request, False, False
        result = await self.thread.submit(self._send, request)
        self._healthy = True
        if result.failure:
            error = EnvironmentException if (kind := self._info.kind) == "env" else RuntimeError
            raise error(f"a worker could not build its {kind}: {result.failure}")
        self._address, self._serving = Address.parse(result.address), True
        return result

    def _send(self, request: LaunchRequest) -> LaunchResult:
        *replaced, handle = self.handles
        for old in replaced:
            old.wait(DEFAULT_GRACE)
        request = dataclasses.replace(request, worker=self._info.index)
        if self._supplied == (handle, request.token) and request.environment is None:
            request = dataclasses.replace(request, shipment=None)
        result = handle.serve(request, self._timeout)
        self._supplied = None if result.failure else (handle, request.token)
        return result

    def location(self) -> ServerLocation:
        """Where the worker last said that it serves, and how to connect to it."""
        options = ConnectOptions(
            connect_timeout_seconds=_CONNECT_SECONDS,
            request_timeout_seconds=self._timeout,
            workflow_edition=self._edition,
            token=self._request.token,
            skip_proxy=True,
        )
        options.tls_ca = None  # RLMESH_TLS_CA is meant for other servers
        return ServerLocation(self._address, options, self._relocate)

    async def _relocate(self, lost: Address) -> Address:
        """Several clients may have lost the same server, and only the first replaces it."""
        if self._replacing.busy or not self._serving or self._address == lost:
            await self._replacing.run(self._replace)
        return self._address

    async def _replace(self) -> None:
        self.mark_unhealthy()
        await self.serve(self._request)

    def mark_unhealthy(self) -> None:
        """The worker may be dead or stuck, so the next request goes to a new one."""
        self._healthy = False

    def stop(self) -> None:
        """End the worker, without waiting: politely if it is healthy."""
        self.handles[-1].stop() if self._healthy else self.handles[-1].kill()

    async def exit_reason(self) -> str | None:
        return await self.thread.submit(self.handles[-1].exit_reason)


class WorkerGroup:
    """All the workers of one run, and its use of the launcher. None outlives `close`."""

    def __init__(
        self, launcher: Launcher, driver: Driver, timeout: float | None, edition: str | None
    ) -> None:
        """`timeout` is for each request to a worker, and `edition` is the workflow's."""
        self._launcher, self._driver, self._settings = launcher, driver, (timeout, edition)
        self._supervisors: dict[str, list[WorkerSupervisor]] = {"env": [], "model": []}
        # On one thread, so that closing waits for an opening that was cancelled.
        self._thread, self._opened = OwnerThread("launcher"), False

    async def open(self) -> None:
        await self._driver.call(self._thread, self._open_launcher)

    def _open_launcher(self) -> None:
        self._launcher.open()
        self._opened = True

    def _close_launcher(self) -> None:
        if self._opened:
            self._launcher.close()

    async def pack(self, things: Sequence[object]) -> list[LaunchRequest]:
        """A request for each env builder, model or call by name.

        All but the last kind share one shipment, and so one fresh token.
        """
        return await self._driver.to_thread(self._pack, things)

    def _pack(self, things: Sequence[object]) -> list[LaunchRequest]:
        shares_files, token = self._launcher.shares_files, secrets.token_urlsafe(32)
        roots = [thing for thing in things if not isinstance(thing, ByName)]
        shipment = pack(roots, shares_files=shares_files) if roots else None
        places, request = itertools.count(), partial(LaunchRequest, argv=sys.argv)
        return [
            request(
                shipment=thing if shares_files else thing.with_sources(),
                index=0,
                token=secrets.token_urlsafe(32),
                environment=thing.environment,
            )
            if isinstance(thing, ByName)
            else request(shipment=shipment, index=next(places), token=token)
            for thing in things
        ]

    def add(self, kind: Literal["env", "model"], count: int) -> WorkerSupervisor:
        """One more worker, of the `count` of its kind that are expected."""
        info = WorkerInfo(kind=kind, index=len(self._supervisors[kind]), count=count)
        self._supervisors[kind].append(WorkerSupervisor(self._launcher, info, *self._settings))
        return self._supervisors[kind][-1]

    async def close(self) -> None:
        try:
            await self._end_workers()
        finally:
            try:
                await self._driver.call(self._thread, self._close_launcher, essential=True)
            finally:
                self._thread.stop()

    async def _end_workers(self) -> None:
        """They get some time to close what they serve, unless the run was interrupted."""
        supervisors = [one for of_kind in self._supervisors.values() for one in of_kind]
        handles = [handle for supervisor in supervisors for handle in supervisor.handles]

        def wait(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            for handle in handles:
                handle.wait(max(deadline - time.monotonic(), 0))

        with contextlib.ExitStack() as last:  # so that one handle's error spares no other worker
            last.callback(wait, 1)
            for supervisor in supervisors:
                last.callback(supervisor.thread.stop)
            for handle in handles:
                last.callback(handle.kill)
            for supervisor in supervisors:
                supervisor.stop()
            interrupted = self._driver.has_cleanup_deadline
            seconds = _SECONDS_AFTER_INTERRUPTION if interrupted else 2 * DEFAULT_GRACE
            await self._driver.to_thread(wait, seconds)
