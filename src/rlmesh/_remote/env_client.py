"""A served env, as a port."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import weakref
from typing import Any

import numpy as np

from rlmesh._contract import EnvContract
from rlmesh._core.meta import read_map, read_value
from rlmesh._env import Transition
from rlmesh._remote.address import Address
from rlmesh._remote.auditor import CONFORMANCE_KEY, as_sentence
from rlmesh._remote.dialer import Dialer, Meter
from rlmesh._remote.options import DEFAULT_GRACE, DialOptions, validation_policy
from rlmesh._remote.schema import EXACT_VALUES, env_pb
from rlmesh._remote.space_codec import read_env_spec
from rlmesh._remote.value_codec import meta_writer, value_codec
from rlmesh._rlmesh import EnvironmentException, ProtocolException
from rlmesh._run.ports import Episode
from rlmesh.results.advisories import Advisories
from rlmesh.results.telemetry import Telemetry

_ERRORS: dict[int, type[Exception]] = {
    env_pb.ENV_ERROR_CODE_TIMEOUT: TimeoutError,
    env_pb.ENV_ERROR_CODE_INVALID_ACTION: ValueError,
}


class EnvClient:
    def __init__(self, address: Address, options: DialOptions) -> None:
        self.dialer = Dialer(address, options, "rlmesh.env.v1.EnvService", env_pb)
        self.contract: EnvContract
        self.closed = False
        self._spec: Any = None
        self._exact = False
        self._episode_id: str | None = None
        self.report_to(Telemetry(), Advisories())
        weakref.finalize(self, self.dialer.hang_up).atexit = False

    def report_to(self, telemetry: Telemetry, advisories: Advisories) -> None:
        self._advisories = advisories
        self._meters = {op: Meter(telemetry, f"env.{op}") for op in ("reset", "step")}

    async def connect(self, *, wait: bool = True) -> None:
        dialer = self.dialer
        message = (await dialer.handshake([EXACT_VALUES], wait=wait)).env_contract
        try:
            contract = read_env_spec(
                message.spec,
                dialer.options.max_message_bytes,
                num_envs=message.num_envs or 1,
                render_mode=message.render_mode or None,
            )
        except ValueError as error:
            dialer.hang_up()
            kind = ValueError if "max_message_bytes" in str(error) else ProtocolException
            raise kind(f"cannot use the env at {dialer.address}: {error}") from None
        if self._spec is None:
            self.contract, self._spec = contract, message.spec
            self._observations, self._actions = (
                value_codec(side, getattr(contract, name), getattr(message.spec, name))
                for side, name in (("observation", "observation_space"), ("action", "action_space"))
            )
        elif changed := _differences(self.contract, contract):
            dialer.hang_up()
            raise ProtocolException(
                f"{dialer.address} now serves another env: its {' and '.join(changed)} changed"
            )

    async def _join(self) -> None:
        """Make sure of a live session, dialling again if the last one was lost."""
        self._check_open()
        dialer, conversation = self.dialer, self.dialer.conversation
        if dialer.connected and conversation is not None and conversation.failure is None:
            return
        self._episode_id = None
        if conversation is not None or not dialer.connected:
            # A loss that no call has reported yet must not hide behind a long wait.
            await self.connect(wait=conversation is None or conversation.failure is not None)
        dialer.join()
        request = {
            "selected_workflow_edition": dialer.edition,
            "validation_policy": validation_policy(),
            "extensions": dialer.capabilities & {EXACT_VALUES},
        }
        try:
            self._exact = EXACT_VALUES in (await self._ask("configure", request)).extensions
        except BaseException:
            dialer.hang_up()
            raise

    def _check_open(self) -> None:
        if self.closed:
            raise ConnectionError(f"the handle to {self.dialer.address} is closed")

    async def _ask(self, op: str, request: dict[str, Any]) -> Any:
        response = await self.dialer.ask(op, request, self._meters.get(op))
        for advisory in response.advisories:
            self._advisories.warn(advisory)
        if response.kind == op:
            return getattr(response, op)
        error, where = response.error, self.dialer.address
        if error.code != env_pb.ENV_ERROR_CODE_INVALID_ACTION or not error.is_recoverable:
            self._episode_id = self._episode_id if op == "render" else None
        if not error.is_recoverable:
            self.dialer.hang_up()
        trace = f"\n\nOn the server:\n{error.debug_info.rstrip()}" if error.debug_info else ""
        kind = _ERRORS.get(error.code, EnvironmentException)
        raise kind(f"{op} failed on {where}: {error.message}{trace}")

    def _read(self, response: Any) -> tuple[Any, dict[str, Any]]:
        try:
            observation = self._observations.decode(response.observation)
            info = read_map(response.infos)
        except ValueError as error:
            self._episode_id = None
            raise ProtocolException(f"{self.dialer.address} sent a bad reply: {error}") from None
        if not self._exact:
            for note in info.pop(CONFORMANCE_KEY, ()):
                self._advisories.warn(as_sentence(note))
        return observation, info

    def _note_lossy(self, key: str, what: str) -> None:
        self._advisories.warn(f"reset option {key!r} holds {what}, so it is sent as plain data")

    async def reset(
        self, episode: Episode, options: dict[str, Any] | None
    ) -> tuple[Any, dict[str, Any]]:
        await self._join()
        request: dict[str, Any] = {"episode_ids": [episode.id]}
        if (seed := episode.seed) is not None:
            if seed >= 2**63 and not self._exact:
                raise ValueError(f"{self.dialer.address} takes seeds below 2**63 only, got {seed}")
            request |= (
                {"seeds": [seed - 2**64], "unsigned_seeds": True}
                if seed >= 2**63
                else {"seeds": [seed]}
            )
        if options is not None:
            request["options"] = meta_writer(exact=self._exact, lossy=self._note_lossy).map(options)
        self._episode_id = None
        result = self._read(await self._ask("reset", request))
        self._episode_id = episode.id
        return result

    async def step(self, action: Any) -> Transition:
        conversation = self.dialer.conversation
        if self._episode_id is None or conversation is None or conversation.failure is not None:
            raise self._not_ready()
        packed = self._actions.encode(action, self._exact)
        step = await self._ask("step", {"action": packed, "episode_ids": (self._episode_id,)})
        observation, info = self._read(step)
        rewards, terminated, truncated = step.rewards, step.terminated_mask, step.truncated_mask
        if not len(rewards) == len(terminated) == len(truncated) == 1:
            self._episode_id = None
            raise ProtocolException(f"{self.dialer.address} did not send one reward and two flags")
        return observation, rewards[0], terminated != b"\0", truncated != b"\0", info

    def _not_ready(self) -> Exception:
        self._check_open()
        failure = self.dialer.conversation and self.dialer.conversation.failure
        if isinstance(failure, ConnectionError):
            return ConnectionError(f"{failure}; call reset() to dial again")
        why = f" ({failure})" if failure else ""
        return EnvironmentException(
            f"no episode is in progress on {self.dialer.address}{why}; call reset() before step()"
        )

    async def render(self, env_index: int = 0) -> Any:
        await self._join()
        render = await self._ask("render", {"env_indices": [env_index]})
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
        self.closed, self._episode_id = True, None
        try:
            with contextlib.suppress(ConnectionError, TimeoutError, RuntimeError):
                if self.dialer.conversation and self.dialer.conversation.failure is None:
                    await self.dialer.ask("close", {}, seconds=DEFAULT_GRACE)
        finally:
            self.dialer.hang_up()


def _differences(old: EnvContract, new: EnvContract) -> list[str]:
    before, after = old.to_dict(), new.to_dict()
    names = (field.name for field in dataclasses.fields(old))
    return [name for name in names if repr(before[name]) != repr(after[name])]
