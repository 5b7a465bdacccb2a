"""The rules of an env session, as a client without our extensions meets them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rlmesh import spaces
from rlmesh._check.contract_rules import judge_contract
from rlmesh._check.either_service import probe_stream, request_ids, require_refusal
from rlmesh._check.findings import Finding, Report, require
from rlmesh._check.peer import Peer
from rlmesh._check.served_env import ServedEnv, random_actions
from rlmesh._data.contract import EDITIONS, TRIAL_INDEX
from rlmesh._data.values import space_leaves
from rlmesh._remote.wire.schema import SUBSET_STEP

Steps = Callable[[], Iterator[int]]
"""Counts the steps of one episode, up to its cap."""


def probe_env(peer: Peer, hello: Any, report: Report, steps: Steps) -> None:
    judge = partial(judge_contract, hello, peer.options.max_message_bytes)
    report.run("contract", judge, "describe both spaces as spaces.proto says")
    report.run("configure", partial(_configure, peer), "accept every edition that is listed")
    probe_stream(peer, report)
    probes: dict[str, tuple[Callable[[ServedEnv], Finding | str], str]] = {
        "bad action": (_bad_actions, "answer a recoverable INVALID_ACTION, and do not step"),
        "lanes": (_lanes, "take env_indices if, and only if, subset_step is advertised"),
        "records": (
            partial(_records, steps),
            "add one true EpisodeMetadata on the step that ends an episode; some clients go by it",
        ),
        "close": (_close, "return the open episodes as truncated, then end the stream with OK"),
    }
    try:
        env = ServedEnv(peer, hello, exact=False)
    except Exception:
        report.skip("the contract cannot be read", "reset and step", *probes)
    else:
        advice = "answer each with a row for every lane, in the contract's spaces"
        if report.run("reset and step", partial(_reset_and_step, env), advice):
            for name, (probe, advice) in probes.items():
                report.run(name, partial(probe, env), advice)
        else:
            report.skip("it needs a reset and a step that work", *probes)
    report.run("request ids", partial(request_ids, peer))
    peer.leave()


def _configure(peer: Peer) -> str:
    peer.join().ask("configure", selected_workflow_edition=EDITIONS[-1])
    return f"edition {EDITIONS[-1]} is accepted"


def _begin(env: ServedEnv) -> Iterator[Any]:
    env.reset(0, {TRIAL_INDEX: 0} if env.contract.wants_trial_index else None)
    return random_actions(env.contract, env.rows)


def _reset_and_step(env: ServedEnv) -> str:
    env.step(next(_begin(env)))
    return "the replies fit the contract"


def _spoilt(env: ServedEnv, action: Any) -> dict[str, Any]:
    leaves = list(env.packed(action, env.rows).leaves)
    spoilt: dict[str, Any] = {"a missing action": None}
    for index, (_, space) in enumerate(space_leaves(env.contract.action_space)):
        good = leaves[index]
        changes = {"an action of the wrong length": good + b"\0"}
        if isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f" and good:
            changes["a NaN action"] = np.full_like(
                np.frombuffer(good, space.dtype), np.nan
            ).tobytes()
        elif isinstance(space, spaces.Discrete):
            beyond = int(space.start) + int(space.n)
            if beyond <= np.iinfo(str(space.dtype)).max:
                changes["an action out of range"] = np.full(env.rows, beyond, space.dtype).tobytes()
        for what, data in changes.items():
            spoilt.setdefault(what, {"leaves": [*leaves[:index], data, *leaves[index + 1 :]]})
    return spoilt


def _bad_actions(env: ServedEnv) -> str:
    spoilt = _spoilt(env, action := next(_begin(env)))
    for what, value in spoilt.items():
        response = env.stream.post("step", action=value, episode_ids=env.ids)
        require_refusal(env.peer, response, what, "INVALID_ACTION")
    env.step(action)
    return f"{len(spoilt)} kinds are refused, and the episode goes on"


def _lanes(env: ServedEnv) -> Finding | str:
    if env.rows == 1:
        return Finding("skip", "there is one lane")
    _begin(env)
    action, last = next(random_actions(env.contract, 1)), env.rows - 1
    step = partial(env.stream.post, "step", action=env.packed(action, 1), episode_ids=env.ids[-1:])
    if SUBSET_STEP not in env.capabilities:
        require_refusal(env.peer, step(env_indices=[last]), "a step of one lane", "UNSUPPORTED")
        return "they step together, and naming one is refused"
    require_refusal(env.peer, step(env_indices=[last + 1]), "an unknown lane", "INVALID_ACTION")
    env.read(reply := env.step_reply(action, (last,)), 1)
    require(list(reply.env_indices) == [last], "the reply does not repeat env_indices")
    return "one steps alone, and an unknown one is refused"


def _ended(reply: Any) -> list[int]:
    flags = zip(reply.terminated_mask, reply.truncated_mask, strict=True)
    return [lane for lane, pair in enumerate(flags) if any(pair)]


def _require_record(records: Any, episode_id: str, **expected: Any) -> None:
    found = [record for record in records if record.episode_id == episode_id]
    require(len(found) == 1, f"an episode ended, and {len(found)} records have its id")
    for name, wanted in expected.items():
        got = getattr(found[0], name)
        # Loosely, since a server may add up its rewards in float32.
        agree = math.isclose(got, wanted, rel_tol=1e-4 * isinstance(got, float), abs_tol=1e-4)
        require(agree or math.isnan(wanted), f"the record's {name} is {got}, not {wanted}")


def _records(steps: Steps, env: ServedEnv) -> Finding | str:
    actions, totals, count = _begin(env), np.zeros(env.rows), 0
    for count in steps():
        reply = env.step_reply(next(actions))
        totals += reply.rewards
        ended, records = _ended(reply), reply.completed_episodes
        running = {name for lane, name in enumerate(env.ids) if lane not in ended}
        early = any(record.episode_id in running for record in records)
        require(not early, f"step {count} has a record of an episode that goes on")
        for lane in ended:
            _require_record(
                records,
                env.ids[lane],
                env_index=lane,
                seed=lane,
                step_count=count,
                cumulative_reward=totals[lane],
                terminated=bool(reply.terminated_mask[lane]),
                truncated=bool(reply.truncated_mask[lane]),
            )
        if ended:
            return f"an episode of {count} steps has a true record"
    advice = "raise --max-episode-steps and --max-episode-seconds to see one"
    return Finding("skip", f"no episode ended within {count} steps", advice)


def _close(env: ServedEnv) -> str:
    ended = _ended(env.step_reply(next(_begin(env))))
    records = env.stream.ask("close", reason="checked").final_episodes
    for lane in set(range(env.rows)).difference(ended):
        _require_record(records, env.ids[lane], step_count=1, truncated=True)
    env.stream.require_end()
    return "returns the open episodes, and ends the stream"
