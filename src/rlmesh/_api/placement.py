"""Has a worker serve an env or a model, and replaces it when it is lost."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from typing import Protocol

from rlmesh._api.hosting import Order, Receipt
from rlmesh._remote.address import Address
from rlmesh._remote.dialer import Relocate
from rlmesh._remote.options import DEFAULT_GRACE, DialOptions
from rlmesh._rlmesh import EnvironmentException
from rlmesh._run.driver import Driver
from rlmesh._run.joint import Joint
from rlmesh._run.options import SessionOptions
from rlmesh._run.worker import Worker

_HURRIED_SECONDS = 0.1


class Host(Protocol):
    """One worker, which starts with its first order. `dismiss` and `kill` do not block."""

    def serve(self, order: Order, seconds: float | None) -> Receipt:
        """In place of what it was serving."""

    def obituary(self) -> str | None:
        """How it died, if it has."""

    def dismiss(self) -> None:
        """Have it close what it serves, and end."""

    def wait(self, seconds: float) -> object: ...

    def kill(self) -> None: ...


class Launcher(Protocol):
    shares_files: bool
    """Whether its workers can import what this process can."""

    def open(self) -> None: ...

    def host(self, kind: str) -> Host:
        """For an "env" or a "model"."""

    def close(self) -> None: ...


class Placement:
    def __init__(self, launcher: Launcher, kind: str, options: SessionOptions) -> None:
        self.receipt = Receipt()
        self._launcher, self._kind, self._options = launcher, kind, options
        self._thread, self._replacing = Worker("launcher"), Joint()
        self._hosts = [launcher.host(kind)]
        self._healthy = True
        self._supplied: tuple[Host, str] | None = None

    async def serve(self, order: Order) -> Address:
        if not self._healthy:
            self._hosts[-1].kill()
            self._hosts[:] = [self._hosts[-1], self._launcher.host(self._kind)]
        self._order, self._healthy, self.receipt = order, False, Receipt()
        receipt = await self._thread.submit(self._start, order)
        self._healthy = True
        if receipt.failure:
            error = EnvironmentException if self._kind == "env" else RuntimeError
            raise error(f"a worker could not build its {self._kind}: {receipt.failure}")
        self.receipt, self._latest = receipt, receipt.address
        return Address.parse(receipt.address)

    def _start(self, order: Order) -> Receipt:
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

    def dialling(self) -> DialOptions:
        options = DialOptions(
            # It is listening already, but may be one of many on a busy machine.
            connect_timeout_seconds=60,
            request_timeout_seconds=self._options.request_timeout_seconds,
            workflow_edition=self._options.workflow_edition,
            token=self._order.token,
            skip_proxy=True,
        )
        options.tls_ca = None
        return options

    def way_in(self) -> tuple[Address, DialOptions, Relocate | None]:
        return Address.parse(self._latest), self.dialling(), self.relocate

    def dismiss(self) -> None:
        self._hosts[-1].dismiss() if self._healthy else self._hosts[-1].kill()

    async def relocate(self, lost: Address) -> Address:
        """Where to dial instead. Several clients may have lost the same server."""
        if self._replacing.busy or self.receipt.address in (str(lost), ""):
            await self._replacing.do(self._replace)
        return Address.parse(self.receipt.address)

    async def _replace(self) -> None:
        self.condemn()
        await self.serve(self._order)

    async def obituary(self) -> str | None:
        return await self._thread.submit(self._hosts[-1].obituary)


async def end_all(placements: Sequence[Placement], driver: Driver) -> None:
    """Workers get some time to close, unless the run was interrupted. None outlives this."""
    hosts = [host for placement in placements for host in placement._hosts]

    def wait(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for host in hosts:
            host.wait(max(deadline - time.monotonic(), 0))

    try:
        for placement in placements:
            placement.dismiss()
        await driver.aside(wait, _HURRIED_SECONDS if driver.hurried else 2 * DEFAULT_GRACE)
    finally:
        for host in hosts:
            host.kill()
        for placement in placements:
            placement._thread.stop()
        wait(1)
