"""The message classes, built from `schema.binpb`, which `make proto` compiles from proto/.

A descriptor set loads on any protobuf runtime, unlike generated Python. Its private pool cannot
clash with stubs that a user generates from the same files.
"""

from __future__ import annotations

from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from rlmesh._version import runtime_versions

GENERATION = "rlmesh-wire-v1"
EXACT_VALUES = "x.exact_values.v1"

FILES = descriptor_pb2.FileDescriptorSet.FromString(
    files("rlmesh._remote").joinpath("schema.binpb").read_bytes()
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


def peer_info(component: str) -> Any:
    return core_pb.PeerInfo(component=component, **runtime_versions())


def capabilities_of(handshake: Any) -> frozenset[str]:
    return frozenset(name for name, value in handshake.capabilities.items() if value == "true")
