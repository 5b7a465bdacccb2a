"""Checks an env's tags, and the adapter that a local or a served model would get from them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial

from rlmesh._check.findings import Finding, Report
from rlmesh._check.probe_any_server import check_request_ids, probe_handshake
from rlmesh._check.probe_client import ProbeClient
from rlmesh._check.probe_model_server import ServedAdapter, probe_model
from rlmesh._data.contract import EnvContract
from rlmesh._data.values import Observation
from rlmesh._models.adapting import BoundSpec
from rlmesh._models.core import ModelCore, state_of
from rlmesh.adapters import Advisory, EnvTags, check_tags
from rlmesh.policies._registry import load_model

_MISMATCH_ADVICE = "check --model, and make the env's tags and the model's spec agree"
_UNADAPTED = "none: the model takes the env's values as they are"


def _pairs(advisories: Iterable[Advisory]) -> list[tuple[str, str]]:
    return [(advisory.severity, advisory.message) for advisory in advisories]


def _tags_finding(contract: EnvContract) -> Finding:
    if (tags := EnvTags.from_metadata(contract.metadata)) is None:
        return Finding("skip", "the env has none, so only a model without a spec can play it")
    if notes := check_tags(tags, contract.observation_space, contract.action_space):
        lines = tuple(map(": ".join, _pairs(notes)))
        return Finding("warn", "they fit the spaces, with advisories", "read them", lines)
    return Finding("pass", "they fit the spaces")


def check_env_tags(contract: EnvContract, report: Report) -> None:
    report.run(
        "tags",
        partial(_tags_finding, contract),
        "correct the tags or the spaces; where no role fits, make one up as x/NAME",
    )


def _adapter_finding(description: str | None, notes: list[tuple[str, str]]) -> Finding:
    """Report an adapter. Its `description` is empty if there is none, and None if it is unknown."""
    lines = (*(description or "").splitlines(), *map(": ".join, notes))
    if any(severity != "info" for severity, _ in notes):
        return Finding("warn", "the model fits, with cautions", "see that each is meant", lines)
    if description is None:
        return Finding("pass", "the model fits; its server does not describe the adapter")
    return Finding("pass", "the model fits the env" if description else _UNADAPTED, "", lines)


def check_local_model(
    word: str, keywords: Mapping[str, object], contract: EnvContract, report: Report
) -> None:
    """Load the model that `word` names, and check that its spec fits the env."""

    def resolve() -> Finding:
        if not isinstance(model := load_model(word, keywords), ModelCore):
            return _adapter_finding("", [])
        with contextlib.closing(model):
            trust = state_of(model).trust_entrypoints
            adapter = BoundSpec(model.spec, contract, None, trust).adapter
        if adapter is None:
            return _adapter_finding("", [])
        return _adapter_finding(adapter.describe(), _pairs(adapter.advisories()))

    report.run("adapter", resolve, _MISMATCH_ADVICE)


def check_served_model(
    client: ProbeClient, contract: EnvContract, observation: Observation, report: Report
) -> None:
    """Probe a model's server, check that it fits the env, and ask it for one prediction."""
    if (handshake := probe_handshake(client, report, "model ")) is None:
        return
    if client.kind != "model":
        detail = f"{client.address} serves an env"
        report.run("adapter", lambda: Finding("fail", detail, "give --model a model's address"))
        return
    probe_model(client, report, "model ")
    served = ServedAdapter(client, handshake, contract)
    fits = report.run("adapter", lambda: _adapter_finding(*served.adapter()), _MISMATCH_ADVICE)
    if fits and observation is not None:
        advice = "answer with the context, and one action in the env's space"
        report.run("model predict", partial(served.predict, observation), advice)
    else:
        report.skip("it needs an adapter and an observation", "model predict")
    report.run("model request ids", partial(check_request_ids, client))
