"""Fuzzes one decoder with atheris: `fuzz.py TARGET CORPUS [libFuzzer's flags]`. See `run`.

Bad input must give a ValueError, or end a link with a fault. Any other exception is a finding, as
is a crash, a hang or a large allocation. With FUZZ_KEEP_GOING=1, each distinct exception is printed
once and the search goes on.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import random
import socket
import struct
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import atheris  # type: ignore[import-untyped]
import numpy as np
from google.protobuf.message import DecodeError
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

with atheris.instrument_imports(include=["rlmesh"], enable_loader_override=False):
    import rlmesh.adapters as adapt
    from rlmesh._core.link import Link, Waiter
    from rlmesh._core.meta import read_map, read_value
    from rlmesh._data.contract import EnvContract
    from rlmesh._envs.validator import ValueValidator
    from rlmesh._remote.wire.schema import POOL, core_pb, spaces_pb, table
    from rlmesh._remote.wire.space_codec import (
        projection_codecs,
        read_contract,
        write_contract,
        write_space,
    )
    from rlmesh._remote.wire.value_codec import Codecs, meta_writer, value_codec
    from rlmesh.adapters._projection import ObservationProjection

LIMIT = 1 << 20  # of a message; far below the cap on one allocation, so that amplification shows
EDGES = [0, 1, 2, 3, 33, 64, 65, 255, 4096, 1 << 16, 1 << 20, 2**31 - 1, 2**32, 2**62, 2**63 - 1]
EDGES += [-1, -2, -(2**31), -(2**63)]


def box(*shape: int, dtype: Any = np.float32) -> spaces.Box:
    return spaces.Box(0, 255 if dtype is np.uint8 else 1, shape, dtype)


ODD_KEYS: Any = {1: box(2, dtype=np.float16), (2, 3): spaces.Box(-np.inf, np.inf, (2,))}
SPACES: list[Any] = [
    spaces.Dict(
        camera=box(2, 2, 3, dtype=np.uint8),
        arm=spaces.Tuple([spaces.Box(np.zeros(2), np.arange(1.0, 3.0), dtype=np.float64), box()]),
        task=spaces.Text(6, min_length=0),
    ),
    spaces.Tuple(
        [spaces.Discrete(5, start=-2), spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([2, 9])]
    ),
    spaces.Dict(ODD_KEYS),
    spaces.Discrete(3),
    spaces.Sequence(spaces.Dict(at=box(2), kind=spaces.Discrete(3))),
    spaces.Sequence(spaces.Tuple([box(2), spaces.Discrete(3)]), stack=True),
    spaces.Sequence(spaces.MultiDiscrete([2, 3]), stack=True),
    spaces.Graph(box(2), spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(2), box(2), spaces.Text(3)]),
]
INFO: dict[Any, Any] = {
    "plain": [1, 2.5, "text", b"bytes", None, True, {"inner": (1, 2**70)}],
    "arrays": [np.eye(2), np.float32(1), np.array(["ab"]), np.zeros((0, 3), "M8[s]")],
    "objects": np.array([{}, 1], object),
    (1, np.int8(2)): spaces.GraphInstance(np.zeros((1, 2)), None, None),
}


def varint(number: int) -> bytes:
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def fields_of(data: bytes) -> list[tuple[int, int | bytes]]:
    """Tags and values. Raises IndexError or KeyError if `data` is not a protobuf message."""
    at, fields = 0, list[tuple[int, int | bytes]]()

    def number() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value |= (data[at] & 127) << shift
            at += 1
            if data[at - 1] < 128:
                break
        return value

    while at < len(data):
        if (tag := number()) & 7 == 0:
            fields.append((tag, number()))
            continue
        size = number() if tag & 7 == 2 else {1: 8, 5: 4}[tag & 7]
        if at + size > len(data):
            raise IndexError(size)
        fields.append((tag, data[at : at + size]))
        at += size
    return fields


def mutate_bytes(data: bytes, dice: random.Random) -> bytes:
    return bytes(atheris.Mutate(data or b"\0", len(data) + 64))


def mutate_message(data: bytes, dice: random.Random) -> bytes:
    """Changes one field and mends the lengths around it, which blind mutation seldom does."""
    fields = []
    with contextlib.suppress(LookupError):
        fields = fields_of(data)
    if not fields or dice.random() < 0.05:
        if dice.random() < 0.3:
            return b"".join(map(varint, dice.choices(EDGES, k=dice.randint(0, 3))))
        return mutate_bytes(data, dice)
    tag, value = fields[at := dice.randrange(len(fields))]
    if (roll := dice.random()) < 0.08:
        fields[at : at + 1] = [(tag, value)] * dice.choice([0, 0, 2, 3, 70])
    elif roll < 0.14:
        fields[at] = (dice.choice([*range(1, 18), *range(1000, 1006)]) << 3 | tag & 7, value)
    elif isinstance(value, int):
        fields[at] = (tag, dice.choice([*EDGES, *range(14)]))
    else:
        fields[at] = (tag, data if roll < 0.17 else mutate_message(value, dice))
    return b"".join(
        varint(tag)
        + (varint(len(value)) if isinstance(value, bytes) and tag & 7 == 2 else b"")
        + (varint(value) if isinstance(value, int) else value)
        for tag, value in fields
    )


def filled(message: Any, arm: int) -> dict[str, Any]:
    """Every field of a message, with the `arm`th choice of each oneof."""
    fields: dict[str, Any] = {}
    for field in message.fields:
        oneof = field.containing_oneof
        if oneof and oneof.fields[arm % len(oneof.fields)] is not field:
            continue
        value: Any = {field.TYPE_STRING: "text", field.TYPE_BYTES: b"bytes"}.get(field.type, 1)
        if inner := field.message_type:
            opaque = inner.name in ("SpaceValue", "MetaMap", "MetaValue", "EnvSpec")
            value = b"" if opaque else filled(inner, arm)
        repeated = getattr(field, "is_repeated", None)
        if repeated is None:
            repeated = field.label == field.LABEL_REPEATED
        fields[field.name] = [value, value] if repeated else value
    return fields


class Messages:
    """The first byte picks a Join message, or a space and a number of rows."""

    def __init__(self) -> None:
        sides = ("Request", "Response")
        self.names = [f"rlmesh.{api}.v1.Join{side}" for api in ("env", "model") for side in sides]
        self.codecs = []
        for space in SPACES:
            write_space(space, spec := spaces_pb.SpaceSpec())
            self.codecs += [(space, n, value_codec("value", space, spec, n)) for n in (1, 3)]

    def seeds(self) -> Iterator[bytes]:
        for pick, name in enumerate(self.names):
            for arm in range(10):
                fields = filled(POOL.FindMessageTypeByName(name), arm)
                yield bytes([pick]) + bytes(table(name).encode(fields))
        for pick, (space, rows, codec) in enumerate(self.codecs, len(self.names)):
            source = space if rows == 1 else batch_space(space, rows)
            source.seed(0)
            for loose in (False, True) * 2:
                value = self.loosened(source.sample()) if loose else source.sample()
                with contextlib.suppress(ValueError):
                    yield bytes([pick]) + bytes(codec.encode(value, True))

    def loosened(self, value: Any) -> Any:
        """The same value in other types and another order, which travel in the extensions."""
        if isinstance(value, dict):
            return {key: self.loosened(value[key]) for key in reversed(value)}
        if type(value) is tuple:
            return tuple(map(self.loosened, value))
        return value.tolist() if isinstance(value, np.ndarray) else value

    def mutate(self, data: bytes, dice: random.Random) -> bytes:
        return (dice.randbytes(1) if dice.random() < 0.1 else data[:1]) + mutate_message(
            data[1:], dice
        )

    def check(self, data: bytes) -> None:
        pick = sum(data[:1]) % (len(self.names) + len(self.codecs))
        with contextlib.suppress(ValueError):
            if pick < len(self.names):
                table(self.names[pick]).decode(data[1:])
                return
            codec, validator = self.codecs[pick - len(self.names)][2], ValueValidator("warn")
            codec.decode(data[1:], validator.check_observation)
            codec.decode(data[1:], validator.check_action)


class Infos:
    mutate = staticmethod(mutate_message)

    def seeds(self) -> Iterator[bytes]:
        for exact in (True, False):
            yield bytes(meta_writer(exact=exact).map(INFO))
            for key, value in INFO.items():
                yield bytes(meta_writer(exact=exact).map({key: value}))
                yield bytes(meta_writer(exact=exact).value(value, "info"))

    def check(self, data: bytes) -> None:
        for read in (read_map, read_value):
            with contextlib.suppress(ValueError):
                read(data)


class Contracts:
    mutate = staticmethod(mutate_message)

    def seeds(self) -> Iterator[bytes]:
        for space in [*SPACES, *SPACES[1], box(2, 2), spaces.Text(4)]:
            contract = EnvContract(id="", observation_space=space, action_space=SPACES[3])
            yield write_contract(contract, exact=True).SerializeToString()
        contract = EnvContract(
            num_envs=3, metadata=INFO, observation_space=box(2), action_space=SPACES[1]
        )
        yield write_contract(contract, exact=True).SerializeToString()

    def check(self, data: bytes) -> None:
        try:
            message = core_pb.EnvContract.FromString(data)
        except DecodeError:
            return
        with contextlib.suppress(ValueError):
            contract = read_contract(message, LIMIT, lanes_alone=False)
            codecs = Codecs(contract, message.spec)
            codecs.observations[contract.num_envs], codecs.actions[contract.num_envs]


class Adapters:
    """An input is a JSON object with an env's tags, and a model's spec or a view."""

    def __init__(self) -> None:
        self.space = spaces.Dict(
            camera=box(12, 16, 3, dtype=np.uint8), arm=box(7), task=spaces.Text(8)
        )
        position, rotation = "proprio/eef_pos", "proprio/eef_rot"
        arm = adapt.Split(adapt.Field(position, 3), adapt.Field(rotation, 4, "quat_xyzw"))
        grip = adapt.Actuator(adapt.ACTION_GRIPPER, 1, range=(-1, 1))
        action = adapt.Action(adapt.Actuator("action/delta_eef_rot", 3, "axis_angle"), grip)
        camera, task = adapt.ImageTag(adapt.IMAGE_PRIMARY), adapt.TextTag("text/instruction")
        tags = adapt.EnvTags({"camera": camera, "arm": arm, "task": task}, action).to_dict()
        inputs: list[Any] = [
            adapt.Image(camera.role, 4, 6, fit="pad", crop=0.9, resample="lanczos3_aa"),
            adapt.Image(camera.role, size=4, fit="crop", dtype="float32", normalize=True, stack=2),
            adapt.Concat(position, adapt.State(rotation, "rot6d"), adapt.Constant(), pad_to=12),
            adapt.State(position, scale=(1, 2, 3), offset=1, reshape=(1, 3), clip=(0, 1)),
            (adapt.Text(task.role), adapt.Previous(adapt.ACTION_GRIPPER)),
        ]
        specs = [adapt.ModelSpec({"x": leaf}, action).to_dict() for leaf in inputs]
        self.documents: list[Any] = [{"tags": tags, "spec": spec} for spec in specs]
        self.documents += [
            {"tags": tags, "view": {"leaves": [["arm"], ["task"]], "images": [spec["input"]["x"]]}}
            for spec in specs[:2]
        ]
        self.keys = ["x-own", "type", "axis_scale", "axis_offset", "transform"]
        for kind in (adapt.Image, adapt.State, adapt.Actuator, adapt.ImageTag, adapt.Field):
            self.keys += kind.__dataclass_fields__
        self.values: list[Any] = [*EDGES, 10**400, 1e308, 1e-320, 0.5, np.nan, np.inf, None, True]
        self.values += ["", "\ud800", "chw", "stretch", "slice", "area", "float64", [], {}, [[]]]
        self.values += [[0], [-3, 0], [1, 0], [16384, 16384], 16384, ["a", "b", "c"], ["arm", 0]]
        self.parts = [node[key] for node, key in self.places(self.documents)]

    def places(self, node: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(len(node)):
                yield node, key
                yield from self.places(node[key])

    def seeds(self) -> Iterator[bytes]:
        return (json.dumps(document).encode() for document in self.documents)

    def mutate(self, data: bytes, dice: random.Random) -> bytes:
        try:
            node, key = dice.choice(list(self.places(tree := json.loads(data))))
        except (ValueError, IndexError, RecursionError):
            return dice.choice(list(self.seeds()))
        if (roll := dice.random()) < 0.05:
            return mutate_bytes(data, dice)
        if roll < 0.15:
            del node[key]
        elif roll < 0.6 and isinstance(node, dict):
            node[dice.choice(self.keys)] = dice.choice(self.values)
        else:
            node[key] = dice.choice(dice.choice([self.values, self.parts]))
        return json.dumps(tree).encode()

    def check(self, data: bytes) -> None:
        try:
            texts = {key: json.dumps(part) for key, part in json.loads(data).items()}
        except (ValueError, AttributeError, RecursionError):
            for document in (adapt.EnvTags, adapt.ModelSpec):
                with contextlib.suppress(ValueError):
                    document.from_json(data)
            return
        with contextlib.suppress(ValueError):
            tags = adapt.EnvTags.from_json(texts.get("tags", ""))
            if "view" in texts:
                contract = EnvContract(observation_space=self.space, metadata=tags.to_metadata())
                projection_codecs(ObservationProjection(contract, texts["view"]))
            else:
                spec = adapt.ModelSpec.from_json(texts.get("spec", ""))
                adapt.resolve(tags, self.space, box(4), spec)


class Links:
    """An input is a series of packets, each after a header that says which files go with it."""

    HEADER = struct.Struct("<BBBH")  # how many files, their size, their seals, the packet's length
    SIZES = (0, 1, 64, 65, 4096, 4097, 20000, LIMIT + 64, LIMIT + 65, 1 << 40)
    mutate = staticmethod(mutate_bytes)

    def seeds(self) -> Iterator[bytes]:
        for inline in (b"\0message", bytes(16385)):
            yield self.HEADER.pack(0, 0, 0, len(inline)) + inline
        for pick, size in enumerate(self.SIZES):
            notice = struct.pack("<IIQ", 1, pick, max(size - 64, 0))
            first = self.HEADER.pack(1, pick, fcntl.F_SEAL_SHRINK, len(notice)) + notice
            yield first + self.HEADER.pack(0, 0, 0, len(notice)) + notice

    def file(self, pick: int, seals: int) -> int:
        if seals >= 224:
            return os.eventfd(0)
        fd = os.memfd_create("fuzz", os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, self.SIZES[pick % len(self.SIZES)])
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals & 31)
        return fd

    def check(self, data: bytes) -> None:
        before = len(os.listdir("/proc/self/fd"))
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            link, held = Link(ours, LIMIT, Waiter(False)), list[Any]()
            while len(data) > self.HEADER.size and link.fault is None and len(held) < 16:
                count, pick, seals, length = self.HEADER.unpack_from(data)
                end = self.HEADER.size + max(length, 1)
                packet, data = data[self.HEADER.size : end], data[end:]
                files = [self.file(pick, seals) for _ in range(count % 4)]
                socket.send_fds(theirs, [packet], files)
                held.append(message := link.receive(False))
                assert message is not False
                assert (message is None) == (link.fault is not None)
                for fd in files:
                    with contextlib.suppress(OSError):
                        os.ftruncate(fd, 0)  # reading the message is SIGBUS if this is allowed
                    os.close(fd)
                if message is not None:
                    assert len(bytes(message)) <= LIMIT
        assert len(os.listdir("/proc/self/fd")) == before, "a descriptor has leaked"


TARGETS: dict[str, Callable[[], Any]] = {
    "messages": Messages,
    "infos": Infos,
    "contracts": Contracts,
    "adapters": Adapters,
    "link": Links,
}


def main() -> None:
    warnings.simplefilter("ignore")
    target, corpus = TARGETS[sys.argv[1]](), Path(sys.argv[2])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    seen = set()

    def check(data: bytes) -> None:
        try:
            target.check(data)
        except Exception as error:
            if not os.environ.get("FUZZ_KEEP_GOING"):
                raise
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (type(error), last.filename, last.lineno)) not in seen:
                seen.add(place)
                print(f"FINDING {data!r}\n{traceback.format_exc()}", file=sys.stderr)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        return bytes(target.mutate(data, random.Random(seed))[:most])

    atheris.Setup([sys.argv[0], *sys.argv[2:]], check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
