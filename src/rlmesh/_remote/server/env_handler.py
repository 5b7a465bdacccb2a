"""Carries out one client's requests on its envs, from their decoded form to the reply's fields."""

from __future__ import annotations

import functools
import io
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from rlmesh._core.codec import ValueCodec
from rlmesh._core.meta import read_map, read_value
from rlmesh._core.tally import as_reward, succeeded
from rlmesh._core.wire import Writer
from rlmesh._data.contract import EDITIONS
from rlmesh._data.values import Action, Info, Observation, digest
from rlmesh._envs.env import Env
from rlmesh._envs.validator import CONFORMANCE_KEY, ValueValidator, as_sentence
from rlmesh._envs.vector import batch_of, infos_of, row_of
from rlmesh._episode.frames import Frames
from rlmesh._episode.ports import Transition
from rlmesh._remote.options import AHEAD_SECONDS
from rlmesh._remote.server.env_catalog import EnvCatalog, ServedEnvs
from rlmesh._remote.server.env_host import EnvSlot
from rlmesh._remote.server.episode_tracker import EpisodeTracker
from rlmesh._remote.server.session import RequestError
from rlmesh._remote.wire.frames import read_frames
from rlmesh._remote.wire.messages import (
    ConfigureEnvRequest,
    Data,
    Fields,
    RenderRequest,
    ResetRequest,
    StepRequest,
)
from rlmesh._remote.wire.schema import EXACT_VALUES, STEP_AHEAD, VARIANTS, VIEW, env_pb
from rlmesh._remote.wire.space_codec import projection_codecs
from rlmesh._remote.wire.value_codec import meta_writer
from rlmesh.adapters._projection import ObservationProjection

T = TypeVar("T")
_MAX_AHEAD_BYTES = 64 << 20
_STOP_CHECK_NS = 1_000_000
_now = time.perf_counter_ns


class EnvHandler:
    """Has a method for each kind of request, which takes its arm and gives the response's.

    Each adds to `times` the moments when the env's own work began and ended. A request about one
    slot must be handled on that slot's thread.
    """

    def __init__(
        self, catalog: EnvCatalog, variant: str, envs: ServedEnvs, should_stop: Callable[[], bool]
    ) -> None:
        """`variant` is the id by which the client has chosen `envs`, or is empty if it has not.

        `should_stop` ends playing ahead early, once the client or the server is going.
        """
        self._catalog, self.variant, self._should_stop = catalog, variant, should_stop
        self._max_ahead_bytes = min(catalog.max_message_bytes, _MAX_AHEAD_BYTES)
        self._projection: tuple[ObservationProjection, ValueCodec] | None = None
        self._projected: set[int] = set()  # the lanes whose observations go through it
        self.slots: Sequence[EnvSlot] = ()
        self.ready: set[int] = set()
        """The lanes that may step, as they have been reset and have not failed since."""
        self.builder, self._contract, self._codecs = envs.builder, envs.contract, envs.codecs
        self._all_lanes, self._lockstep = list(range(self._contract.num_envs)), envs.is_lockstep
        self._frames = self._contract.frames
        self._tracker = EpisodeTracker(self._contract)
        self._set_up(exact=False, policy="")

    def _set_up(self, *, exact: bool, policy: str) -> None:
        self._exact = exact
        self.validator = ValueValidator(self._catalog.policy or policy)
        self._infos = meta_writer(exact=exact, lossy=self.validator.lossy_info)

    def advisories(self) -> list[str]:
        """Take the warnings that are due to rlmesh's own client. Others find them in the info."""
        return [as_sentence(note) for note in self.validator.take()] if self._exact else []

    def lanes_of(self, request: ResetRequest | StepRequest | RenderRequest) -> Sequence[int]:
        """The lanes that a request names, or all of them if it names none."""
        if not (lanes := request.env_indices):
            return self._all_lanes
        if len(set(lanes)) < len(lanes) or max(lanes) >= len(self._all_lanes):
            count = len(self._all_lanes)
            raise RequestError(
                "INVALID_ACTION", f"lanes {lanes[:20]} are not distinct and below {count}"
            )
        return lanes

    def _env(self, lane: int) -> Env:
        slot = self.slots[lane]
        return slot.env or self._catalog.host.env_in(slot)

    def _on_each(
        self, lanes: Sequence[int], call: Callable[..., T], *columns: Sequence[object]
    ) -> list[T]:
        """Run `call(lane, *row)` for every lane at once, each on its own thread."""
        rows: Iterable[tuple[Any, ...]] = zip(lanes, *columns, strict=True)
        calls = [self.slots[row[0]].thread.submit(call, *row) for row in rows]
        return [call.result() for call in [call for call in calls if call.join()]]

    def _stepped_lanes(self, request: ResetRequest | StepRequest) -> Sequence[int]:
        """The lanes to reset or step. Those of a vector env cannot be named."""
        if self._lockstep and request.env_indices:
            raise RequestError(
                "UNSUPPORTED", "this env's lanes step together, so name none of them"
            )
        return self.lanes_of(request)

    def configure(self, request: ConfigureEnvRequest, times: list[int]) -> Fields:
        if request.selected_workflow_edition not in ("", *EDITIONS):
            raise RequestError("INVALID_ACTION", f"this server has the editions {EDITIONS} only")
        if request.variant not in ("", self.variant):
            raise RequestError("INVALID_ACTION", "name a variant before the first reset or render")
        self._set_up(exact=EXACT_VALUES in request.extensions, policy=request.validation_policy)
        known = [EXACT_VALUES, VARIANTS, *([] if self._lockstep else [STEP_AHEAD, VIEW])]
        if VIEW in known and request.view:
            try:
                projection = ObservationProjection(self._contract, request.view)
                self._projection = projection, projection_codecs(projection)[1]
            except ValueError as error:
                raise RequestError("INVALID_ACTION", error) from None
        agreed = [name for name in known if name in request.extensions]
        picked = self._catalog.picked_variant if agreed and not self.variant else ""
        return {"extensions": agreed, "picked_variant": picked or None}

    def _encode_outcome(self, observation: Observation, info: Info, lanes: Sequence[int]) -> Fields:
        """The reply's observation and infos. Pass it through `_with_observation` to send it."""
        validator, codec = self.validator, self._codecs.observations[len(lanes)]
        try:
            packed: object = codec.encode(observation, self._exact, validator.check_observation)
            if self._projected and lanes[0] in self._projected:
                # Deferred, as this step's observation may turn out not to be wanted.
                packed = functools.partial(self._encode_projected, observation)
        except ValueError as error:
            raise RequestError("INTERNAL", error) from None
        infos = self._infos.map(info) if info else None
        if validator.unsent and not self._exact:
            infos = self._infos.map({**(info or {}), CONFORMANCE_KEY: validator.take()})
        return {"observation": packed, "infos": infos}

    def _encode_projected(self, observation: Observation) -> Writer:
        assert self._projection is not None
        projection, codec = self._projection
        return codec.encode(projection(observation), self._exact)

    def _with_observation(self, reply: Fields) -> Fields:
        """Project and encode the reply's observation, if that was put off."""
        if callable(reply["observation"]):
            reply["observation"] = reply["observation"]()
        return reply

    def reset(self, request: ResetRequest, times: list[int]) -> Fields:
        lanes = self._stepped_lanes(request)
        try:
            options = None if request.options is None else read_map(request.options)
            seeds = _read_seeds(request, len(lanes))
            restarted = np.ones(len(lanes), bool)
            if self._lockstep and options and "reset_mask" in options:
                restarted = np.reshape(np.asarray(options["reset_mask"], bool), len(lanes))
                options["reset_mask"] = restarted
        except ValueError as error:
            raise RequestError("INVALID_ACTION", error) from None
        if request.through_view and (self._projection is None or len(lanes) > 1):
            raise RequestError(
                "INVALID_ACTION", "through_view needs a configured view, and one lane"
            )
        self.ready.difference_update(lanes)
        if request.through_view:
            self._projected.update(lanes)
        else:
            self._projected.difference_update(lanes)
        times.append(_now())
        if self._lockstep:
            seed: int | list[int | None] | None = (
                seeds if any(seed is not None for seed in seeds) else None
            )
            if seed and seeds == list(range(seeds[0] or 0, (seeds[0] or 0) + len(seeds))):
                seed = seeds[0]  # which every vector env takes
            observation, info = self._env(0).reset(seed, options)
        elif len(lanes) == 1:
            observation, info = self._env(lanes[0]).reset(seeds[0], options)
        else:
            rows = self._on_each(lanes, lambda i, seed: self._env(i).reset(seed, options), seeds)
            observation = batch_of(self._contract.observation_space, [row[0] for row in rows])
            info = infos_of([row[1] for row in rows])
        times.append(_now())
        reply = self._encode_outcome(observation, info, lanes)
        if request.through_view:
            reply["start_digest"] = digest(observation)
        if not self._exact:
            self._tracker.start(lanes, request.episode_ids, seeds, restarted)
        self.ready.update(lanes)
        return self._with_observation(reply)

    def step(self, request: StepRequest, times: list[int]) -> Fields:
        """Play the action, and as many of `further_actions` as may be.

        Returns the last step's reply, and adds those before it to `request.earlier`.
        """
        lanes = self._stepped_lanes(request) if request.env_indices else self._all_lanes
        if len(lanes) > 1 and (request.further_actions or self._projected):
            raise RequestError(
                "UNSUPPORTED", "further actions and views are for one lane at a time"
            )
        reply, info = self._step(lanes, request, request.action, times)
        if not request.further_actions:
            return self._with_observation(reply) if self._projected else reply
        size, checked = 0, times[0]
        for action in request.further_actions:
            ended = reply["terminated_mask"] != b"\0" or reply["truncated_mask"] != b"\0"
            if ended or (request.stop_on_success and succeeded(info)):
                break
            seen = (
                self._with_observation(reply)["observation"] if request.every_observation else None
            )
            size += len(seen or ()) + len(reply["infos"] or ()) + 64
            if 2 * size > self._max_ahead_bytes or times[-1] - times[0] > AHEAD_SECONDS * 1e9:
                break
            if times[-1] - checked > _STOP_CHECK_NS:  # asking gRPC takes as long as a fast step
                if self._should_stop():
                    break
                checked = times[-1]
            # Copied, as the next step may write over the env's arrays.
            copies = {
                "observation": seen and seen.copied(),
                "infos": reply["infos"] and reply["infos"].copied(),
            }
            request.earlier.append(reply | copies)
            reply, info = self._step(lanes, request, action, times)
        return self._with_observation(reply)

    def _step(
        self, lanes: Sequence[int], request: StepRequest, packed: Data | None, times: list[int]
    ) -> tuple[Fields, Info]:
        """Play one encoded action. Returns the reply's fields, and the env's own info."""
        if not self.ready.issuperset(lanes):
            raise RequestError("NOT_READY", "no episode is in progress; reset before stepping")
        try:
            action = self._codecs.actions[len(lanes)].decode(packed, self.validator.check_action)
            unread = self._unread(request) if request.unread else None
        except ValueError as error:
            raise RequestError("INVALID_ACTION", error) from None
        self.ready.difference_update(lanes)
        times.append(_now())
        if len(lanes) == 1:
            env = self._env(lanes[0])
            transition = env.step_without(action, unread) if unread else env.step(action)
            observation, reward, ended, cut, info = transition
            times.append(_now())
            rewards = [as_reward(reward)]
            terminated, truncated = b"\1" if ended else b"\0", b"\1" if cut else b"\0"
        else:
            observation, rewards, *flags, info = self._step_many(lanes, action)
            times.append(_now())
            terminated, truncated = (np.asarray(column, bool).tobytes() for column in flags)
        self.validator.check_reward(sum(rewards))
        reply = self._encode_outcome(observation, info, lanes)
        reply["rewards"], reply["env_indices"] = rewards, request.env_indices
        reply["terminated_mask"], reply["truncated_mask"] = terminated, truncated
        if not self._exact:
            reply["completed_episodes"] = self._tracker.step(
                lanes, request.episode_ids, reply, info, self._infos.map
            )
        self.ready.update(lanes)
        return reply, info

    def _unread(self, request: StepRequest) -> Frames:
        """The frames that the client will not read, of the step that the request has come to."""
        played = len(request.earlier)
        unread = read_frames(request.unread[played] if played < len(request.unread) else "")
        if unknown := unread - self._frames:
            raise ValueError(f"the observation has no image at {min(unknown, key=repr)!r:.200}")
        return unread

    def _step_many(self, lanes: Sequence[int], action: Action) -> Transition:
        if self._lockstep:
            observation, rewards, terminated, truncated, info = self._env(0).step(action)
            return observation, rewards.tolist(), terminated, truncated, info
        actions = [row_of(self._contract.action_space, action, row) for row in range(len(lanes))]
        rows = self._on_each(lanes, lambda lane, one: self._env(lane).step(one), actions)
        observations, rewards, terminated, truncated, infos = zip(*rows, strict=True)
        batch = batch_of(self._contract.observation_space, observations)
        return batch, list(map(as_reward, rewards)), terminated, truncated, infos_of(infos)

    def render(self, request: RenderRequest, times: list[int]) -> Fields:
        if len(request.env_indices) > 1:
            raise RequestError("UNSUPPORTED", "render one lane at a time")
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

    def close(self, request: object, times: list[int]) -> Fields:
        return {"final_episodes": () if self._exact else self._tracker.close()}


def _read_seeds(request: ResetRequest, count: int) -> list[int | None]:
    """A seed or None for each lane. A single seed for several lanes counts up, as in Gymnasium."""
    seeds = list(request.seeds) if request.exact_seeds is None else read_value(request.exact_seeds)
    if not (isinstance(seeds, list) and all(isinstance(seed, int | None) for seed in seeds)):
        raise ValueError("seeds must be a list of integers")
    if len(seeds) > count:
        raise ValueError(f"{len(seeds)} seeds were sent for {count} lanes")
    if len(seeds) == 1 and seeds[0] is not None:
        return [seeds[0] + lane for lane in range(count)]
    return seeds + [None] * (count - len(seeds))
