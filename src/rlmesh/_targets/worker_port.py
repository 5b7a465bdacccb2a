"""The run's connection to the env that one of its own workers serves."""

from __future__ import annotations

from rlmesh._remote.client.env_client import EnvClient
from rlmesh._remote.client.env_ports import ServedEnvPort
from rlmesh._rlmesh import LostConnectionError, add_note
from rlmesh.launchers._supervisor import WorkerSupervisor


def client_of(supervisor: WorkerSupervisor) -> EnvClient:
    """A client, not yet connected, of the env that the worker is serving now."""
    location = supervisor.location()
    return EnvClient(location.address, location.options)


class WorkerPort(ServedEnvPort):
    """A worker's env. When its connection is lost, it can say how the worker died."""

    def __init__(self, client: EnvClient, supervisor: WorkerSupervisor) -> None:
        super().__init__(client)
        self.client, self._supervisor = client, supervisor
        client.connection.relocate = supervisor.location().relocate

    async def explain(self, error: Exception) -> None:
        if self.client.connection.lost:
            self._supervisor.mark_unhealthy()
            lost = isinstance(error, LostConnectionError)
            if lost and (reason := await self._supervisor.exit_reason()):
                add_note(error, reason)
