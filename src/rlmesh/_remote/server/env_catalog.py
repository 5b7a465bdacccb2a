"""What an env server knows of its default env and of each variant: contract, codecs, identity."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlmesh._data.contract import SUCCESS_RULE_KEY, EnvContract
from rlmesh._envs.autoreset import refuse_undeclared
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import Env
from rlmesh._envs.identity import builder_reader, env_reporter, objects_reader
from rlmesh._envs.validator import validation_policy
from rlmesh._identity.provenance import Provenance, Reporter
from rlmesh._remote.server.env_host import EnvHost
from rlmesh._remote.server.env_variants import FactoryVariants
from rlmesh._remote.server.session import Hosted
from rlmesh._remote.transport.streams import ServerEnd
from rlmesh._remote.wire.schema import ALIKE_LANES, EXACT_VALUES, STEP_AHEAD, SUBSET_STEP, VIEW
from rlmesh._remote.wire.space_codec import check_size, write_contract
from rlmesh._remote.wire.value_codec import Codecs
from rlmesh.adapters import EnvTags, check_tags


@dataclass(frozen=True, slots=True)
class ServedEnvs:
    """A server's default envs, or those of one variant: all that a handshake or session needs."""

    builder: EnvBuilder | None
    contract: EnvContract
    described: Mapping[bool, Any]
    """The contract's message, for a client with `x.exact_values.v1` and for one without."""
    codecs: Codecs
    is_lockstep: bool
    """Whether it is a vector env, whose lanes all step in one call."""
    hosted: Hosted


class EnvCatalog:
    """Describes the envs that one server can give its clients. It builds a variant to learn it."""

    def __init__(
        self,
        host: EnvHost,
        variants: FactoryVariants,
        picked_variant: str,
        tags: EnvTags | None,
        max_message_bytes: int,
    ) -> None:
        """The host's first lease must hold the default envs."""
        self.host, self.variants, self.max_message_bytes = host, variants, max_message_bytes
        self.picked_variant = picked_variant
        """The variant that the default envs are, if the server has had to pick it from several."""
        self.policy = validation_policy()
        """The server's own validation policy, which overrides a client's. It may be empty."""
        self._tags = tags
        builder, envs = host.first.slots[0].builder, [x.env for x in host.first.slots if x.env]
        self.default = self._describe(builder, envs, env_reporter(envs[0], builder))
        self._known = {builder: self.default}

    def find(self, variant: str, stream: ServerEnd) -> ServedEnvs:
        """The envs of a variant, or the default ones for an empty id. This may take minutes."""
        if not variant:
            return self.default
        builder = self.variants.builder_of(variant)
        if builder not in self._known:
            read = partial(self._describe_variant, builder)
            self._known.setdefault(builder, self.host.inspect(stream, builder, read))
        return self._known[builder]

    def _describe_variant(self, builder: EnvBuilder, envs: list[Env]) -> ServedEnvs:
        # The code that runs is still what the server started with, whatever git says by now.
        identity, at_start = (
            env_reporter(envs[0], builder)().identity,
            self.default.hosted.provenance,
        )
        return self._describe(builder, envs, lambda: Provenance(identity, at_start().fingerprint))

    def _describe(
        self, builder: EnvBuilder | None, envs: list[Env], provenance: Reporter
    ) -> ServedEnvs:
        """Describe one client's envs, or raise if they cannot be served."""
        contract = _contract_of(envs, self._tags)
        if callable(contract.metadata.get(SUCCESS_RULE_KEY)):
            raise ValueError(
                'a served env\'s success rule must be "final" or "any", as a function cannot '
                "travel; pass the function to run(success=...) instead"
            )
        described = {exact: write_contract(contract, exact=exact) for exact in (False, True)}
        spec, lockstep = described[True].spec, len(envs) < contract.num_envs
        codecs = Codecs(contract, spec)
        check_size(spec, contract.num_envs if lockstep else 1, self.max_message_bytes)
        by_lane = [SUBSET_STEP, STEP_AHEAD, VIEW] + [ALIKE_LANES] * (builder is not None)
        content = builder_reader(builder) if builder else objects_reader([x.source for x in envs])
        hosted = Hosted([EXACT_VALUES, *([] if lockstep else by_lane)], provenance, content)
        return ServedEnvs(builder, contract, described, codecs, lockstep, hosted)


def _contract_of(envs: list[Env], tags: EnvTags | None) -> EnvContract:
    """The contract of all the lanes together, once they are found alike and fit for `tags`."""
    contract = envs[0].contract
    for lane, env in enumerate(envs if len(envs) > 1 else ()):
        if env.contract.num_envs > 1:
            raise ValueError(f"lane {lane} is itself a vector env; a list takes single envs")
        if changed := [name for name in contract.differences(env.contract) if name != "id"]:
            raise ValueError(f"lanes must be alike, but lane {lane} has another {changed[0]}")
    refuse_undeclared(contract.autoreset_mode)
    metadata = contract.metadata | (tags.to_metadata() if tags else {})
    count = len(envs) * contract.num_envs
    contract = dataclasses.replace(contract, metadata=metadata, num_envs=count)
    if (tags := EnvTags.from_metadata(metadata)) is not None:
        check_tags(tags, contract.observation_space, contract.action_space)
    return contract
