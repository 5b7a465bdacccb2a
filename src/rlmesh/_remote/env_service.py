"""The env service: what it tells a client about its env, and whom it lets in."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

from rlmesh._contract import SUCCESS_RULE_KEY, EnvContract
from rlmesh._remote.env_calls import Codecs
from rlmesh._remote.env_guest import EnvGuest
from rlmesh._remote.env_host import EnvHost
from rlmesh._remote.grpc_listener import ServerStream
from rlmesh._remote.options import validation_policy
from rlmesh._remote.schema import EXACT_VALUES, capabilities_of, core_pb, env_pb
from rlmesh._remote.space_codec import check_size, write_env_spec
from rlmesh._remote.value_codec import value_codec


class EnvService:
    name, component, messages = "rlmesh.env.v1.EnvService", "rlmesh-env", env_pb
    capabilities: Iterable[str] = (EXACT_VALUES,)

    def __init__(self, host: EnvHost, contract: EnvContract, max_message_bytes: int) -> None:
        if callable(contract.metadata.get(SUCCESS_RULE_KEY)):
            raise ValueError(
                'a served env\'s success rule must be "final" or "any", as a function cannot '
                "travel; pass the function to run(success=...) instead"
            )
        self._host, self._limit = host, max_message_bytes
        self._described = {}
        for exact in (False, True):
            self._described[exact] = message = core_pb.EnvContract(
                num_envs=1,
                render_mode=contract.render_mode or "",
                autoreset_mode=core_pb.AUTORESET_MODE_DISABLED,
            )
            write_env_spec(contract, spec := message.spec, exact=exact)
        check_size(spec, 1, max_message_bytes)
        self._codecs = Codecs(
            value_codec("observation", contract.observation_space, spec.observation_space),
            value_codec("action", contract.action_space, spec.action_space),
            validation_policy(),
        )

    def introduce(self, request: Any, response: Any) -> None:
        exact = EXACT_VALUES in capabilities_of(request.base)
        response.env_contract.CopyFrom(self._described[exact])

    def admit(self, stream: ServerStream, stopping: threading.Event) -> EnvGuest:
        return EnvGuest(self._host, self._codecs, stream, stopping, self._limit)

    def close(self, seconds: float) -> None:
        self._host.close(seconds)
