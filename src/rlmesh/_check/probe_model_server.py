"""Probes a model server's session, and what its model makes of an env."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from rlmesh._check.findings import Report, require
from rlmesh._check.probe_any_server import probe_stream
from rlmesh._check.probe_client import ProbeClient
from rlmesh._data.contract import EDITIONS, EnvContract
from rlmesh._data.values import Observation
from rlmesh._remote.wire.schema import EXACT_VALUES, MODEL_SESSION, capabilities_of, spaces_pb
from rlmesh._remote.wire.space_codec import write_contract
from rlmesh._remote.wire.value_codec import Codecs


def _context() -> dict[str, str]:
    """Make a context with a new env id, since some servers share their state among all streams."""
    return {"env_id": f"check-{uuid.uuid4()}"}


def probe_model(client: ProbeClient, report: Report, prefix: str = "") -> None:
    """Run the probes of a model server that need no env."""
    probe_stream(client, report, prefix)
    advice = "answer each with an error, and keep the stream open"
    report.run(f"{prefix}bad request", partial(_bad_requests, client), advice)
    advice = "accept reset_adapter and release_adapter for any env_id"
    report.run(f"{prefix}release", partial(_release_unknown, client), advice)


def _bad_requests(client: ProbeClient) -> str:
    stream = client.join()
    response = stream.post("predict", context=_context(), episode_info=[{"episode_id": "check"}])
    require(response.HasField("error"), "a prediction for an unresolved env was accepted")
    response = stream.post("resolve_adapter", context={"env_id": ""})
    require(response.HasField("error"), "an empty env_id was accepted")
    return "an unresolved env and an empty env_id are refused"


def _release_unknown(client: ProbeClient) -> str:
    stream, context = client.join(), _context()
    stream.ask("reset_adapter", context=context, episode_ids=["check"])
    stream.ask("release_adapter", context=context)
    return "unknown episodes and envs are accepted"


class ServedAdapter:
    """The adapter that a model server resolves for one env, and the probes that need it."""

    def __init__(self, client: ProbeClient, handshake: Any, contract: EnvContract) -> None:
        self._client, self._contract, self._context = client, contract, _context()
        self._extensions = capabilities_of(handshake.base) & {EXACT_VALUES, MODEL_SESSION}
        self._exact = EXACT_VALUES in self._extensions

    @contextlib.contextmanager
    def _resolved(self) -> Iterator[tuple[Any, Any]]:
        """Resolve the adapter, yield the reply and the env's spec, and release it."""
        stream, spec = self._client.join(), write_contract(self._contract, exact=self._exact).spec
        reply = stream.ask(
            "resolve_adapter",
            context=self._context,
            env_spec=spec,
            selected_workflow_edition=EDITIONS[-1],
            extensions=self._extensions,
        )
        try:
            yield reply, spec
        finally:
            if not stream.ended:
                stream.post("release_adapter", context=self._context)

    def adapter(self) -> tuple[str | None, list[tuple[str, str]]]:
        """Return its description, or None if the server does not tell, and its advisories."""
        with self._resolved() as (reply, _):
            notes = [(note.severity, note.message) for note in reply.advisories]
            return reply.description if MODEL_SESSION in reply.extensions else None, notes

    def predict(self, observation: Observation) -> str:
        """Probe that one observation gets one action, in the env's action space."""
        with self._resolved() as (_, spec):
            codecs = Codecs(self._contract, spec)
            data = bytes(codecs.observations[1].encode(observation, self._exact))
            reply = self._client.join().ask(
                "predict",
                context=self._context,
                observation=spaces_pb.SpaceValue.FromString(data),
                episode_info=[{"episode_id": str(uuid.uuid4()), "seed": 0}],
            )
        require(reply.context.env_id == self._context["env_id"], "the context is not repeated")
        require(len(reply.actions) == 1, f"{len(reply.actions)} actions came for a horizon of 1")
        codecs.actions[1].decode(reply.actions[0].SerializeToString())
        return "the env's first observation gets one action, of the right form"
