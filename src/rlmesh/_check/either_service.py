"""The probes that an env server and a model server must both pass."""

from __future__ import annotations

from typing import Any

from rlmesh._check.findings import Finding, Report, require
from rlmesh._check.peer import Peer
from rlmesh._data.contract import EDITIONS
from rlmesh._remote.options import DEFAULT_GRACE
from rlmesh._remote.wire.schema import GENERATION, capabilities_of

_FROM_THE_FUTURE = b"\xba\xa3\x09\x00"  # an empty message as field 18999


def introduction(peer: Peer, hello: Any) -> dict[str, Any]:
    """What a server said of itself, as plain data."""
    base, fields = hello.base, hello.base.peer_info.ListFields()
    return {
        "kind": peer.kind,
        "address": str(peer.address),
        "protocol_generation": GENERATION,
        "supported_workflow_editions": list(base.supported_workflow_editions),
        "preferred_workflow_edition": base.preferred_workflow_edition or None,
        "capabilities": sorted(capabilities_of(base)),
        "runtime": {f.name: v if isinstance(v, str) else dict(v) for f, v in fields},
    }


def require_compatible(hello: Any) -> None:
    require(hello.base.compatible, f"the server refuses {GENERATION}: {hello.base.error_message}")


def probe_handshake(peer: Peer, report: Report, prefix: str = "") -> Any:
    """The server's response, or None if it gave none that allows going on."""
    heard = []

    def greet() -> str:
        require_compatible(hello := peer.handshake())
        heard.append(hello)
        theirs, info = list(hello.base.supported_workflow_editions), hello.base.peer_info
        require(set(theirs) & set(EDITIONS), f"it lists the editions {theirs}, none of {EDITIONS}")
        name = f"{info.component} {info.package_version}".strip() or "unnamed"
        return f"{peer.kind} server, {name}, editions {', '.join(theirs)}"

    def greet_as_a_stranger() -> str:
        hello = peer.handshake(generation="rlmesh-wire-v0")
        require(not hello.base.compatible, "it claims to be compatible with any generation")
        require(hello.base.error_message, "it refuses another generation without saying why")
        return "another protocol generation is refused"

    advice = f"check the address; a server must accept {GENERATION} and list its editions"
    report.run(f"{prefix}handshake", greet, advice)
    if heard:
        advice = "answer compatible=false with an error_message, unless the generations are equal"
        report.run(f"{prefix}generation", greet_as_a_stranger, advice)
    return heard[0] if heard else None


def require_refusal(peer: Peer, response: Any, what: str, code: str) -> None:
    require(response.HasField("error"), f"{what} was accepted")
    error = response.error
    named = error.DESCRIPTOR.fields_by_name["code"].enum_type.values_by_number.get(error.code)
    got = named.name.removeprefix(f"{peer.kind.upper()}_ERROR_CODE_") if named else error.code
    require(got == code, f"{what} got {got}, not {code}: {error.message}")
    require(error.is_recoverable, f"{what} got an error that is not recoverable")


def probe_stream(peer: Peer, report: Report, prefix: str = "") -> None:
    def headers() -> str:
        seconds = min(peer.options.request_timeout_seconds or DEFAULT_GRACE, DEFAULT_GRACE)
        require(peer.join().headers.wait(seconds), "Join sends no headers until it is asked")
        return "Join sends its headers at once"

    def unknown_arm() -> str:
        stream = peer.join()
        # The second also shows that the stream outlived the first.
        for what, data in (("an unknown arm", _FROM_THE_FUTURE), ("an empty request", b"")):
            response = stream.send(what, peer.messages.JoinRequest.FromString(data))
            require_refusal(peer, response, what, "UNSUPPORTED")
        return "gets a recoverable UNSUPPORTED"

    advice = "send initial metadata on entering Join, as some clients wait for it"
    report.run(f"{prefix}headers", headers, advice)
    advice = "answer with a recoverable UNSUPPORTED error, and keep the stream open"
    report.run(f"{prefix}unknown arm", unknown_arm, advice)


def request_ids(peer: Peer) -> Finding:
    if not peer.answered:
        return Finding("skip", "no request was answered")
    if arms := ", ".join(dict.fromkeys(peer.unechoed)):
        advice = "copy request_id into every response, errors too, or clients wait for ever"
        return Finding("fail", f"not repeated in the replies to {arms}", advice)
    return Finding("pass", "repeated in every reply")
