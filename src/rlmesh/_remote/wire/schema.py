"""The message classes, built from `schema.binpb`, which `make proto` compiles from proto/.

A descriptor set loads on any protobuf runtime, unlike generated Python. Its private pool cannot
clash with stubs that a user generates from the same files.
"""

from __future__ import annotations

import functools
import sys
from importlib.resources import files
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from rlmesh._core.message import Slot, Table
from rlmesh._version import runtime_versions

GENERATION = "rlmesh-wire-v1"
# The capabilities that a handshake can name. docs/protocol.md says what each means.
SUBSET_STEP = "subset_step"
HISTORY = "rlmesh.model.observation_history.v1"
CONCURRENT_PREDICT = "rlmesh.model.concurrent_predict.v1"
EXACT_VALUES = "x.exact_values.v1"
SAME_HOST = "x.same_host.v1"
STEP_AHEAD = "x.step_ahead.v1"
VIEW = "x.view.v1"  # needs a new version whenever the kernel's pixels change
MODEL_SESSION = "x.model_session.v1"
PROVENANCE = "x.provenance.v1"
CONTENT = "x.content.v1"
ALIKE_LANES = "x.alike_lanes.v1"
VARIANTS = "x.variants.v1"
FILES = descriptor_pb2.FileDescriptorSet.FromString(
    files("rlmesh._remote.wire").joinpath("schema.binpb").read_bytes()
).file
POOL = descriptor_pool.DescriptorPool()
for _file in FILES:
    POOL.Add(_file)


def _package(name: str) -> Any:
    """A package's message classes and enum values, as attributes."""
    package = SimpleNamespace()
    for file in FILES:
        if file.package == name:
            found = POOL.FindFileByName(file.name)
            for message in found.message_types_by_name.values():
                setattr(package, message.name, message_factory.GetMessageClass(message))
            for enum in found.enum_types_by_name.values():
                vars(package).update({value.name: value.number for value in enum.values})
    return package


spaces_pb = _package("rlmesh.spaces.v1")
core_pb = _package("rlmesh.core.v1")
env_pb = _package("rlmesh.env.v1")
model_pb = _package("rlmesh.model.v1")

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES = {getattr(spaces_pb, f"DATA_TYPE_{n.upper()}"): np.dtype(n) for n in _NAMES.split()}

_FIELD = descriptor_pb2.FieldDescriptorProto
_DEFAULTS = {"string": "", "bytes": b"", "bool": False, "double": 0.0}
# These have codecs of their own, so a table passes them through as bytes.
_OPAQUE = ("SpaceValue", "MetaMap", "MetaValue", "EnvSpec")


@functools.cache
def table(name: str) -> Table:
    """The compiled codec of a message that is sent on every step, by its full name."""
    message = descriptor_pb2.DescriptorProto()
    POOL.FindMessageTypeByName(name).CopyToProto(message)
    defaults: dict[str, object] = {oneof.name: None for oneof in message.oneof_decl}
    slots = []
    for field in message.field:
        kind = _FIELD.Type.Name(field.type).removeprefix("TYPE_").lower().replace("enum", "int32")
        repeated = field.label == _FIELD.LABEL_REPEATED
        may_be_absent = kind == "message" or field.HasField("oneof_index")
        defaults[field.name] = () if repeated else None if may_be_absent else _DEFAULTS.get(kind, 0)
        kind = "bytes" if field.type_name.rpartition(".")[2] in _OPAQUE else kind
        in_oneof = field.HasField("oneof_index") and not field.proto3_optional
        oneof = sys.intern(message.oneof_decl[field.oneof_index].name) if in_oneof else None
        inner = table(field.type_name[1:]) if kind == "message" else None
        slots.append(Slot(sys.intern(field.name), field.number, kind, repeated, oneof, inner))
    return Table(type(message.name, (), defaults), slots)


class ServiceSchema:
    """The names and messages of the env service or the model service, for clients and servers."""

    def __init__(self, kind: Literal["env", "model"], messages: Any) -> None:
        self.name, self.component = f"rlmesh.{kind}.v1.{kind.title()}Service", f"rlmesh-{kind}"
        self.messages = messages
        """The protobuf library's classes, which serve for the handshake and for shutting down."""
        self.requests = table(f"rlmesh.{kind}.v1.JoinRequest")
        self.responses = table(f"rlmesh.{kind}.v1.JoinResponse")
        self._error_prefix = f"{kind.upper()}_ERROR_CODE_"

    def error_code(self, name: str) -> int:
        """The number of an error code, such as "BUSY"."""
        return int(getattr(self.messages, self._error_prefix + name))


ENV_SERVICE, MODEL_SERVICE = ServiceSchema("env", env_pb), ServiceSchema("model", model_pb)


def peer_info(component: str) -> Any:
    """The PeerInfo message in which this process gives its versions in a handshake."""
    return core_pb.PeerInfo(component=component, **runtime_versions())


def capabilities_of(handshake: Any) -> frozenset[str]:
    """The capabilities that a handshake's request or response names."""
    return frozenset(name for name, value in handshake.capabilities.items() if value == "true")
