"""The rules of a contract, which are stricter than what our own client can read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rlmesh._check.findings import Finding, require
from rlmesh._data.contract import EnvContract
from rlmesh._envs.autoreset import DISABLED, SAME_STEP
from rlmesh._remote.wire.schema import DTYPES, SUBSET_STEP, capabilities_of
from rlmesh._remote.wire.space_codec import read_contract


def contract_in(hello: Any, limit: int) -> EnvContract:
    require(hello.HasField("env_contract"), "the handshake has no env_contract")
    for side in ("observation_space", "action_space"):
        require(hello.env_contract.spec.HasField(side), f"the contract has no {side}")
    alone = SUBSET_STEP in capabilities_of(hello.base)
    return read_contract(hello.env_contract, limit, lanes_alone=alone)


def _breaches(name: str, spec: Any) -> Iterator[str]:
    arm, dtype = spec.WhichOneof("spec"), DTYPES.get(spec.dtype)
    if arm in ("dict", "tuple"):
        inner = getattr(spec, arm).spaces
        keys = spec.dict.keys if arm == "dict" else range(len(inner))
        for key, child in zip(keys, inner, strict=False):
            yield from _breaches(f"{name}[{key!r}]", child)
    elif arm == "box" and not spec.shape:
        yield f"{name} is a box with no axis"
    elif arm == "text" and (dtype != "uint8" or spec.text.min_length < 1):
        yield f"{name} is text, which needs the dtype UINT8 and a min_length of 1 or more"
    elif arm in ("discrete", "multi_discrete") and dtype is not None and dtype.kind not in "iu":
        yield f"{name} is discrete, but has the dtype {dtype}"
    elif arm == "multi_discrete" and len(spec.multi_discrete.nvec) != math.prod(spec.shape):
        yield f"{name} has an nvec that does not fill its shape"


def judge_contract(hello: Any, limit: int) -> Finding:
    message = hello.env_contract
    breaches = [
        *_breaches("observation", message.spec.observation_space),
        *_breaches("action", message.spec.action_space),
    ]
    require(not breaches, "; ".join(breaches))
    contract = contract_in(hello, limit)
    count, mode = contract.num_envs, contract.autoreset_mode
    alone = SUBSET_STEP in capabilities_of(hello.base)
    shape = "one env" if count == 1 else f"{count} lanes" if alone else f"a vector env of {count}"
    detail = f"{contract.id}: {shape}, autoreset {mode}"
    if mode == SAME_STEP or (mode == DISABLED and count > 1 and not alone):
        return Finding("warn", detail, "other implementations need NextStep, or lanes")
    return Finding("pass", detail)
