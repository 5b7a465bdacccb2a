"""Where a served model is, and how to reach it."""

from __future__ import annotations

import os
from typing import Any

from rlmesh._remote.address import Address, WebAddress
from rlmesh._remote.options import DialOptions
from rlmesh._run.driver import Driver


class RemoteModelCore:
    def __init__(
        self,
        address: str | int | None = None,
        *,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: str | None = None,
        spec: Any = None,
        **options: Any,
    ) -> None:
        """A `ws://` address is of an openpi server, whose `spec` is given here.

        Other keywords: `connect_timeout_seconds`, `request_timeout_seconds`, `token`, `tls_ca`
        and `max_message_bytes`.
        """
        web = None if any((host, port, path, transport)) else WebAddress.parse(address)
        self._address, self.spec = web or Address.of(address, host, port, path, transport), spec
        if spec is not None and web is None:
            raise ValueError("spec= is for a ws:// address; an rlmesh server has its model's own")
        self._dialling = DialOptions(**options)

    @property
    def address(self) -> str:
        return str(self._address)

    async def _shutdown(self, reason: str) -> bool:
        from rlmesh._remote.model_client import ModelClient  # a local run never imports grpc

        if isinstance(self._address, WebAddress):
            return False
        dialer = ModelClient(self._address, self._dialling).dialer
        try:
            return await dialer.shutdown(reason)
        finally:
            dialer.hang_up()

    def shutdown(self, reason: str = "owner shutdown") -> bool:
        """Ask the server to stop. Returns False if it does not allow that."""
        return Driver().run(self._shutdown(reason))

    async def shutdown_async(self, reason: str = "owner shutdown") -> bool:
        return await Driver().run_async(self._shutdown(reason))

    def __repr__(self) -> str:
        return f"RemoteModel({self.address!r})"
