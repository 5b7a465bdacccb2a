"""One client's requests, from their decoded form to the envs and back."""

from __future__ import annotations

import functools
import io
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh._core.codec import ValueCodec
from rlmesh._core.meta import read_map, read_value
from rlmesh._core.tally import as_reward, succeeded
from rlmesh._core.wire import Writer
from rlmesh._data.contract import EDITIONS, EnvContract
from rlmesh._data.values import digest
from rlmesh._envs.env import Env
from rlmesh._envs.validator import CONFORMANCE_KEY, ValueValidator, as_sentence
from rlmesh._envs.vector import batch_of, infos_of, row_of
from rlmesh._remote.options import AHEAD_SECONDS
from rlmesh._remote.server.env_host import EnvHost, EnvSlot
from rlmesh._remote.server.ledger import Ledgers
from rlmesh._remote.wire.errors import Declined
from rlmesh._remote.wire.schema import EXACT_VALUES, STEP_AHEAD, VIEW, env_pb
from rlmesh._remote.wire.space_codec import view_codecs
from rlmesh._remote.wire.value_codec import Codecs, meta_writer
from rlmesh.adapters._projection import ObservationProjection

Fields = dict[str, Any]
_MOST_AHEAD = 64 << 20
_LOOK_NS = 1_000_000
_now = time.perf_counter_ns


@dataclass(frozen=True, slots=True)
class Hosting:
    """What all the sessions of one server share."""

    host: EnvHost
    contract: EnvContract
    codecs: Codecs
    policy: str
    max_message_bytes: int

    @property
    def is_lockstep(self) -> bool:
        return self.host.slots_per_lease < self.contract.num_envs


class EnvCalls:
    """Each request's method takes its arm, and returns the fields of the response's.

    It adds to `times` the moments when the env's own work began and ended. A request about one
    berth is answered on that berth's thread.
    """

    def __init__(self, hosting: Hosting, is_called_off: Callable[[], bool]) -> None:
        self._is_called_off = is_called_off
        self._most_ahead = min(hosting.max_message_bytes, _MOST_AHEAD)
        self._view: tuple[ObservationProjection, ValueCodec] | None = None
        self._projected: set[int] = set()
        self.slots: Sequence[EnvSlot] = ()
        self.ready: set[int] = set()
        self._hosting, self._contract, self._codecs = hosting, hosting.contract, hosting.codecs
        self._all_lanes, self._lockstep = list(range(self._contract.num_envs)), hosting.is_lockstep
        self._ledgers = Ledgers(self._contract)
        self._set_up(exact=False, policy="")

    def _set_up(self, *, exact: bool, policy: str) -> None:
        self._exact = exact
        self.auditor = ValueValidator(self._hosting.policy or policy)
        self._infos = meta_writer(exact=exact, lossy=self.auditor.lossy_info)

    def advisories(self) -> list[str]:
        """For our own clients. Others expect to find them in the info."""
        return [as_sentence(note) for note in self.auditor.take()] if self._exact else []

    def lanes_of(self, request: Any) -> list[int]:
        if not (lanes := request.env_indices):
            return self._all_lanes
        if len(set(lanes)) < len(lanes) or max(lanes) >= len(self._all_lanes):
            count = len(self._all_lanes)
            raise Declined(
                "INVALID_ACTION", f"lanes {lanes[:20]} are not distinct and below {count}"
            )
        return lanes  # type: ignore[no-any-return]

    def _env(self, lane: int) -> Env:
        slot = self.slots[lane]
        return slot.env or self._hosting.host.env_in(slot)

    def _on_each(self, lanes: list[int], call: Callable[..., Any], *columns: Any) -> list[Any]:
        """`call(lane, *row)` for every lane at once, each on its own thread."""
        rows = zip(lanes, *columns, strict=True)
        calls = [self.slots[row[0]].worker.submit(call, *row) for row in rows]
        return [call.result() for call in [call for call in calls if call.join()]]

    def _stepped_lanes(self, request: Any) -> list[int]:
        if self._lockstep and request.env_indices:
            raise Declined("UNSUPPORTED", "this env's lanes step together, so name none of them")
        return self.lanes_of(request)

    def configure(self, request: Any, times: list[int]) -> Fields:
        if request.selected_workflow_edition not in ("", *EDITIONS):
            raise Declined("INVALID_ACTION", f"this server has the editions {EDITIONS} only")
        self._set_up(exact=EXACT_VALUES in request.extensions, policy=request.validation_policy)
        known = (EXACT_VALUES,) if self._lockstep else (EXACT_VALUES, STEP_AHEAD, VIEW)
        if VIEW in known and request.view:
            try:
                view = ObservationProjection(self._contract, request.view)
                self._view = view, view_codecs(view)[1]
            except ValueError as error:
                raise Declined("INVALID_ACTION", error) from None
        return {"extensions": [name for name in known if name in request.extensions]}

    def _outcome(self, observation: Any, info: Any, lanes: list[int]) -> Fields:
        auditor, codec = self.auditor, self._codecs.observations[len(lanes)]
        try:
            packed: Any = codec.encode(observation, self._exact, auditor.observed)
            if self._projected and lanes[0] in self._projected:
                # Deferred, as this step's observation may turn out not to be wanted.
                packed = functools.partial(self._through_view, observation)
        except ValueError as error:
            raise Declined("INTERNAL", error) from None
        infos = self._infos.map(info) if info else None
        if auditor.unsent and not self._exact:
            infos = self._infos.map({**(info or {}), CONFORMANCE_KEY: auditor.take()})
        return {"observation": packed, "infos": infos}

    def _through_view(self, observation: Any) -> Writer:
        assert self._view is not None
        view, codec = self._view
        return codec.encode(view(observation), self._exact)

    def _observed(self, reply: Fields) -> Fields:
        if callable(reply["observation"]):
            reply["observation"] = reply["observation"]()
        return reply

    def reset(self, request: Any, times: list[int]) -> Fields:
        lanes = self._stepped_lanes(request)
        try:
            options = None if request.options is None else read_map(request.options)
            seeds = _seeds(request, len(lanes))
            restarted = np.ones(len(lanes), bool)
            if self._lockstep and options and "reset_mask" in options:
                restarted = np.reshape(np.asarray(options["reset_mask"], bool), len(lanes))
                options["reset_mask"] = restarted
        except ValueError as error:
            raise Declined("INVALID_ACTION", error) from None
        if request.through_view and (self._view is None or len(lanes) > 1):
            raise Declined("INVALID_ACTION", "through_view needs a configured view, and one lane")
        self.ready.difference_update(lanes)
        (self._projected.update if request.through_view else self._projected.difference_update)(
            lanes
        )
        times.append(_now())
        if self._lockstep:
            seed = seeds if any(seed is not None for seed in seeds) else None
            if seed and seeds == list(range(seeds[0] or 0, (seeds[0] or 0) + len(seeds))):
                seed = seeds[0]  # type: ignore[assignment]  # which every vector env takes
            observation, info = self._env(0).reset(seed, options)
        elif len(lanes) == 1:
            observation, info = self._env(lanes[0]).reset(seeds[0], options)
        else:
            rows = self._on_each(lanes, lambda i, seed: self._env(i).reset(seed, options), seeds)
            observation = batch_of(self._contract.observation_space, [row[0] for row in rows])
            info = infos_of([row[1] for row in rows])
        times.append(_now())
        reply = self._outcome(observation, info, lanes)
        if request.through_view:
            reply["start_digest"] = digest(observation)
        if not self._exact:
            self._ledgers.start(lanes, request.episode_ids, seeds, restarted)
        self.ready.update(lanes)
        return self._observed(reply)

    def step(self, request: Any, times: list[int]) -> Fields:
        """Adds to `request.earlier` the replies of the steps before the last."""
        lanes = self._stepped_lanes(request) if request.env_indices else self._all_lanes
        if len(lanes) > 1 and (request.further_actions or self._projected):
            raise Declined("UNSUPPORTED", "further actions and views are for one lane at a time")
        reply, info = self._step(lanes, request, request.action, times)
        if not request.further_actions:
            return self._observed(reply) if self._projected else reply
        size, looked = 0, times[0]
        for action in request.further_actions:
            ended = reply["terminated_mask"] != b"\0" or reply["truncated_mask"] != b"\0"
            if ended or (request.stop_on_success and succeeded(info)):
                break
            seen = self._observed(reply)["observation"] if request.every_observation else None
            size += len(seen or ()) + len(reply["infos"] or ()) + 64
            if 2 * size > self._most_ahead or times[-1] - times[0] > AHEAD_SECONDS * 1e9:
                break
            if times[-1] - looked > _LOOK_NS:  # asking gRPC takes as long as a fast step
                if self._is_called_off():
                    break
                looked = times[-1]
            # Copied, as the next step may write over the env's arrays.
            copies = {
                "observation": seen and seen.copied(),
                "infos": reply["infos"] and reply["infos"].copied(),
            }
            request.earlier.append(reply | copies)
            reply, info = self._step(lanes, request, action, times)
        return self._observed(reply)

    def _step(
        self, lanes: list[int], request: Any, packed: Any, times: list[int]
    ) -> tuple[Fields, Any]:
        if not self.ready.issuperset(lanes):
            raise Declined("NOT_READY", "no episode is in progress; reset before stepping")
        try:
            action = self._codecs.actions[len(lanes)].decode(packed, self.auditor.commanded)
        except ValueError as error:
            raise Declined("INVALID_ACTION", error) from None
        self.ready.difference_update(lanes)
        times.append(_now())
        if len(lanes) == 1:
            observation, reward, ended, cut, info = self._env(lanes[0]).step(action)
            times.append(_now())
            rewards = [as_reward(reward)]
            terminated, truncated = b"\1" if ended else b"\0", b"\1" if cut else b"\0"
        else:
            observation, rewards, *flags, info = self._step_many(lanes, action)
            times.append(_now())
            terminated, truncated = (np.asarray(column, bool).tobytes() for column in flags)
        self.auditor.rewarded(sum(rewards))
        reply = self._outcome(observation, info, lanes)
        reply["rewards"], reply["env_indices"] = rewards, request.env_indices
        reply["terminated_mask"], reply["truncated_mask"] = terminated, truncated
        if not self._exact:
            reply["completed_episodes"] = self._ledgers.step(
                lanes, request.episode_ids, reply, info, self._infos.map
            )
        self.ready.update(lanes)
        return reply, info

    def _step_many(self, lanes: list[int], action: Any) -> tuple[Any, ...]:
        if self._lockstep:
            observation, rewards, terminated, truncated, info = self._env(0).step(action)
            return observation, rewards.tolist(), terminated, truncated, info
        actions = [row_of(self._contract.action_space, action, row) for row in range(len(lanes))]
        rows = self._on_each(lanes, lambda lane, one: self._env(lane).step(one), actions)
        observations, rewards, terminated, truncated, infos = zip(*rows, strict=True)
        batch = batch_of(self._contract.observation_space, observations)
        return batch, list(map(as_reward, rewards)), terminated, truncated, infos_of(infos)

    def render(self, request: Any, times: list[int]) -> Fields:
        if len(request.env_indices) > 1:
            raise Declined("UNSUPPORTED", "render one lane at a time")
        lane, frame = self.lanes_of(request)[0], None
        if self._contract.render_mode:
            frame = self._env(0).render(lane) if self._lockstep else self._env(lane).render()
        if frame is not None and self._exact:
            return {"exact": self._infos.value(frame, "render()")}
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8):
            return {}
        from PIL import Image

        image = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
        image.save(png := io.BytesIO(), "PNG", compress_level=1)
        return {"frame": png.getvalue(), "format": env_pb.RENDER_FORMAT_PNG}

    def close(self, request: Any, times: list[int]) -> Fields:
        return {"final_episodes": () if self._exact else self._ledgers.close()}


def _seeds(request: Any, count: int) -> list[int | None]:
    """One for each lane. A single seed for several lanes counts up, as in Gymnasium."""
    seeds = list(request.seeds) if request.exact_seeds is None else read_value(request.exact_seeds)
    if not (isinstance(seeds, list) and all(isinstance(seed, int | None) for seed in seeds)):
        raise ValueError("seeds must be a list of integers")
    if len(seeds) > count:
        raise ValueError(f"{len(seeds)} seeds were sent for {count} lanes")
    if len(seeds) == 1 and seeds[0] is not None:
        return [seeds[0] + lane for lane in range(count)]
    return seeds + [None] * (count - len(seeds))
