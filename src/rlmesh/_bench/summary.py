"""Sums up the result of a benchmark, and decides whether it has earned a leaderboard record.

All that this needs is in the result, so it works on a saved run, and on a served benchmark.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlmesh._bench.record import (
    Summary,
    csv_beside,
    row_of,
    save,
    statistics_of,
    statistics_over_tasks,
)
from rlmesh._bench.referee import flag_rule
from rlmesh._options import DEFAULT_MAX_STEPS
from rlmesh._secrets import redact
from rlmesh.results import RunResult, SuiteResult
from rlmesh.results.episode import distinct

RECORD_FILE = "record.json"


def _run_violations(result: RunResult, facts: Mapping[str, Any]) -> list[str]:
    """List the keywords of `run` that depart from the protocol."""
    identity, rule, official = result.identity, result.success_rule, facts["official"]
    cap = identity["max_episode_steps"]
    actual = {
        "max_episode_steps": None if cap == DEFAULT_MAX_STEPS else cap,
        "max_episode_seconds": identity["max_episode_seconds"],
        "success": official["success"] if rule == flag_rule(official["success"]) else rule,
        "stop_on_success": identity["stop_on_success"],
        "trial_index_base": identity["trial_index_base"] or None,
        "until_width": result.until_width,
        "instruction": identity["instruction"] if facts["gives_instruction"] else None,
    }
    found = [
        f"{name}: official {official.get(name)!r}, actual {value!r}"
        for name, value in actual.items()
        if value != official.get(name)
    ]
    first = official["seed_base"] + identity["trial_index_base"]
    if any(one.seed != first + one.index for one in result.episodes):
        found.append(f"seeds: official from {first}, actual {identity['seeds']}")
    return found


def _why_no_record(result: RunResult, official: int, violations: list[str]) -> str:
    count = result.num_episodes
    reasons = {
        f"a smoke run of {count} episodes, where the protocol has {official}": count != official,
        f"{result.num_missing} episodes were not played": count == official and result.num_missing,
        f"off protocol ({'; '.join(violations)})": violations,
        f"{result.num_errors} episodes ended in an error": result.num_errors,
        "episodes were cut short": any(episode.cut_short for episode in result.episodes),
        "some episodes have no verdict": result.scored and result.success_rate is None,
        "it was resumed by force, so its episodes may be of two policies or envs "
        f"({'; '.join(result.overruled)})": result.overruled,
    }
    return "; ".join(reason for reason, applies in reasons.items() if applies)


def _figures(result: RunResult | SuiteResult) -> Summary:
    interval = result.success_interval()
    return {
        "episodes": result.num_episodes,
        "success_rate": result.success_rate,
        "success_interval": interval and list(interval),
        "mean_extras": result.mean_extras,
        "num_errors": result.num_errors,
    }


def _task_summary(result: RunResult, method: str | None) -> Summary:
    software = dict(result.fingerprint)
    facts, model = software.pop("benchmark"), result.identity["model"]
    official, substrate = facts["official"], facts["substrate"]
    rows = [row_of(one, facts["columns"], official["stop_on_success"]) for one in result.episodes]
    violations = redact([*facts["violations"], *_run_violations(result, facts)])
    shared = {
        "protocol": facts["protocol"],
        "convention": facts["convention"],
        "task": facts["task"],
        "method": method or facts["method"] or model.get("name") or "n/a",
        "substrate": substrate or software,
    }
    summary = shared | {
        **_figures(result),
        "episode_rewards": [row["reward"] for row in rows],
        "episode_records": rows,
        "env_config": redact(facts["config"]),
        "protocol_violations": violations,
        "advisories": list(map(str, result.advisories)),
    }
    if reason := _why_no_record(result, official["episodes"], violations):
        return summary | {"no_record_reason": reason}
    checkpoint = result.identity["checkpoint"] or model.get("checkpoint") or "n/a"
    record = {
        "eval_protocol_version": facts["version"],
        "backend": (substrate or {}).get(facts["backend_field"]) or "none",
        "checkpoint": redact(str(checkpoint)),
        "seed_base": official["seed_base"],
        "software": software,
    }
    flags = [bool(episode.success) for episode in distinct(result.scored)]
    counts = (sum(flags), len(flags)) if len(flags) < len(rows) else None
    return summary | {"record": shared | record | statistics_of(rows, counts)}


def _why_no_suite_record(result: SuiteResult, tasks: Mapping[str, Summary]) -> str:
    """A reason that several tasks share is given once."""
    first = next(run.fingerprint["benchmark"] for run in result.values() if is_benchmark(run))
    name, wanted = first["protocol"], first["num_tasks"]
    if any(one["protocol"] != name for one in tasks.values()):
        return "its tasks are of several protocols"
    played = {one["task"] for one in tasks.values()}
    if not len(played) == len(result) == wanted:
        return f"its {len(result)} tasks are not exactly the {wanted or 'official'} of {name}"
    reasons: dict[str, list[str]] = {}
    for task, one in tasks.items():
        if "record" not in one:
            reasons.setdefault(one["no_record_reason"], []).append(task)
    return "; ".join(
        reason if len(names) == wanted else f"{reason} (in {', '.join(names)})"
        for reason, names in reasons.items()
    )


def _suite_summary(result: SuiteResult, method: str | None) -> Summary:
    tasks = {name: _task_summary(run, method) for name, run in result.items() if is_benchmark(run)}
    first = next(iter(tasks.values()))
    shared = {name: first[name] for name in ("protocol", "convention", "method")}
    summary = shared | {
        **_figures(result),
        "tasks": tasks,
    }
    if reason := _why_no_suite_record(result, tasks):
        return summary | {"no_record_reason": reason}
    labels = ("eval_protocol_version", "backend", "checkpoint", "seed_base", "software")
    record = shared | {name: first["record"][name] for name in labels}
    return summary | {"record": record | statistics_over_tasks(tasks)}


def is_benchmark(result: RunResult | SuiteResult) -> bool:
    """Whether a benchmark's env has played in it."""
    runs = result.values() if isinstance(result, SuiteResult) else [result]
    return any("benchmark" in run.fingerprint for run in runs)


def summarize(result: RunResult | SuiteResult, *, method: str | None = None) -> Summary:
    """Sum up a run or a suite on a benchmark, as `evaluate` does.

    The summary has a `record` only if the run was full, clean and official, and else a
    `no_record_reason`. `method` labels it, and is by default the model's name.
    """
    if not is_benchmark(result):
        raise ValueError('this result is not of a benchmark, as that of run(model, "pusht") is')
    if isinstance(result, RunResult):
        return _task_summary(result, method)
    only, *others = result.values()
    return _suite_summary(result, method) if others else _task_summary(only, method)


def verdict(summary: Summary) -> str:
    """A sentence that says which record the run has earned, or why it has none."""
    if (record := summary.get("record")) is None:
        return f"No leaderboard record: {summary['no_record_reason']}."
    name, version = record["protocol"], record["eval_protocol_version"]
    return f"A leaderboard record of {name}, version {version}."


def save_record(result: RunResult | SuiteResult, out: str | os.PathLike[str]) -> None:
    """Keep the record in the run's folder or, if it has earned none, remove any earlier one."""
    path = Path(out).expanduser() / RECORD_FILE
    if "record" in (summary := summarize(result)):
        save(summary, path)
    else:
        for file in (path, csv_beside(path)):
            file.unlink(missing_ok=True)
