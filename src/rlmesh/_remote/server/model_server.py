"""ModelServer: a model behind a socket."""

from __future__ import annotations

from typing import Literal

from rlmesh._data.arguments import whole_number
from rlmesh._models.core import LocalModel, ModelCore, is_local_model
from rlmesh._models.replicas import Replicas
from rlmesh._remote.address import Address
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.server import Server
from rlmesh._runtime.driver import Driver
from rlmesh._runtime.owner_thread import OwnerThread


class ModelServer(Server):
    """Serves a model. It binds at once; `serve()` then blocks, and `start()` does not.

    Predictions from all clients share batches. The model is closed when the server stops.
    """

    def __init__(
        self,
        model: LocalModel,
        address: str | int | None = None,
        *,
        options: ServeOptions | None = None,
        replicas: int = 1,
        protocol: Literal["rlmesh", "openpi"] = "rlmesh",
    ) -> None:
        from rlmesh._remote.server.endpoint import GrpcEndpoint  # a local run never imports grpc
        from rlmesh._remote.server.model_service import ModelService

        if protocol not in ("rlmesh", "openpi"):
            raise ValueError(f'protocol must be "rlmesh" or "openpi", got {protocol!r}')
        if protocol == "openpi":  # first, so that a missing extra does not wait for the weights
            from rlmesh._remote.openpi.server import OpenpiEndpoint
        where, options = Address.of(address), options or ServeOptions()
        super().__init__(where, options)
        if not is_local_model(model):
            raise TypeError(f"model must be a Model or a Model subclass, got {model!r}")
        # A lone model runs on the scheduler's own thread. Several must leave that free.
        count, driver = whole_number("replicas", replicas, 1), Driver()
        if count == 1 and not isinstance(model, ModelCore):
            model = model()
        model_thread = self._thread if count == 1 else OwnerThread("model", pinned=True)
        instances = Replicas(model, count, driver, model_thread)
        driver.run(instances.open(None))

        def close() -> None:
            try:
                driver.run(instances.close(served=True))
            finally:
                model_thread.stop()

        limit, provenance = options.max_message_bytes, instances.reporter()
        self._service = service = ModelService(
            instances.bind,
            count,
            close,
            driver,
            self._thread,
            limit,
            provenance,
            instances.read_content,
        )
        if protocol == "openpi":
            binding = instances.bind_for_openpi()
            self._endpoint = OpenpiEndpoint(service, binding, where, options, provenance)
        else:
            self._endpoint = GrpcEndpoint(service, where, options)
        self._description = f"model on {self.address} ({type(instances.model).__name__})"

    def _before_serving(self, *, here: bool) -> None:
        self._service.start()
