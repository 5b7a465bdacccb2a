"""The rules of a model session, and what a served model makes of an env."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from rlmesh._check.either_service import probe_stream
from rlmesh._check.findings import Report, require
from rlmesh._check.peer import Peer
from rlmesh._data.contract import EDITIONS, EnvContract
from rlmesh._remote.wire.schema import EXACT_VALUES, MODEL_SESSION, capabilities_of, spaces_pb
from rlmesh._remote.wire.space_codec import write_contract
from rlmesh._remote.wire.value_codec import Codecs


def _context() -> dict[str, str]:
    """Under a name of its own, since some servers share their state among all streams."""
    return {"env_id": f"check-{uuid.uuid4()}"}


def probe_model(peer: Peer, report: Report, prefix: str = "") -> None:
    """All that needs no env."""
    probe_stream(peer, report, prefix)
    advice = "answer each with an error, and keep the stream open"
    report.run(f"{prefix}bad request", partial(_bad_requests, peer), advice)
    advice = "accept reset_adapter and release_adapter for any env_id"
    report.run(f"{prefix}release", partial(_release_unknown, peer), advice)


def _bad_requests(peer: Peer) -> str:
    stream = peer.join()
    response = stream.post("predict", context=_context(), episode_info=[{"episode_id": "check"}])
    require(response.HasField("error"), "a prediction for an unresolved env was accepted")
    response = stream.post("resolve_adapter", context={"env_id": ""})
    require(response.HasField("error"), "an empty env_id was accepted")
    return "an unresolved env and an empty env_id are refused"


def _release_unknown(peer: Peer) -> str:
    stream, context = peer.join(), _context()
    stream.ask("reset_adapter", context=context, episode_ids=["check"])
    stream.ask("release_adapter", context=context)
    return "unknown episodes and envs are accepted"


class ServedPairing:
    def __init__(self, peer: Peer, hello: Any, contract: EnvContract) -> None:
        self._peer, self._contract, self._context = peer, contract, _context()
        self._extensions = capabilities_of(hello.base) & {EXACT_VALUES, MODEL_SESSION}
        self._exact = EXACT_VALUES in self._extensions

    @contextlib.contextmanager
    def _resolved(self) -> Iterator[tuple[Any, Any]]:
        stream, spec = self._peer.join(), write_contract(self._contract, exact=self._exact).spec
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
        """Its description, or None if the server does not tell, and its advisories."""
        with self._resolved() as (reply, _):
            notes = [(note.severity, note.message) for note in reply.advisories]
            return reply.description if MODEL_SESSION in reply.extensions else None, notes

    def predict(self, observation: Any) -> str:
        with self._resolved() as (_, spec):
            codecs = Codecs(self._contract, spec)
            data = bytes(codecs.observations[1].encode(observation, self._exact))
            reply = self._peer.join().ask(
                "predict",
                context=self._context,
                observation=spaces_pb.SpaceValue.FromString(data),
                episode_info=[{"episode_id": str(uuid.uuid4()), "seed": 0}],
            )
        require(reply.context.env_id == self._context["env_id"], "the context is not repeated")
        require(len(reply.actions) == 1, f"{len(reply.actions)} actions came for a horizon of 1")
        codecs.actions[1].decode(reply.actions[0].SerializeToString())
        return "the env's first observation gets one action, of the right form"
