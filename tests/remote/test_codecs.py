"""The compiled codecs, against themselves and against the protobuf library."""

import collections
import contextlib
import enum
import subprocess
import sys

import hypothesis.extra.numpy as arrays
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from rigs import ROOT, same

import rlmesh
from rlmesh._core.meta import read_map
from rlmesh._remote.wire import messages
from rlmesh._remote.wire.schema import DTYPES, FILES, env_pb, model_pb, spaces_pb, table
from rlmesh._remote.wire.space_codec import read_space, write_space
from rlmesh._remote.wire.value_codec import meta_writer, value_codec

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
NUMBERS = st.sampled_from(list(DTYPES.values()))
JSON_LEAVES = st.none() | st.booleans() | st.floats() | st.text() | st.binary()
NUMPY = arrays.arrays(NUMBERS | arrays.unicode_string_dtypes() | st.just(">f4"), SHAPES)
INFOS = st.recursive(
    JSON_LEAVES | st.integers() | NUMPY | NUMBERS.flatmap(arrays.from_dtype),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers() | st.none(), inner, max_size=3)
    ),
    max_leaves=8,
)


def box(shape, dtype):
    return spaces.Box(0, 1 if dtype.kind == "b" else 9, shape, dtype)


FIXED = st.one_of(
    st.builds(box, SHAPES, NUMBERS),
    st.just(spaces.Box(np.array([-np.inf, 0]), np.array([1, np.inf]), dtype=np.float64)),
    st.just(spaces.Box(0, 255, (64, 64, 3), np.uint8)),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5)),
    st.builds(spaces.MultiBinary, st.sampled_from([3, (2, 2)])),
    st.just(spaces.MultiDiscrete([[2, 3]], np.int32, start=[[-1, 4]])),
    st.builds(spaces.Text, st.just(5), min_length=st.integers(0, 2), charset=st.just("aé ")),
)
LOOSE = st.one_of(
    st.builds(spaces.Sequence, st.just(spaces.Box(0, 1, (2,))), stack=st.booleans()),
    st.just(spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
    st.just(spaces.OneOf([spaces.Box(0, 1, (2,)), spaces.Text(3)])),
)


def nested(leaves):
    def dicts(inner):
        keyed = st.dictionaries(st.sampled_from(["z", "a", "é", 3]), inner, max_size=3)
        return keyed.map(lambda children: spaces.Dict(list(children.items())))

    return st.recursive(
        leaves,
        lambda inner: dicts(inner) | st.lists(inner, max_size=3).map(spaces.Tuple),
        max_leaves=5,
    )


def codecs_of(space):
    """The codec of the side that has the space, and of the side that was sent it."""
    write_space(space, spec := spaces_pb.SpaceSpec())
    received = read_space(spaces_pb.SpaceSpec.FromString(spec.SerializeToString()))
    return received, value_codec("obs", space, spec), value_codec("obs", received, spec)


def sample(space, data):
    """With its dicts in any order, and an int for each Discrete."""
    if isinstance(space, spaces.Dict):
        return {key: sample(space[key], data) for key in data.draw(st.permutations(list(space)))}
    if isinstance(space, spaces.Tuple):
        return tuple(sample(child, data) for child in space)
    space.seed(data.draw(st.integers(0, 9)))
    return int(space.sample()) if isinstance(space, spaces.Discrete) else space.sample()


@given(nested(FIXED | LOOSE), st.data())
def test_every_space_and_its_values_arrive_as_they_were_sent(space, data):
    received, sender, receiver = codecs_of(space)
    value = sample(space, data)
    through_protobuf = spaces_pb.SpaceValue.FromString(bytes(sender.encode(value, True)))

    assert received == space
    assert same(receiver.decode(through_protobuf.SerializeToString()), value)


@pytest.mark.parametrize(
    "value", [np.array([0.1, 0.2]), [0.1, 1], (0, 1), np.array([0, 1], ">f4"), np.ones(2, bool)]
)
def test_another_type_is_kept_for_our_peers_and_cast_for_others(value):
    _, sender, receiver = codecs_of(spaces.Box(0, 1, (2,)))
    assert same(receiver.decode(bytes(sender.encode(value, True))), value)
    assert same(receiver.decode(bytes(sender.encode(value, False))), np.array(value, np.float32))


@pytest.mark.parametrize("side", [4, 128])
def test_flipped_and_strided_frames_arrive_writable(side):
    _, sender, receiver = codecs_of(spaces.Box(0, 255, (side, side, 3), np.uint8))
    frame = np.random.default_rng(0).integers(0, 256, (2 * side, side, 3), np.uint8)[::-2, ::-1]
    arrived = receiver.decode(bytes(sender.encode(frame, True)))
    assert same(arrived, frame)
    assert arrived.flags.writeable


def test_leaves_have_the_layout_that_other_languages_read():
    space = spaces.Tuple([spaces.Discrete(4, start=1), spaces.Text(3), spaces.Box(0, 1, (1,))])
    encoded = codecs_of(space)[1].encode((2, "ab", [1]), False)
    leaves = [leaf.hex() for leaf in spaces_pb.SpaceValue.FromString(bytes(encoded)).leaves]
    assert leaves == ["0200000000000000", "010000000000000002000000000000006162", "0000803f"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": np.zeros((3, 2)), "b": (0, "x")}, r"obs\['a'\] has shape \(3, 2\).*\(2, 3\)"),
        ({"a": np.zeros(6, "f4"), "b": (0, "x")}, r"obs\['a'\] has shape \(6,\)"),
        ({"a": "text", "b": (0, "x")}, r"obs\['a'\] must hold numbers"),
        ({"a": np.zeros((2, 3)), "b": (2, "x")}, r"obs\['b'\]\[0\] is 2, out of its range"),
        ({"a": np.zeros((2, 3)), "b": (0.5, "x")}, "must be an integer"),
        ({"a": np.zeros((2, 3)), "b": (0, 5)}, "must be a string"),
        ({"a": np.zeros((2, 3)), "b": (0,)}, r"obs\['b'\] has 1 items"),
        ({"a": np.zeros((2, 3))}, "has the keys"),
        ({"a": 0, "b": 0, "c": 0}, "has the keys"),
        ([], "must be a dict"),
    ],
)
def test_a_value_of_the_wrong_form_is_refused_by_leaf(value, message):
    inner = spaces.Tuple([spaces.Discrete(2), spaces.Text(3)])
    with pytest.raises(ValueError, match=message):
        codecs_of(spaces.Dict(a=spaces.Box(0, 1, (2, 3)), b=inner))[1].encode(value, True)


@given(st.dictionaries(st.text(max_size=3) | st.integers(), INFOS, max_size=3))
def test_infos_keep_their_types_and_order(info):
    encoded = bytes(meta_writer(exact=True, lossy=pytest.fail).map(info))
    assert same(read_map(spaces_pb.MetaMap.FromString(encoded).SerializeToString()), info)


def test_other_peers_get_plain_infos():
    info = {"b": np.arange(2), 1: (np.float32(0.5), None), "a": 2**70}
    message = spaces_pb.MetaMap.FromString(bytes(meta_writer(exact=False).map(info)))
    assert not message.ordered
    assert message.entries["1"].list.items[1].WhichOneof("kind") is None
    assert same(
        read_map(message.SerializeToString()), {"1": [0.5, None], "a": str(2**70), "b": [0, 1]}
    )


@given(
    st.lists(st.floats(allow_nan=False)),
    st.lists(st.integers(0, 2**32 - 1)),
    st.none() | st.integers(-(2**63), 2**63 - 1),
    st.text(),
    st.sampled_from([b"", b"\0\1", b"x" * 20_000]),
)
def test_messages_agree_with_the_protobuf_library(rewards, lanes, seed, name, mask):
    episodes = [{"episode_id": name, "seed": seed, "truncated": True}]
    step = {"rewards": rewards, "env_indices": lanes, "terminated_mask": mask}
    fields = {"request_id": name, "step": step | {"completed_episodes": episodes}, "user_ns": 2**63}
    ours, theirs = table("rlmesh.env.v1.JoinResponse"), env_pb.JoinResponse(**fields)

    assert env_pb.JoinResponse.FromString(bytes(ours.encode(fields))) == theirs
    read = ours.decode(theirs.SerializeToString() + b"\xf8\x7f\x01")  # with an unknown field
    assert (read.kind, read.request_id, read.user_ns, read.error) == ("step", name, 2**63, None)
    assert (list(read.step.rewards), list(read.step.env_indices)) == (rewards, lanes)
    assert (read.step.terminated_mask, read.step.completed_episodes[0].seed) == (mask, seed)


@given(nested(FIXED), st.data())
def test_damaged_bytes_are_a_value_error_at_worst(space, data):
    _, sender, receiver = codecs_of(space)
    info = meta_writer(exact=True).map({"x": data.draw(INFOS)})
    reply = {"step": {"observation": sender.encode(sample(space, data), True), "infos": info}}
    responses = table("rlmesh.env.v1.JoinResponse")
    damaged = bytearray(bytes(responses.encode(reply)))
    damaged[data.draw(st.integers(0, min(len(damaged), 200) - 1))] = data.draw(st.integers(0, 255))

    with contextlib.suppress(ValueError):
        if step := responses.decode(bytes(damaged)).step:
            assert isinstance(read_map(step.infos), dict)
            receiver.decode(step.observation)


@pytest.mark.parametrize(("dtype", "shape"), [("<f8", [2**40, 2**20]), ("|O", [1]), ("<i3", [1])])
def test_an_array_is_checked_before_it_is_allocated(dtype, shape):
    message = spaces_pb.MetaMap()
    message.entries["x"].array.MergeFrom(
        spaces_pb.MetaArray(dtype=dtype, shape=shape, data=b"0" * 8)
    )
    with pytest.raises(ValueError, match=r"takes \d+ bytes|not an array type"):
        read_map(message.SerializeToString())


def test_sanitize_metadata():
    point = collections.namedtuple("Point", "x")(np.float32(1))
    colour = enum.Enum("Colour", {"RED": 1, "ODD": object()})
    info = {1: point, "a": np.eye(1), "e": (colour.RED, colour.ODD), "s": {2}, "b": b"x"}
    plain = {"1": {"x": 1.0}, "a": [[1.0]], "e": [1, "ODD"], "s": "{2}", "b": b"x"}
    assert same(rlmesh.sanitize_metadata(info), plain)
    with pytest.raises(TypeError, match="mapping"):
        rlmesh.sanitize_metadata([])
    info["in"] = {"here": info}
    with pytest.raises(ValueError, match=r"in\.here"):
        rlmesh.sanitize_metadata(info)


def test_the_compiled_schema_is_fresh(tmp_path):
    root = ROOT / "proto"
    sources = sorted(str(path.relative_to(root)) for path in root.rglob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{tmp_path / 'fresh'}"]
    subprocess.run([*protoc, "--include_imports", *sources], check=True)
    fresh = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes())
    assert list(fresh.file) == list(FILES), "run `make proto`"


WHOLE_MESSAGES = {
    "EnvRequest": [env_pb.JoinRequest],
    "EnvResponse": [env_pb.JoinResponse],
    "ModelResponse": [model_pb.JoinResponse],
    "JoinRequest": [env_pb.JoinRequest, model_pb.JoinRequest],
    "JoinResponse": [env_pb.JoinResponse, model_pb.JoinResponse],
    "Request": [env_pb.JoinRequest, model_pb.JoinRequest],
}
TYPED = [x for x in vars(messages).values() if getattr(x, "__module__", "") == messages.__name__]


@pytest.mark.parametrize("typed", TYPED, ids=lambda typed: typed.__name__)
def test_the_type_of_a_decoded_message_has_only_fields_that_the_schema_has(typed):
    name = typed.__name__
    for message in WHOLE_MESSAGES.get(name) or [(vars(env_pb) | vars(model_pb))[name]]:
        decoded = table(message.DESCRIPTOR.full_name).decode(b"")
        for field, kind in typed.__annotations__.items():
            if field in ("received", "earlier"):  # a server adds these
                continue
            absent = getattr(decoded, field)
            is_arm = name in WHOLE_MESSAGES and kind in vars(messages)
            assert (absent is None) == (is_arm or kind == "object" or kind.endswith("| None"))
            assert (absent == ()) == kind.startswith("Sequence")
