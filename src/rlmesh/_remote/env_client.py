"""The connection to a served env: dialling, dialling again, and what its errors mean."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from rlmesh._contract import EnvContract
from rlmesh._core.meta import read_map, read_value
from rlmesh._remote.address import Address
from rlmesh._remote.auditor import CONFORMANCE_KEY, as_sentence
from rlmesh._remote.dialer import Dialer, Meter
from rlmesh._remote.errors import remote_trace
from rlmesh._remote.options import DialOptions, validation_policy
from rlmesh._remote.schema import EXACT_VALUES, SUBSET_STEP, env_pb
from rlmesh._remote.space_codec import read_contract
from rlmesh._remote.value_codec import Codecs, meta_writer
from rlmesh._rlmesh import EnvironmentException, ProtocolException
from rlmesh._run.ports import SHARED_ENV, Surroundings

_ERRORS: dict[int, type[Exception]] = {
    env_pb.ENV_ERROR_CODE_TIMEOUT: TimeoutError,
    env_pb.ENV_ERROR_CODE_INVALID_ACTION: ValueError,
}


class EnvClient:
    """Requests name their lanes, or none for all. Values have a row for each, unless it is one."""

    def __init__(self, address: Address, options: DialOptions) -> None:
        self.dialer = Dialer(address, options, "rlmesh.env.v1.EnvService", env_pb)
        self.contract: EnvContract
        self.closed = False
        self._codecs: Codecs | None = None
        self._exact = False
        self._ready: dict[int, object] = {}  # for each lane that may step, who reset it
        self._report_to(Surroundings())

    @property
    def steps_lanes_alone(self) -> bool:
        return self.contract.num_envs == 1 or SUBSET_STEP in self.dialer.capabilities

    def _report_to(self, around: Surroundings) -> None:
        self._advisories = around.advisories
        self._meters = {op: Meter(around.telemetry, f"env.{op}") for op in ("reset", "step")}

    async def attend(self, around: Surroundings) -> None:
        """Begin a session's use. It hears every advisory afresh, and keeps a server from idling."""
        self._report_to(around)
        await (self._configure() if self.dialer.joined and self._exact else self.join())

    async def connect(self, *, wait: bool = True) -> None:
        dialer = self.dialer
        message = (await dialer.handshake([EXACT_VALUES], wait=wait)).env_contract
        alone = SUBSET_STEP in dialer.capabilities
        try:
            contract = read_contract(message, dialer.options.max_message_bytes, lanes_alone=alone)
        except ValueError as error:
            dialer.hang_up()
            kind = ValueError if "max_message_bytes" in str(error) else ProtocolException
            raise kind(f"cannot use the env at {dialer.address}: {error}") from None
        if self._codecs is None:
            self.contract, self._codecs = contract, Codecs(contract, message.spec)
            self._all_lanes = range(contract.num_envs)
        elif changed := self.contract.differences(contract):
            dialer.hang_up()
            raise ProtocolException(
                f"{dialer.address} now serves another env: its {' and '.join(changed)} changed"
            )

    async def join(self) -> None:
        """Make sure of a live session, dialling again if the last one was lost."""
        self._check_open()
        if self.dialer.joined:
            return
        self._ready.clear()
        await self.dialer.join(self.connect)
        await self._configure()

    async def _configure(self) -> None:
        request = {
            "selected_workflow_edition": self.dialer.edition,
            "validation_policy": validation_policy(),
            "extensions": self.dialer.capabilities & {EXACT_VALUES},
        }
        try:
            self._exact = EXACT_VALUES in (await self._ask("configure", request)).extensions
        except BaseException:
            self.dialer.hang_up()
            raise

    def _check_open(self) -> None:
        if self.closed:
            raise ConnectionError(f"the handle to {self.dialer.address} is closed")

    async def _ask(self, op: str, request: dict[str, Any]) -> Any:
        response = await self.dialer.post(op, request, self._meters.get(op))
        for advisory in response.advisories:
            self._advisories.warn(advisory)
        if response.kind == op:
            return getattr(response, op)
        error = response.error
        if op == "step" and error.code != env_pb.ENV_ERROR_CODE_INVALID_ACTION:
            self._unready(request["env_indices"])
        if not error.is_recoverable:
            self.dialer.hang_up()
        kind = _ERRORS.get(error.code, EnvironmentException)
        raise kind(f"{op} failed on {self.dialer.address}: {error.message}{remote_trace(error)}")

    def _read(self, response: Any, rows: int) -> tuple[Any, dict[str, Any]]:
        assert self._codecs is not None
        try:
            observation = self._codecs.observations[rows].decode(response.observation)
            info = read_map(response.infos)
        except ValueError as error:
            raise self._bad_reply(error) from None
        if not self._exact:
            for note in info.pop(CONFORMANCE_KEY, ()):
                self._advisories.warn(as_sentence(note))
        return observation, info

    def _unready(self, lanes: list[int]) -> None:
        for lane in lanes or self._all_lanes:
            self._ready.pop(lane, None)

    def _bad_reply(self, fault: object) -> Exception:
        self._ready.clear()
        return ProtocolException(f"{self.dialer.address} sent a bad reply: {fault}")

    def _note_lossy(self, key: str, what: str) -> None:
        self._advisories.warn(f"reset option {key!r} holds {what}, so it is sent as plain data")

    async def reset(
        self,
        lanes: list[int],
        ids: list[str],
        seeds: list[int | None],
        options: Any,
        driver: object,
    ) -> tuple[Any, dict[str, Any]]:
        await self.join()
        writer = meta_writer(exact=self._exact, lossy=self._note_lossy)
        request: dict[str, Any] = {"env_indices": lanes, "episode_ids": ids}
        if all(seed is not None and seed < 2**63 for seed in seeds):
            request["seeds"] = seeds
        elif any(seed is not None for seed in seeds):
            if not self._exact:
                raise ValueError(
                    f"{self.dialer.address} takes a seed below 2**63 for every lane or for none, "
                    f"got {seeds}"
                )
            request["exact_seeds"] = writer.value(seeds, "seeds")
        if options is not None:
            request["options"] = writer.map(options)
        self._unready(lanes)
        result = self._read(await self._ask("reset", request), len(ids))
        self._ready.update(dict.fromkeys(lanes or self._all_lanes, driver))
        return result

    async def step(
        self, lanes: list[int], ids: list[str], action: Any, driver: object
    ) -> tuple[Any, ...]:
        """The observation, a list of rewards, two masks of bytes, and the info."""
        conversation, rows = self.dialer.conversation, len(ids)
        lost = conversation is None or conversation.failure is not None
        holder = self._ready.get(lanes[0] if lanes else 0)
        if lost or self._codecs is None or holder is None:
            raise self._not_ready()
        if holder is not driver:
            raise RuntimeError(SHARED_ENV)
        packed = self._codecs.actions[rows].encode(action, self._exact)
        step = await self._ask("step", {"action": packed, "env_indices": lanes, "episode_ids": ids})
        observation, info = self._read(step, rows)
        rewards, terminated, truncated = step.rewards, step.terminated_mask, step.truncated_mask
        if not len(rewards) == len(terminated) == len(truncated) == rows:
            raise self._bad_reply("it needs a reward and two flags for each lane")
        return observation, rewards, terminated, truncated, info

    def _not_ready(self) -> Exception:
        self._check_open()
        failure = self.dialer.conversation and self.dialer.conversation.failure
        if isinstance(failure, ConnectionError):
            return ConnectionError(f"{failure}; call reset() to dial again")
        why = f" ({failure})" if failure else ""
        return EnvironmentException(
            f"no episode is in progress on {self.dialer.address}{why}; call reset() before step()"
        )

    async def render(self, lane: int = 0) -> Any:
        await self.join()
        render = await self._ask("render", {"env_indices": [lane]})
        if render.exact is not None:
            return read_value(render.exact)
        if render.frame is None or render.format > env_pb.RENDER_FORMAT_PNG:
            return None
        from PIL import Image

        return np.atleast_3d(np.array(Image.open(io.BytesIO(render.frame), formats=["PNG"])))

    async def shutdown(self, reason: str) -> bool:
        self._check_open()
        return await self.dialer.shutdown(reason)

    async def close(self) -> None:
        """Waits for the server to let go of the env, so that the next client finds it free."""
        self.closed = True
        await self.dialer.leave("close", {})
