"""A served env with the calls of a local `Env`, on a stream that forgives a server's slips."""

from __future__ import annotations

import copy
import io
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from rlmesh._check.contract_rules import contract_in
from rlmesh._check.findings import require
from rlmesh._check.peer import Peer, Stream
from rlmesh._core.meta import read_map, read_value
from rlmesh._data.contract import EnvContract
from rlmesh._episode.ports import Transition
from rlmesh._remote.wire.schema import EXACT_VALUES, capabilities_of, spaces_pb
from rlmesh._remote.wire.value_codec import Codecs, meta_writer


def random_actions(contract: EnvContract, rows: int) -> Iterator[Any]:
    """The same ones every time, so that two episodes differ only by what the env did."""
    require(contract.action_space is not None, "the env has no action_space")
    space = copy.deepcopy(contract.action_space)
    space = space if rows == 1 else batch_space(space, rows)
    space.seed(20260601)  # far from the episodes' seeds, or the env would draw the same numbers
    while True:
        yield space.sample()


class ServedEnv:
    def __init__(self, peer: Peer, hello: Any, *, exact: bool) -> None:
        """`exact`: ask for values in the env's own dtypes, if the server can send them so."""
        self.peer, self.capabilities = peer, capabilities_of(hello.base)
        self.contract = contract_in(hello, peer.options.max_message_bytes)
        self.rows, self.ids = self.contract.num_envs, list[str]()
        self.stream: Stream
        self._codecs = Codecs(self.contract, hello.env_contract.spec)
        self._exact = exact and EXACT_VALUES in self.capabilities
        self._configured: Stream | None = None

    def packed(self, action: Any, rows: int) -> Any:
        data = bytes(self._codecs.actions[rows].encode(action, self._exact))
        return spaces_pb.SpaceValue.FromString(data)

    def read(self, reply: Any, rows: int) -> tuple[Any, dict[str, Any]]:
        observation = self._codecs.observations[rows].decode(reply.observation.SerializeToString())
        return observation, read_map(reply.infos.SerializeToString())

    def reset(self, seed: int, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        self.stream = stream = self.peer.join()
        if self._exact and self._configured is not stream:
            stream.ask("configure", extensions=[EXACT_VALUES])
            self._configured = stream
        self.ids = [str(uuid.uuid4()) for _ in range(self.rows)]
        request: dict[str, Any] = {"seeds": range(seed, seed + self.rows), "episode_ids": self.ids}
        if options is not None:
            data = bytes(meta_writer(exact=False).map(options))
            request["options"] = spaces_pb.MetaMap.FromString(data)
        return self.read(stream.ask("reset", **request), self.rows)

    def step_reply(self, action: Any, lanes: tuple[int, ...] = ()) -> Any:
        ids = [self.ids[lane] for lane in lanes] or self.ids
        packed = self.packed(action, len(ids))
        reply = self.stream.ask("step", action=packed, episode_ids=ids, env_indices=lanes)
        for name in ("rewards", "terminated_mask", "truncated_mask"):
            size = len(getattr(reply, name))
            require(size == len(ids), f"{name} has {size} entries for {len(ids)} lane(s)")
        return reply

    def step(self, action: Any) -> Transition:
        reply = self.step_reply(action)
        observation, info = self.read(reply, self.rows)
        masks = (reply.terminated_mask, reply.truncated_mask)
        columns = [np.array(reply.rewards), *(np.frombuffer(mask, np.uint8) != 0 for mask in masks)]
        reward, terminated, truncated = (c[0] if self.rows == 1 else c for c in columns)
        return observation, reward, terminated, truncated, info

    def render(self, lane: int = 0) -> Any:
        from PIL import Image

        reply = self.stream.ask("render", env_indices=[lane])
        if reply.HasField("exact"):
            return read_value(reply.exact.SerializeToString())
        if not reply.HasField("frame"):
            return None
        return np.array(Image.open(io.BytesIO(reply.frame), formats=["PNG"]))
