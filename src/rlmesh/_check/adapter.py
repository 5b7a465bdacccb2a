"""An env's tags, and the adapter that a model would get from them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from functools import partial
from typing import Any

from rlmesh._check.either_service import probe_handshake, request_ids
from rlmesh._check.findings import Finding, Report
from rlmesh._check.model_probes import ServedPairing, probe_model
from rlmesh._check.peer import Peer
from rlmesh._cli.targets import load_model
from rlmesh._data.contract import EnvContract
from rlmesh._models.adapting import BoundSpec
from rlmesh._models.core import ModelCore, state_of
from rlmesh.adapters import Advisory, EnvTags, check_tags

_MISFIT = "check --model, and make the env's tags and the model's spec agree"
_UNADAPTED = "none: the model takes the env's values as they are"


def _pairs(advisories: Iterable[Advisory]) -> list[tuple[str, str]]:
    return [(advisory.severity, advisory.message) for advisory in advisories]


def _tags(contract: EnvContract) -> Finding:
    if (tags := EnvTags.from_metadata(contract.metadata)) is None:
        return Finding("skip", "the env has none, so only a model without a spec can play it")
    if notes := check_tags(tags, contract.observation_space, contract.action_space):
        lines = tuple(map(": ".join, _pairs(notes)))
        return Finding("warn", "they fit the spaces, with advisories", "read them", lines)
    return Finding("pass", "they fit the spaces")


def check_env_tags(contract: EnvContract, report: Report) -> None:
    report.run(
        "tags",
        partial(_tags, contract),
        "correct the tags or the spaces; where no role fits, make one up as x/NAME",
    )


def _adapter(description: str | None, notes: list[tuple[str, str]]) -> Finding:
    lines = (*(description or "").splitlines(), *map(": ".join, notes))
    if any(severity != "info" for severity, _ in notes):
        return Finding("warn", "the model fits, with cautions", "see that each is meant", lines)
    if description is None:
        return Finding("pass", "the model fits; its server does not describe the adapter")
    return Finding("pass", "the model fits the env" if description else _UNADAPTED, "", lines)


def check_local_model(
    word: str, keywords: dict[str, Any], contract: EnvContract, report: Report
) -> None:
    def resolve() -> Finding:
        if not isinstance(model := load_model(word, keywords), ModelCore):
            return _adapter("", [])
        with contextlib.closing(model):
            trust = state_of(model).trust_entrypoints
            adapter = BoundSpec(model.spec, contract, None, trust).adapter
        if adapter is None:
            return _adapter("", [])
        return _adapter(adapter.describe(), _pairs(adapter.advisories()))

    report.run("adapter", resolve, _MISFIT)


def check_served_model(peer: Peer, contract: EnvContract, observation: Any, report: Report) -> None:
    if (hello := probe_handshake(peer, report, "model ")) is None:
        return
    if peer.kind != "model":
        detail = f"{peer.address} serves an env"
        report.run("adapter", lambda: Finding("fail", detail, "give --model a model's address"))
        return
    probe_model(peer, report, "model ")
    pairing = ServedPairing(peer, hello, contract)
    fits = report.run("adapter", lambda: _adapter(*pairing.adapter()), _MISFIT)
    if fits and observation is not None:
        advice = "answer with the context, and one action in the env's space"
        report.run("model predict", partial(pairing.predict, observation), advice)
    else:
        report.skip("it needs an adapter and an observation", "model predict")
    report.run("model request ids", partial(request_ids, peer))
