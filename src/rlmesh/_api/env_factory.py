"""EnvFactory, as users subclass it."""

from __future__ import annotations

from typing import Any

from rlmesh._api.describe import describe
from rlmesh._data.contract import choose_edition
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.factory import FactoryCore
from rlmesh._remote.options import ServeOptions
from rlmesh._remote.server.env_server import EnvServer


class EnvFactory(FactoryCore):
    """Override `make`, and declare the env's `tags`, `success` rule and `params` beside it.

    Prefer a factory to an env object for anything that renders: the env is then built on the
    thread that will step it, and each client of a server gets its own.
    """

    def serve(
        self,
        address: str | int,
        *,
        num_envs: int = 1,
        vectorization_mode: str | None = None,
        options: ServeOptions | None = None,
        framework: str | None = None,
        device: object = None,
        autoreset: str | None = None,
        workflow_edition: str | None = None,
        **make_kwargs: object,
    ) -> None:
        """Serve until stopped, building envs for each client.

        `num_envs` serves that many lanes or, with a `vectorization_mode` of "sync" or "async", an
        untagged Gymnasium vector env. `autoreset` is for a `make` that returns a vector env which
        does not say how it restarts its lanes.
        """
        choose_edition(
            workflow_edition, (options or ServeOptions()).workflow_edition, self.workflow_edition
        )
        builder = EnvBuilder(self, make_kwargs, num_envs, vectorization_mode, served_here=True)
        server = EnvServer(
            builder,
            address,
            options=options,
            framework=framework,
            device=device,
            autoreset=autoreset,
        )
        server._serve()

    @classmethod
    def describe(cls) -> dict[str, Any]:
        return describe(cls)
