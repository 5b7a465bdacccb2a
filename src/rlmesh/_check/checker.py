"""Decides which checks a target gets, and on which thread its env runs."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from rlmesh._check.env_adapter import check_env_tags, check_local_model, check_served_model
from rlmesh._check.env_episodes import EpisodeChecks, EpisodeLimits, RemakeEnv
from rlmesh._check.findings import Finding, Report
from rlmesh._check.probe_any_server import check_request_ids, probe_handshake
from rlmesh._check.probe_client import ProbeClient, ServedEnv
from rlmesh._check.probe_env_server import probe_env
from rlmesh._check.probe_model_server import probe_model
from rlmesh._data.contract import EnvContract
from rlmesh._envs.autoreset import parse_mode
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import Env
from rlmesh._envs.rendering import choose_renderer_on_import
from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_CONNECT_TIMEOUT, DEFAULT_MESSAGE_BYTES, ConnectOptions
from rlmesh._remote.server.env_server import EnvServer
from rlmesh._remote.wire.schema import EXACT_VALUES, core_pb
from rlmesh._remote.wire.space_codec import read_contract, write_contract
from rlmesh._targets.envs import EnvLike
from rlmesh._targets.isolated import IsolatedEnv
from rlmesh._targets.lookup import env_here
from rlmesh.policies._registry import names_server

_CLOSE_ADVICE = "make close() safe to call"


@dataclass(frozen=True, slots=True)
class Checker:
    """Runs every check that applies to an env or a server, and notes each in its report."""

    report: Report
    limits: EpisodeLimits
    timeout: float
    """For each call to a server, in seconds."""
    model: str | None
    """The word or the address of a model whose adapter is to be checked as well."""
    model_keywords: Mapping[str, object]
    autoreset: str | None
    contracts: list[EnvContract] = field(default_factory=list)
    """That of each env whose episodes it has checked."""

    def check(self, target: EnvLike) -> None:
        """Check a server, given its address, or else an env or an EnvBuilder."""
        if isinstance(target, str):
            with self._connect(target) as client:
                self._check_server(client)
        elif isinstance(target, IsolatedEnv):
            self._check_isolated(target)
        else:
            self._check_local(target)

    def _check_isolated(self, env: IsolatedEnv) -> None:
        """Check the env in its own interpreter, and then a local model in this one."""
        is_local = self.model is not None and not names_server(self.model)
        there = replace(self, model=None, model_keywords={}) if is_local else self
        self.report.findings, contract = env.call(_check_here, there)
        if self.model is not None and is_local:
            if contract is None:
                self.report.skip("it needs an env that can be served", "adapter")
            else:
                message = core_pb.EnvContract.FromString(contract)
                found = read_contract(message, DEFAULT_MESSAGE_BYTES, lanes_alone=False)
                check_local_model(self.model, self.model_keywords, found, self.report)

    def _connect(self, address: str, *, ours: bool = False) -> contextlib.closing[ProbeClient]:
        options = ConnectOptions(
            connect_timeout_seconds=min(self.timeout, DEFAULT_CONNECT_TIMEOUT),
            request_timeout_seconds=self.timeout,
        )
        if ours:  # RLMESH_TLS_CA is meant for other servers
            options.tls_ca = None
        return contextlib.closing(ProbeClient(Address.parse(address), options))

    def _check_server(self, client: ProbeClient) -> None:
        report = self.report
        if (handshake := probe_handshake(client, report)) is None:
            return
        if client.kind == "model":
            probe_model(client, report)
            report.run("request ids", partial(check_request_ids, client))
            report.skip("it needs an env: run `rlmesh check ENV --model ADDRESS`", "adapter")
            return
        probe_env(client, handshake, report, self.limits.count)
        joined: list[ServedEnv] = []

        def join() -> str:
            joined.append(env := ServedEnv(client, client.handshake([EXACT_VALUES]), exact=True))
            if self.autoreset is not None:
                env.contract = replace(env.contract, autoreset_mode=parse_mode(self.autoreset))
            return "none has been played yet"

        def remake() -> ServedEnv:
            client.close_stream()  # a server with a factory makes an env for each stream
            return joined[0]

        if report.run("episodes", join, "they need a contract that can be read"):
            self._check_env(joined[0], remake)

    def _check_env(self, env: Env | ServedEnv, remake: RemakeEnv) -> None:
        """Run the checks that are the same for a local env and a served one."""
        (episodes := EpisodeChecks(env, remake, self.limits)).check(self.report)
        self.contracts.append(env.contract)
        check_env_tags(env.contract, self.report)
        if self.model is not None and names_server(self.model):
            with self._connect(self.model) as client:
                check_served_model(client, env.contract, episodes.first_observation, self.report)
        elif self.model is not None:
            check_local_model(self.model, self.model_keywords, env.contract, self.report)

    def _check_local(self, target: EnvLike) -> None:
        """Build and check an env in this process, and then serve it for the probes.

        Episodes are played directly, as a server would refuse the very values that are wrong.
        """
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

        def remake() -> Env:
            if isinstance(target, EnvBuilder):
                self.report.run("cleanup", destroy, _CLOSE_ADVICE)
                make()
            return built[0]

        if not self.report.run("make", make, "correct the env, or its --env-kwargs"):
            return
        try:
            self._check_env(built[0], remake)
            if not built:
                self.report.skip("the env could not be made again", "serve")
                return
            framework = target.framework if isinstance(target, EnvBuilder) else None
            advice = "`rlmesh serve` refuses this env; correct that first"
            self.report.run("serve", partial(self._serve_and_probe, built[0], framework), advice)
        finally:
            if built:
                self.report.run("cleanup", destroy, _CLOSE_ADVICE)

    def _serve_and_probe(self, env: Env, framework: str | None) -> str:
        """Serve the env on this thread, which has its OpenGL context, and probe it from another."""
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
                with self._connect(server.address, ours=True) as client:
                    if (handshake := probe_handshake(client, self.report)) is not None:
                        probe_env(client, handshake, self.report, self.limits.count)
                finished.set()
            finally:
                server.shutdown()

        threading.Thread(target=probe, daemon=True).start()
        server.serve()
        if not finished.is_set():
            raise RuntimeError("the server stopped before the probes had ended")
        return "it was served on loopback for the checks of the protocol"


def _check_here(
    source: object, keywords: Mapping[str, object], checker: Checker
) -> tuple[dict[str, Finding], bytes | None]:
    """In an isolated env's interpreter, give the findings, and its contract as the wire has it."""
    choose_renderer_on_import()
    checker.check(env_here(source, keywords))
    with contextlib.suppress(IndexError, TypeError, ValueError):
        message = write_contract(checker.contracts[0], exact=True)
        return checker.report.findings, message.SerializeToString()
    return checker.report.findings, None
