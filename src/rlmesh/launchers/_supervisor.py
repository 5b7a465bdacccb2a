"""Has a worker serve an env or a model, and replaces it when it is lost."""

from __future__ import annotations

import dataclasses
import secrets
import sys
import time
from collections.abc import Sequence
from typing import Any

from rlmesh._options import SessionOptions
from rlmesh._remote.address import Address
from rlmesh._remote.client.connection import Relocate
from rlmesh._remote.options import DEFAULT_GRACE, ConnectOptions
from rlmesh._rlmesh import EnvironmentException
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.future import SingleFlight
from rlmesh._runtime.owner_thread import OwnerThread
from rlmesh.launchers._protocol import Launcher, LaunchRequest, LaunchResult, WorkerHandle
from rlmesh.launchers._shipping.packing import pack

_HURRIED_SECONDS = 0.1


class WorkerSupervisor:
    def __init__(self, launcher: Launcher, kind: str, options: SessionOptions) -> None:
        self.receipt = LaunchResult()
        self._launcher, self._kind, self._options = launcher, kind, options
        self._thread, self._replacing = OwnerThread("launcher"), SingleFlight()
        self._hosts = [launcher.host(kind)]
        self._healthy = True
        self._supplied: tuple[WorkerHandle, str] | None = None

    async def serve(self, order: LaunchRequest) -> Address:
        if not self._healthy:
            self._hosts[-1].kill()
            self._hosts[:] = [self._hosts[-1], self._launcher.host(self._kind)]
        self._order, self._healthy, self.receipt = order, False, LaunchResult()
        receipt = await self._thread.submit(self._start, order)
        self._healthy = True
        if receipt.failure:
            error = EnvironmentException if self._kind == "env" else RuntimeError
            raise error(f"a worker could not build its {self._kind}: {receipt.failure}")
        self.receipt, self._latest = receipt, receipt.address
        return Address.parse(receipt.address)

    def _start(self, order: LaunchRequest) -> LaunchResult:
        *dead, host = self._hosts
        for one in dead:
            one.wait(DEFAULT_GRACE)
        if self._supplied == (host, order.token):
            order = dataclasses.replace(order, shipment=None)
        receipt = host.serve(order, self._options.request_timeout_seconds)
        self._supplied = None if receipt.failure else (host, order.token)
        return receipt

    def condemn(self) -> None:
        """It may be dead or stuck, so the next order goes to a new one."""
        self._healthy = False

    def connect_options(self) -> ConnectOptions:
        options = ConnectOptions(
            # It is listening already, but may be one of many on a busy machine.
            connect_timeout_seconds=60,
            request_timeout_seconds=self._options.request_timeout_seconds,
            workflow_edition=self._options.workflow_edition,
            token=self._order.token,
            skip_proxy=True,
        )
        options.tls_ca = None
        return options

    def way_in(self) -> tuple[Address, ConnectOptions, Relocate | None]:
        return Address.parse(self._latest), self.connect_options(), self.relocate

    def dismiss(self) -> None:
        self._hosts[-1].dismiss() if self._healthy else self._hosts[-1].kill()

    async def relocate(self, lost: Address) -> Address:
        """Where to dial instead. Several clients may have lost the same server."""
        if self._replacing.busy or self.receipt.address in (str(lost), ""):
            await self._replacing.run(self._replace)
        return Address.parse(self.receipt.address)

    async def _replace(self) -> None:
        self.condemn()
        await self.serve(self._order)

    async def exit_reason(self) -> str | None:
        return await self._thread.submit(self._hosts[-1].exit_reason)


async def end_all(placements: Sequence[WorkerSupervisor], driver: Driver) -> None:
    """Workers get some time to close, unless the run was interrupted. None outlives this."""
    hosts = [host for placement in placements for host in placement._hosts]

    def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for host in hosts:
            host.wait(max(deadline - time.monotonic(), 0))

    try:
        for placement in placements:
            placement.dismiss()
        await driver.to_thread(
            wait, _HURRIED_SECONDS if driver.has_cleanup_deadline else 2 * DEFAULT_GRACE
        )
    finally:
        for host in hosts:
            host.kill()
        for placement in placements:
            placement._thread.stop()
        wait(1)


def orders_for(things: Sequence[Any], shares_files: bool) -> list[LaunchRequest]:
    """One for each thing. All share a shipment and a fresh token."""
    shipment, token = pack(things, shares_files=shares_files), secrets.token_urlsafe(32)
    return [
        LaunchRequest(shipment=shipment, index=index, argv=sys.argv, token=token)
        for index in range(len(things))
    ]
