"""Which checks a target gets, and on which thread its env runs."""

from __future__ import annotations

import contextlib
import logging
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlmesh._check.adapter import check_env_tags, check_local_model, check_served_model
from rlmesh._check.either_service import probe_handshake, request_ids
from rlmesh._check.env_probes import probe_env
from rlmesh._check.episodes import Caps, Episodes, Renew
from rlmesh._check.findings import Report
from rlmesh._check.model_probes import probe_model
from rlmesh._check.peer import Peer
from rlmesh._check.served_env import ServedEnv
from rlmesh._envs.autoreset import parse_mode
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import Env
from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_CONNECT_TIMEOUT, ConnectOptions
from rlmesh._remote.server.env_server import EnvServer
from rlmesh._remote.wire.schema import EXACT_VALUES
from rlmesh._targets.lookup import is_address

_UNSAFE_CLOSE = "make close() safe to call"


@dataclass(frozen=True, slots=True)
class Checker:
    report: Report
    caps: Caps
    timeout: float
    model: str | None
    model_keywords: dict[str, Any]
    autoreset: str | None

    def check(self, target: Any) -> None:
        """`target` is what `load_env` gives."""
        if isinstance(target, str):
            with self._dial(target) as peer:
                self._check_server(peer)
        else:
            self._check_local(target)

    def _dial(self, address: str, *, ours: bool = False) -> contextlib.closing[Peer]:
        options = ConnectOptions(
            connect_timeout_seconds=min(self.timeout, DEFAULT_CONNECT_TIMEOUT),
            request_timeout_seconds=self.timeout,
        )
        if ours:  # RLMESH_TLS_CA is meant for other servers
            options.tls_ca = None
        return contextlib.closing(Peer(Address.parse(address), options))

    def _check_server(self, peer: Peer) -> None:
        report = self.report
        if (hello := probe_handshake(peer, report)) is None:
            return
        if peer.kind == "model":
            probe_model(peer, report)
            report.run("request ids", partial(request_ids, peer))
            report.skip("it needs an env: run `rlmesh check ENV --model ADDRESS`", "adapter")
            return
        probe_env(peer, hello, report, self.caps.count)
        joined: list[ServedEnv] = []

        def join() -> str:
            joined.append(env := ServedEnv(peer, peer.handshake([EXACT_VALUES]), exact=True))
            if self.autoreset is not None:
                env.contract = replace(env.contract, autoreset_mode=parse_mode(self.autoreset))
            return "none has been played yet"

        def renew() -> ServedEnv:
            peer.leave()  # a server with a factory makes an env for each stream
            return joined[0]

        if report.run("episodes", join, "they need a contract that can be read"):
            self._check_env(joined[0], renew)

    def _check_env(self, env: Env | ServedEnv, renew: Renew) -> None:
        (episodes := Episodes(env, renew, self.caps)).check(self.report)
        check_env_tags(env.contract, self.report)
        if self.model is not None and is_address(self.model):
            with self._dial(self.model) as peer:
                check_served_model(peer, env.contract, episodes.first_observation, self.report)
        elif self.model is not None:
            check_local_model(self.model, self.model_keywords, env.contract, self.report)

    def _check_local(self, target: Any) -> None:
        """Episodes are played directly, as a server would refuse the very values that are wrong."""
        built: list[Env] = []

        def make() -> str:
            if isinstance(target, EnvBuilder):
                built.append(EnvBuilder.of(target, self.autoreset).build())
            else:
                built.append(Env(target, autoreset=self.autoreset))
            return built[0].contract.id

        def destroy() -> str:
            built.pop().destroy()
            return "the env closes"

        def renew() -> Env:
            if isinstance(target, EnvBuilder):
                self.report.run("cleanup", destroy, _UNSAFE_CLOSE)
                make()
            return built[0]

        if not self.report.run("make", make, "correct the env, or its --env-kwargs"):
            return
        try:
            self._check_env(built[0], renew)
            if not built:
                self.report.skip("the env could not be made again", "serve")
                return
            framework = target.framework if isinstance(target, EnvBuilder) else None
            advice = "`rlmesh serve` refuses this env; correct that first"
            self.report.run("serve", partial(self._serve_and_probe, built[0], framework), advice)
        finally:
            if built:
                self.report.run("cleanup", destroy, _UNSAFE_CLOSE)

    def _serve_and_probe(self, env: Env, framework: str | None) -> str:
        """The env stays on this thread, which has its OpenGL context; the probes take another."""
        server = EnvServer(
            env.source,
            port=0,
            framework=framework,
            autoreset=self.autoreset,
            close_env_on_shutdown=False,
        )
        # Each failure is in the report already, so the server need not log it too.
        logging.getLogger("rlmesh").addHandler(logging.NullHandler())
        finished = threading.Event()

        def probe() -> None:
            try:
                with self._dial(server.address, ours=True) as peer:
                    if (hello := probe_handshake(peer, self.report)) is not None:
                        probe_env(peer, hello, self.report, self.caps.count)
                finished.set()
            finally:
                server.shutdown()

        threading.Thread(target=probe, daemon=True).start()
        server.serve()
        if not finished.is_set():
            raise RuntimeError("the server stopped before the probes had ended")
        return "it was served on loopback for the checks of the protocol"
