"""The env service: its contract, and the requests of one client's session."""

from __future__ import annotations

import io
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from rlmesh._contract import EDITIONS, SUCCESS_RULE_KEY, EnvContract
from rlmesh._core.tally import as_reward
from rlmesh._env import Env
from rlmesh._remote.alarm import Alarm
from rlmesh._remote.auditor import Auditor
from rlmesh._remote.env_host import EnvHost, Seat
from rlmesh._remote.grpc_listener import ServerStream
from rlmesh._remote.ledger import Ledger
from rlmesh._remote.meta import MetaWriter, read_map
from rlmesh._remote.options import too_large, validation_policy
from rlmesh._remote.schema import EXACT_VALUES, capabilities_of, core_pb, env_pb
from rlmesh._remote.space_codec import check_size, write_env_spec
from rlmesh._remote.value_codec import ValueCodec

_log = logging.getLogger("rlmesh")
_now = time.perf_counter_ns


class EnvService:
    name, component, messages = "rlmesh.env.v1.EnvService", "rlmesh-env", env_pb
    capabilities: Iterable[str] = (EXACT_VALUES,)

    def __init__(self, host: EnvHost, contract: EnvContract, max_message_bytes: int) -> None:
        if callable(contract.metadata.get(SUCCESS_RULE_KEY)):
            raise ValueError(
                'a served env\'s success rule must be "final" or "any", as a function cannot '
                "travel; pass the function to run(success=...) instead"
            )
        self.host, self.contract, self.limit = host, contract, max_message_bytes
        self.policy = validation_policy()
        self._described = {}
        for exact in (False, True):
            self._described[exact] = message = core_pb.EnvContract(
                num_envs=1,
                render_mode=contract.render_mode or "",
                autoreset_mode=core_pb.AUTORESET_MODE_DISABLED,
            )
            write_env_spec(contract, spec := message.spec, exact=exact)
        check_size(spec, 1, max_message_bytes)
        self.observations = ValueCodec(
            "observation", contract.observation_space, spec.observation_space
        )
        self.actions = ValueCodec("action", contract.action_space, spec.action_space)

    def introduce(self, request: Any, response: Any) -> None:
        exact = EXACT_VALUES in capabilities_of(request.base)
        response.env_contract.CopyFrom(self._described[exact])

    def admit(self, stream: ServerStream, stopping: threading.Event) -> EnvGuest:
        return EnvGuest(self, stream, stopping)

    def close(self, seconds: float) -> None:
        self.host.close(seconds)


class _Declined(Exception):
    def __init__(self, code: str, message: object) -> None:
        super().__init__(str(message))
        self.code = getattr(env_pb, f"ENV_ERROR_CODE_{code}")


class EnvGuest:
    """Once a client has an env, its stream is read on that env's thread, to spare a hop."""

    def __init__(self, service: EnvService, stream: ServerStream, stopping: threading.Event):
        self._service, self._stream, self._stopping = service, stream, stopping
        self._seat: Seat | None = None
        self._ledger = Ledger()
        self._ready = False
        self._unanswered: list[Any] = []  # whoever takes the request from here answers it
        self._alarm = Alarm(self._time_out)
        self._busy = False
        self._configure(env_pb.ConfigureEnvRequest(), env_pb.JoinResponse())

    @property
    def working(self) -> bool:
        return self._busy or self._stream.sending

    def run(self) -> None:
        try:
            while (request := self._receive()) is not None:
                arm = request.WhichOneof("kind")
                if arm in ("reset", "render"):
                    self._seat = seat = self._service.host.claim(self._stream)
                    (call := seat.worker.submit(self._run_seated, seat, request)).join()
                    request = call.result()
                    break
                if arm == "close":
                    break
                self._answer(request)
            if request is not None:
                self._answer(request)
        finally:
            self._alarm.close()

    def _run_seated(self, seat: Seat, request: Any) -> Any:
        """Returns the request to close, which is answered once the env is free."""
        try:
            while request is not None and not request.HasField("close"):
                self._answer(request)
                request = self._receive()
            return request
        finally:
            self._service.host.release(seat, self._stream)

    def _receive(self) -> Any:
        while (data := self._stream.receive()) is not None:
            self._received = _now()
            try:
                return env_pb.JoinRequest.FromString(data)
            except DecodeError as error:
                declined = _Declined("INVALID_ACTION", f"malformed request: {error}")
                self._stream.send(_error_response("", declined))
        return None

    def _answer(self, request: Any) -> None:
        self._busy = True
        self._unanswered.append(request)
        try:
            data = self._respond(request)
        except (Exception, SystemExit) as error:
            if not isinstance(error, _Declined):
                _log.error("%s failed", request.WhichOneof("kind"), exc_info=error)
            data = _error_response(request.request_id, error)
        except BaseException:
            self._busy = False
            raise
        if self._take_unanswered() is None:
            self._ready = False
        else:
            self._stream.send(data)
        self._busy = False

    def _take_unanswered(self) -> Any:
        self._alarm.set(math.inf)
        try:
            return self._unanswered.pop()
        except IndexError:
            return None

    def _time_out(self) -> None:
        if (request := self._take_unanswered()) is not None:
            late = _Declined("TIMEOUT", "the env did not answer within the request's timeout_ms")
            self._stream.send(_error_response(request.request_id, late))
            self._stream.has_ended()  # nobody else is polling, and the send may be queued

    def _respond(self, request: Any) -> bytes:
        arm = request.WhichOneof("kind")
        if arm is None:
            raise _Declined("UNSUPPORTED", "this server does not know that kind of request")
        if self._stopping.is_set() and arm != "close":
            raise _Declined("CLOSED", "the server is stopping")
        body, response = getattr(request, arm), env_pb.JoinResponse(request_id=request.request_id)
        if arm in ("step", "reset", "render"):
            if body.env_indices not in ([], [0]):
                raise _Declined("INVALID_ACTION", f"no lanes {body.env_indices}: there is one")
            if body.timeout_ms:
                self._alarm.set(time.monotonic() + body.timeout_ms / 1e3)
        self._called = self._returned = self._received
        getattr(self, f"_{arm}")(body, response)
        self._auditor.report(response, arm)
        finished = _now()
        response.endpoint_total_ns = finished - self._received
        response.decode_ns = self._called - self._received
        response.user_ns = self._returned - self._called
        response.encode_ns = finished - self._returned
        data: bytes = response.SerializeToString()
        if len(data) > self._service.limit:
            self._ready = False
            raise _Declined(
                "INTERNAL", too_large(f"the {arm} reply", len(data), self._service.limit)
            )
        return data

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._called = _now()
        result = function(*arguments)
        self._returned = _now()
        return result

    def _env(self) -> Env:
        assert self._seat is not None
        return self._service.host.env_of(self._seat)

    def _configure(self, request: Any, response: Any) -> None:
        if request.selected_workflow_edition not in ("", *EDITIONS):
            raise _Declined("INVALID_ACTION", f"this server has the editions {EDITIONS} only")
        self._exact = EXACT_VALUES in request.extensions
        policy = self._service.policy or request.validation_policy
        self._auditor = Auditor(policy, exact=self._exact)
        self._infos = MetaWriter(exact=self._exact, lossy=self._auditor.lossy_info)
        response.configure.SetInParent()
        response.configure.extensions.extend([EXACT_VALUES] * self._exact)

    def _observe(self, observation: Any, info: Any, reply: Any) -> None:
        try:
            self._service.observations.write(
                observation, reply.observation, exact=self._exact, audit=self._auditor.observed
            )
        except ValueError as error:
            raise _Declined("INTERNAL", error) from None
        if info:
            self._infos.write_map(info, reply.infos)

    def _reset(self, request: Any, response: Any) -> None:
        seed = request.seeds[0] if request.seeds else None
        if seed is not None and request.unsigned_seeds:
            seed %= 2**64
        try:
            options = read_map(request.options) if request.HasField("options") else None
        except ValueError as error:
            raise _Declined("INVALID_ACTION", f"reset options: {error}") from None
        self._ready = False
        observation, info = self._timed(self._env().reset, seed, options)
        self._observe(observation, info, response.reset)
        self._ledger.start(request)
        self._ready = True

    def _step(self, request: Any, response: Any) -> None:
        if not self._ready:
            raise _Declined("NOT_READY", "no episode is in progress; reset before stepping")
        try:
            action = self._service.actions.read(request.action, self._auditor.commanded)
        except ValueError as error:
            raise _Declined("INVALID_ACTION", error) from None
        self._ready, reply = False, response.step
        observation, reward, terminated, truncated, info = self._timed(self._env().step, action)
        reward = as_reward(reward)
        if reward != reward:
            self._auditor.fault("reward", "nan", "is NaN")
        self._observe(observation, info, reply)
        reply.rewards.append(reward)
        reply.terminated_mask = b"\1" if terminated else b"\0"
        reply.truncated_mask = b"\1" if truncated else b"\0"
        if request.env_indices:
            reply.env_indices.extend(request.env_indices)
        self._ledger.step(reward, bool(terminated), bool(truncated), reply)
        self._ready = True

    def _render(self, request: Any, response: Any) -> None:
        frame = self._timed(self._env().render) if self._service.contract.render_mode else None
        response.render.SetInParent()
        if frame is not None and self._exact:
            self._infos.write(frame, response.render.exact, ("render()",))
        elif isinstance(frame, np.ndarray) and frame.dtype == np.uint8:
            from PIL import Image

            image = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
            image.save(png := io.BytesIO(), "PNG", compress_level=1)
            response.render.frame, response.render.format = png.getvalue(), env_pb.RENDER_FORMAT_PNG

    def _close(self, request: Any, response: Any) -> None:
        response.close.SetInParent()
        self._ledger.close(response.close)


def _error_response(request_id: str, error: BaseException) -> bytes:
    response = env_pb.JoinResponse(request_id=request_id)
    report = response.error
    report.is_recoverable = True
    if isinstance(error, _Declined):
        report.code, message, trace = error.code, str(error), ""
    else:
        report.code, message = env_pb.ENV_ERROR_CODE_INTERNAL, f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
    report.message, report.debug_info = (
        text.encode(errors="backslashreplace").decode() for text in (message, trace)
    )
    data: bytes = response.SerializeToString()
    return data
