"""Whether episodes follow their seeds or, where the env goes by them, their trials."""

from __future__ import annotations

from collections.abc import Mapping

from rlmesh._check.findings import Finding

Trace = list[dict[str, str]]
"""For the reset and each step, a fingerprint of each leaf, of the reward and of the flags."""


def divergence(one: Trace, other: Trace) -> tuple[int, str] | None:
    """The first step and part that differ. A cap on time may have cut either trace short."""
    for step, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        for part in mine | theirs:
            if mine.get(part) != theirs.get(part):
                return step, part
    return None


def all_alike(traces: Mapping[int, Trace]) -> bool:
    longest = max(traces.values(), key=len, default=[])
    return not any(divergence(longest, trace) for trace in traces.values())


def repeats(first: Mapping[int, Trace], again: Mapping[int, Trace], unit: str) -> Finding:
    """`unit` is "seed" or "trial"."""
    pairs = {n: divergence(first[n], again[n]) for n in first if n in again}
    if not pairs:
        return Finding("skip", "no episode could be played twice")
    if not (parted := [(*where, n) for n, where in pairs.items() if where]):
        return Finding("pass", f"each of {len(pairs)} {unit}s gave the same episode twice")
    step, part, number = min(parted)
    if step:
        detail = f"{unit} {number} began alike twice, but {part} differed at step {step}"
        advice = "seed all that step() draws from, and clear all state in reset()"
    else:
        detail = f"the env ignores its {unit}: {unit} {number} began with another {part} each time"
        advice = (
            "leave nothing to chance but by reset()'s seed, or declare trial_index and go by that"
            if unit == "seed"
            else "pick the start by rlmesh.trial_index(options), and seed the rest"
        )
    return Finding("fail", detail, advice)


def varies(traces: Mapping[int, Trace], unit: str, *, repeatable: bool) -> Finding:
    if len(traces) < 2:
        return Finding("skip", "fewer than two episodes could be played")
    if all_alike(traces):
        detail = f"the env ignores its {unit}, or has no chance in it: {len(traces)} {unit}s gave "
        advice = f"make the start depend on the {unit}, or many episodes tell no more than one"
        return Finding("warn", f"{detail}the same episode", advice)
    if not repeatable:
        return Finding("skip", f"episodes differ even with the same {unit}")
    return Finding("pass", f"different {unit}s give different episodes")
