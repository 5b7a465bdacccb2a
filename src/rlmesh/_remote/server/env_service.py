"""The env service: what it tells a client about its env, and whom it lets in."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

from rlmesh._data.contract import SUCCESS_RULE_KEY, EnvContract
from rlmesh._envs.validator import validation_policy
from rlmesh._remote.server.env_calls import Hosting
from rlmesh._remote.server.env_host import EnvHost
from rlmesh._remote.server.env_session import EnvSession
from rlmesh._remote.transport.streams import Incoming
from rlmesh._remote.wire.schema import (
    ALIKE_LANES,
    EXACT_VALUES,
    STEP_AHEAD,
    SUBSET_STEP,
    VIEW,
    capabilities_of,
    env_pb,
)
from rlmesh._remote.wire.space_codec import check_size, write_contract
from rlmesh._remote.wire.value_codec import Codecs


class EnvService:
    name, component, messages = "rlmesh.env.v1.EnvService", "rlmesh-env", env_pb

    def __init__(self, host: EnvHost, contract: EnvContract, max_message_bytes: int) -> None:
        if callable(contract.metadata.get(SUCCESS_RULE_KEY)):
            raise ValueError(
                'a served env\'s success rule must be "final" or "any", as a function cannot '
                "travel; pass the function to run(success=...) instead"
            )
        self._described = {exact: write_contract(contract, exact=exact) for exact in (False, True)}
        spec = self._described[True].spec
        codecs = Codecs(contract, spec)
        self._hosting = Hosting(host, contract, codecs, validation_policy(), max_message_bytes)
        lockstep = self._hosting.is_lockstep
        check_size(spec, contract.num_envs if lockstep else 1, max_message_bytes)
        by_lane = [SUBSET_STEP, STEP_AHEAD, VIEW] + [ALIKE_LANES] * host.makes_envs
        self.capabilities: Iterable[str] = [EXACT_VALUES, *([] if lockstep else by_lane)]

    def introduce(self, request: Any, response: Any) -> None:
        exact = EXACT_VALUES in capabilities_of(request.base)
        response.env_contract.CopyFrom(self._described[exact])

    def admit(self, stream: Incoming, stopping: threading.Event) -> EnvSession:
        return EnvSession(self._hosting, stream, stopping)

    def close(self, seconds: float) -> None:
        self._hosting.host.close(seconds)
