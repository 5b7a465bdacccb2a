"""Probes an env server's contract and session, as a client without our extensions meets them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rlmesh import spaces
from rlmesh._check.env_values import random_actions
from rlmesh._check.findings import Finding, Report, require
from rlmesh._check.probe_any_server import check_request_ids, probe_stream, require_refusal
from rlmesh._check.probe_client import ProbeClient, ServedEnv, contract_from_handshake
from rlmesh._data.contract import EDITIONS, TRIAL_INDEX
from rlmesh._data.values import Action, space_leaves
from rlmesh._envs.autoreset import DISABLED, SAME_STEP
from rlmesh._remote.wire.schema import DTYPES, SUBSET_STEP, capabilities_of

StepCounter = Callable[[], Iterator[int]]
"""Counts the steps of one episode, up to its limit."""


def probe_env(client: ProbeClient, handshake: Any, report: Report, steps: StepCounter) -> None:
    """Run every probe of an env server that has answered the handshake."""
    judge = partial(_check_contract, handshake, client.options.max_message_bytes)
    report.run("contract", judge, "describe both spaces as spaces.proto says")
    report.run("configure", partial(_configure, client), "accept every edition that is listed")
    probe_stream(client, report)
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
        env = ServedEnv(client, handshake, exact=False)
    except Exception:
        report.skip("the contract cannot be read", "reset and step", *probes)
    else:
        advice = "answer each with a row for every lane, in the contract's spaces"
        if report.run("reset and step", partial(_reset_and_step, env), advice):
            for name, (probe, advice) in probes.items():
                report.run(name, partial(probe, env), advice)
        else:
            report.skip("it needs a reset and a step that work", *probes)
    report.run("request ids", partial(check_request_ids, client))
    client.close_stream()


def _configure(client: ProbeClient) -> str:
    client.join().ask("configure", selected_workflow_edition=EDITIONS[-1])
    return f"edition {EDITIONS[-1]} is accepted"


def _start_episode(env: ServedEnv) -> Iterator[Action]:
    """Reset the env, and return the actions to play."""
    env.reset(0, {TRIAL_INDEX: 0} if env.contract.wants_trial_index else None)
    return random_actions(env.contract, env.rows)


def _reset_and_step(env: ServedEnv) -> str:
    env.step(next(_start_episode(env)))
    return "the replies fit the contract"


def _invalid_actions(env: ServedEnv, action: Action) -> dict[str, object]:
    """Make encoded actions that a server must refuse from a valid one, by what is wrong."""
    leaves = list(env.encode_action(action, env.rows).leaves)
    invalid: dict[str, object] = {"a missing action": None}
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
            invalid.setdefault(what, {"leaves": [*leaves[:index], data, *leaves[index + 1 :]]})
    return invalid


def _bad_actions(env: ServedEnv) -> str:
    """Probe that invalid actions are refused, and leave the episode as it was."""
    invalid = _invalid_actions(env, action := next(_start_episode(env)))
    for what, value in invalid.items():
        response = env.stream.post("step", action=value, episode_ids=env.ids)
        require_refusal(env.client, response, what, "INVALID_ACTION")
    env.step(action)
    return f"{len(invalid)} kinds are refused, and the episode goes on"


def _lanes(env: ServedEnv) -> Finding | str:
    """Probe that one lane can be stepped alone exactly if the server says so."""
    if env.rows == 1:
        return Finding("skip", "there is one lane")
    _start_episode(env)
    action, last = next(random_actions(env.contract, 1)), env.rows - 1
    step = partial(
        env.stream.post, "step", action=env.encode_action(action, 1), episode_ids=env.ids[-1:]
    )
    if SUBSET_STEP not in env.capabilities:
        require_refusal(env.client, step(env_indices=[last]), "a step of one lane", "UNSUPPORTED")
        return "they step together, and naming one is refused"
    require_refusal(env.client, step(env_indices=[last + 1]), "an unknown lane", "INVALID_ACTION")
    env.decode(reply := env.step_reply(action, (last,)), 1)
    require(list(reply.env_indices) == [last], "the reply does not repeat env_indices")
    return "one steps alone, and an unknown one is refused"


def _ended(reply: Any) -> list[int]:
    """List the lanes whose episodes ended in this step."""
    flags = zip(reply.terminated_mask, reply.truncated_mask, strict=True)
    return [lane for lane, both in enumerate(flags) if any(both)]


def _require_record(records: Iterable[Any], episode_id: str, **expected: float) -> None:
    """Require exactly one record of that episode, with these fields."""
    found = [record for record in records if record.episode_id == episode_id]
    require(len(found) == 1, f"an episode ended, and {len(found)} records have its id")
    for name, wanted in expected.items():
        got = getattr(found[0], name)
        # Loosely, since a server may add up its rewards in float32.
        agree = math.isclose(got, wanted, rel_tol=1e-4 * isinstance(got, float), abs_tol=1e-4)
        require(agree or math.isnan(wanted), f"the record's {name} is {got}, not {wanted}")


def _records(steps: StepCounter, env: ServedEnv) -> Finding | str:
    """Probe that the step which ends an episode, and no other, has a true record of it."""
    actions, totals, count = _start_episode(env), np.zeros(env.rows), 0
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
    """Probe that `close` returns the open episodes as truncated, and ends the stream."""
    ended = _ended(env.step_reply(next(_start_episode(env))))
    records = env.stream.ask("close", reason="checked").final_episodes
    for lane in set(range(env.rows)).difference(ended):
        _require_record(records, env.ids[lane], step_count=1, truncated=True)
    env.stream.require_end()
    return "returns the open episodes, and ends the stream"


def _space_violations(name: str, spec: Any) -> Iterator[str]:
    """Yield the rules of spaces.proto that a space breaks."""
    arm, dtype = spec.WhichOneof("spec"), DTYPES.get(spec.dtype)
    if arm in ("dict", "tuple"):
        inner = getattr(spec, arm).spaces
        keys = spec.dict.keys if arm == "dict" else range(len(inner))
        for key, child in zip(keys, inner, strict=False):
            yield from _space_violations(f"{name}[{key!r}]", child)
    elif arm == "box" and not spec.shape:
        yield f"{name} is a box with no axis"
    elif arm == "text" and (dtype != "uint8" or spec.text.min_length < 1):
        yield f"{name} is text, which needs the dtype UINT8 and a min_length of 1 or more"
    elif arm in ("discrete", "multi_discrete") and dtype is not None and dtype.kind not in "iu":
        yield f"{name} is discrete, but has the dtype {dtype}"
    elif arm == "multi_discrete" and len(spec.multi_discrete.nvec) != math.prod(spec.shape):
        yield f"{name} has an nvec that does not fill its shape"


def _check_contract(handshake: Any, limit: int) -> Finding:
    """Check the contract by the protocol's rules, which are stricter than our own client."""
    message = handshake.env_contract
    violations = [
        *_space_violations("observation", message.spec.observation_space),
        *_space_violations("action", message.spec.action_space),
    ]
    require(not violations, "; ".join(violations))
    contract = contract_from_handshake(handshake, limit)
    count, mode = contract.num_envs, contract.autoreset_mode
    alone = SUBSET_STEP in capabilities_of(handshake.base)
    shape = "one env" if count == 1 else f"{count} lanes" if alone else f"a vector env of {count}"
    detail = f"{contract.id}: {shape}, autoreset {mode}"
    if mode == SAME_STEP or (mode == DISABLED and count > 1 and not alone):
        return Finding("warn", detail, "other implementations need NextStep, or lanes")
    return Finding("pass", detail)
