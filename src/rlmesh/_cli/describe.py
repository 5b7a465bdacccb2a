"""`rlmesh describe`."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import click
import gymnasium

from rlmesh._api.describe import DESCRIBE_SCHEMA_VERSION
from rlmesh._api.describe import describe as describe_object
from rlmesh._cli.stdout import stdout_aside
from rlmesh._cli.targets import parse_address
from rlmesh._data.values import sanitize
from rlmesh._envs.env import is_env
from rlmesh._envs.foreign import core_of
from rlmesh._remote.address import Address
from rlmesh._remote.options import ConnectOptions
from rlmesh._targets.lookup import find, is_address


def _of_server(address: str) -> dict[str, Any]:
    from rlmesh._check.contract_rules import contract_in  # these import grpc
    from rlmesh._check.either_service import introduction, require_compatible
    from rlmesh._check.peer import Peer

    with contextlib.closing(Peer(Address.parse(address), ConnectOptions())) as peer:
        require_compatible(hello := peer.handshake())
    description = {"schema_version": DESCRIBE_SCHEMA_VERSION} | introduction(peer, hello)
    if peer.kind == "env":
        contract = contract_in(hello, peer.options.max_message_bytes)
        description["contract"] = contract.to_dict() | {"autoreset_mode": contract.autoreset_mode}
    # Metadata may hold bytes or NaN, which JSON lacks.
    plain = json.dumps(sanitize(description, ()), default=repr)
    return dict(json.loads(plain, parse_constant=lambda name: None))


def _of_code(word: str) -> dict[str, Any]:
    found, kind = find(word, "env", "model")
    # The keywords of gymnasium.make are not the env's own, so an id is described as an object.
    if getattr(found, "func", None) is gymnasium.make:
        found = found()
    if is_env(found):
        description, named = describe_object(lambda: found, kind=kind), type(core_of(found))
        description["target"]["qualname"] = f"{named.__module__}:{named.__qualname__}"
    else:
        description = describe_object(found, kind=kind)
    description["target"]["entrypoint"] = word
    return description


@click.command()
@click.argument("target")
def describe(target: str) -> None:
    """Print an env, a model or a server as JSON.

    TARGET is anything that `rlmesh serve` takes, or an address. One env is built and closed; a
    Model subclass is not loaded. All other output goes to stderr.

    \b
      rlmesh describe env.py
      rlmesh describe 127.0.0.1:5555
    """
    with stdout_aside():
        description = _of_server(parse_address(target)) if is_address(target) else _of_code(target)
    click.echo(json.dumps(description, indent=2))
