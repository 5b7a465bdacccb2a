"""One client's requests, from their decoded form to the env and back."""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlmesh._contract import EDITIONS
from rlmesh._core.codec import ValueCodec
from rlmesh._core.meta import read_map
from rlmesh._core.tally import as_reward
from rlmesh._env import Env
from rlmesh._remote.auditor import CONFORMANCE_KEY, Auditor, as_sentence
from rlmesh._remote.ledger import Ledger
from rlmesh._remote.schema import EXACT_VALUES, env_pb
from rlmesh._remote.value_codec import meta_writer

Fields = dict[str, Any]
_now = time.perf_counter_ns


class Declined(Exception):
    """A failure that is the request's or the protocol's, so it needs no traceback."""

    def __init__(self, code: str, message: object) -> None:
        super().__init__(str(message))
        self.code = code


@dataclass(frozen=True, slots=True)
class Codecs:
    observations: ValueCodec
    actions: ValueCodec
    policy: str


class EnvCalls:
    """Each method takes the arm of a JoinRequest, and returns the fields of the response's."""

    def __init__(self, codecs: Codecs, env: Callable[[], Env]) -> None:
        self.ready = False
        self.called = self.returned = 0
        """When the latest call to the env began and ended."""
        self._codecs, self._env = codecs, env
        self._ledger = Ledger(0)
        self._set_up(exact=False, policy="")

    def _set_up(self, *, exact: bool, policy: str) -> None:
        self._exact = exact
        self.auditor = Auditor(self._codecs.policy or policy)
        self._infos = meta_writer(exact=exact, lossy=self.auditor.lossy_info)

    def advisories(self) -> list[str]:
        """For our own clients. Others expect to find them in the info."""
        return [as_sentence(note) for note in self.auditor.take()] if self._exact else []

    def configure(self, request: Any) -> Fields:
        if request.selected_workflow_edition not in ("", *EDITIONS):
            raise Declined("INVALID_ACTION", f"this server has the editions {EDITIONS} only")
        self._set_up(exact=EXACT_VALUES in request.extensions, policy=request.validation_policy)
        return {"extensions": [EXACT_VALUES] * self._exact}

    def _outcome(self, observation: Any, info: Any) -> Fields:
        auditor = self.auditor
        try:
            packed = self._codecs.observations.encode(observation, self._exact, auditor.observed)
        except ValueError as error:
            raise Declined("INTERNAL", error) from None
        infos = self._infos.map(info) if info else None
        if auditor.unsent and not self._exact:
            infos = self._infos.map({**(info or {}), CONFORMANCE_KEY: auditor.take()})
        return {"observation": packed, "infos": infos}

    def reset(self, request: Any) -> Fields:
        sent = seed = request.seeds[0] if request.seeds else None
        if seed is not None and request.unsigned_seeds:
            seed %= 2**64
        try:
            options = None if request.options is None else read_map(request.options)
        except ValueError as error:
            raise Declined("INVALID_ACTION", f"reset options: {error}") from None
        self.ready, env = False, self._env()
        self.called = _now()
        observation, info = env.reset(seed, options)
        self.returned = _now()
        reply = self._outcome(observation, info)
        self._ledger.start(request.episode_ids[0] if request.episode_ids else "", sent)
        self.ready = True
        return reply

    def step(self, request: Any) -> Fields:
        if not self.ready:
            raise Declined("NOT_READY", "no episode is in progress; reset before stepping")
        try:
            action = self._codecs.actions.decode(request.action, self.auditor.commanded)
        except ValueError as error:
            raise Declined("INVALID_ACTION", error) from None
        self.ready, env = False, self._env()
        self.called = _now()
        observation, reward, terminated, truncated, info = env.step(action)
        self.returned = _now()
        reward, terminated, truncated = as_reward(reward), bool(terminated), bool(truncated)
        if reward != reward:
            self.auditor.fault("reward", "nan", "is NaN")
        reply = self._outcome(observation, info)
        reply["rewards"] = (reward,)
        reply["terminated_mask"] = b"\1" if terminated else b"\0"
        reply["truncated_mask"] = b"\1" if truncated else b"\0"
        reply["env_indices"] = request.env_indices
        if not self._exact:
            ended = self._ledger.step(reward, terminated, truncated, reply["infos"])
            reply["completed_episodes"] = ended
        self.ready = True
        return reply

    def render(self, request: Any) -> Fields:
        env = self._env()
        frame = env.render() if env.contract.render_mode else None
        if frame is not None and self._exact:
            return {"exact": self._infos.value(frame, "render()")}
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8):
            return {}
        from PIL import Image

        image = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
        image.save(png := io.BytesIO(), "PNG", compress_level=1)
        return {"frame": png.getvalue(), "format": env_pb.RENDER_FORMAT_PNG}

    def close(self, request: Any) -> Fields:
        return {"final_episodes": () if self._exact else self._ledger.close()}
