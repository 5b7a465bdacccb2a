"""The probes that an env server and a model server must both pass."""

from __future__ import annotations

import contextlib
from typing import Any

from rlmesh._check.findings import Finding, Report, require
from rlmesh._check.probe_client import ProbeClient
from rlmesh._data.contract import EDITIONS
from rlmesh._remote.options import DEFAULT_GRACE
from rlmesh._remote.wire.schema import GENERATION, capabilities_of

_UNKNOWN_FIELD = b"\xba\xa3\x09\x00"  # an empty message as field 18999


def server_description(client: ProbeClient, handshake: Any) -> dict[str, object]:
    """Return what a server said of itself in its handshake, and its variants, as plain data."""
    base, fields = handshake.base, handshake.base.peer_info.ListFields()
    return {
        "kind": client.kind,
        "address": str(client.address),
        "protocol_generation": GENERATION,
        "supported_workflow_editions": list(base.supported_workflow_editions),
        "preferred_workflow_edition": base.preferred_workflow_edition or None,
        "capabilities": sorted(capabilities_of(base)),
        "runtime": {f.name: v if isinstance(v, str) else dict(v) for f, v in fields},
    } | (_variants(client) if client.kind == "env" else {})


def _variants(client: ProbeClient) -> dict[str, object]:
    """Ask an env server for its variants, on a new connection, as `client` may be closed."""
    with contextlib.closing(ProbeClient(client.address, client.options)) as asking:
        catalog = [{"id": one.id, "metadata": one.metadata} for one in asking.variants()]
    return {"variants": {"catalog": catalog}} if catalog else {}


def require_compatible(handshake: Any) -> None:
    require(
        handshake.base.compatible,
        f"the server refuses {GENERATION}: {handshake.base.error_message}",
    )


def probe_handshake(client: ProbeClient, report: Report, prefix: str = "") -> Any:
    """Probe the handshake. Returns the server's response, or None if none allows going on."""
    responses = []

    def shake_hands() -> str:
        require_compatible(handshake := client.handshake())
        responses.append(handshake)
        theirs, info = list(handshake.base.supported_workflow_editions), handshake.base.peer_info
        require(set(theirs) & set(EDITIONS), f"it lists the editions {theirs}, none of {EDITIONS}")
        name = f"{info.component} {info.package_version}".strip() or "unnamed"
        return f"{client.kind} server, {name}, editions {', '.join(theirs)}"

    def offer_another_generation() -> str:
        handshake = client.handshake(generation="rlmesh-wire-v0")
        require(not handshake.base.compatible, "it claims to be compatible with any generation")
        require(handshake.base.error_message, "it refuses another generation without saying why")
        return "another protocol generation is refused"

    advice = f"check the address; a server must accept {GENERATION} and list its editions"
    report.run(f"{prefix}handshake", shake_hands, advice)
    if responses:
        advice = "answer compatible=false with an error_message, unless the generations are equal"
        report.run(f"{prefix}generation", offer_another_generation, advice)
    return responses[0] if responses else None


def require_refusal(client: ProbeClient, response: Any, what: str, code: str) -> None:
    """Require that the request `what` got a recoverable error with that code."""
    require(response.HasField("error"), f"{what} was accepted")
    error = response.error
    named = error.DESCRIPTOR.fields_by_name["code"].enum_type.values_by_number.get(error.code)
    got = named.name.removeprefix(f"{client.kind.upper()}_ERROR_CODE_") if named else error.code
    require(got == code, f"{what} got {got}, not {code}: {error.message}")
    require(error.is_recoverable, f"{what} got an error that is not recoverable")


def probe_stream(client: ProbeClient, report: Report, prefix: str = "") -> None:
    """Probe that a Join stream sends its headers at once, and survives unknown requests."""

    def headers() -> str:
        seconds = min(client.options.request_timeout_seconds or DEFAULT_GRACE, DEFAULT_GRACE)
        require(client.join().headers.wait(seconds), "Join sends no headers until it is asked")
        return "Join sends its headers at once"

    def unknown_arm() -> str:
        stream = client.join()
        # The second also shows that the stream outlived the first.
        for what, data in (("an unknown arm", _UNKNOWN_FIELD), ("an empty request", b"")):
            response = stream.send(what, client.messages.JoinRequest.FromString(data))
            require_refusal(client, response, what, "UNSUPPORTED")
        return "gets a recoverable UNSUPPORTED"

    advice = "send initial metadata on entering Join, as some clients wait for it"
    report.run(f"{prefix}headers", headers, advice)
    advice = "answer with a recoverable UNSUPPORTED error, and keep the stream open"
    report.run(f"{prefix}unknown arm", unknown_arm, advice)


def check_request_ids(client: ProbeClient) -> Finding:
    """Check that every reply so far has repeated its request's id."""
    if not client.answered:
        return Finding("skip", "no request was answered")
    if arms := ", ".join(dict.fromkeys(client.missing_ids)):
        advice = "copy request_id into every response, errors too, or clients wait for ever"
        return Finding("fail", f"not repeated in the replies to {arms}", advice)
    return Finding("pass", "repeated in every reply")
