"""Variants in a handshake: the list that a server sends, and the proof that it has the one named.

A server that does not know `x.variants.v1` skips the variant's id, and would serve its default env.
So a client goes on only once the server has confirmed its choice.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from rlmesh._data.json_data import as_json_data
from rlmesh._remote.address import Address
from rlmesh._remote.wire.schema import VARIANTS, env_pb
from rlmesh._rlmesh import EnvironmentException, ProtocolException, with_trace
from rlmesh._secrets import redact
from rlmesh.params import Variant


def write_variant(variant: Variant) -> Any:
    """The message that lists a variant. Its params are left out, as they may hold secrets."""
    metadata = redact(as_json_data(variant.metadata))
    return env_pb.Variant(id=variant.id, metadata_json=json.dumps(metadata))


def read_variants(address: Address, handshake: Any) -> list[Variant]:
    """The variants that the response to a handshake lists."""
    try:
        return [
            Variant(one.id, {}, **json.loads(one.metadata_json or "{}"))
            for one in handshake.variants
        ]
    except (ValueError, TypeError, RecursionError) as error:
        raise ProtocolException(f"{address} sent a bad list of variants: {error}") from None


def check_described(address: Address, handshake: Any) -> None:
    """Raise unless the response to a handshake describes the variant that the address names."""
    if handshake.HasField("error"):
        error = handshake.error
        is_unknown = error.code == env_pb.ENV_ERROR_CODE_INVALID_ACTION
        kind = ValueError if is_unknown else EnvironmentException
        raise kind(with_trace(f"cannot use {address}: {error.message}", error.debug_info))
    if handshake.variant != address.variant:
        raise _unconfirmed(address)


def check_configured(address: Address, extensions: Collection[str]) -> None:
    """Raise unless a stream with these extensions plays any variant that the address names."""
    if address.variant is not None and VARIANTS not in extensions:
        raise _unconfirmed(address)


def _unconfirmed(address: Address) -> ProtocolException:
    return ProtocolException(
        f"cannot use {address}: that server cannot choose a variant, as it lacks {VARIANTS}; "
        "serve the factory with a newer rlmesh, or leave the variant out of the address"
    )
