"""Small inputs that once made a decoder crash, hang, or allocate far more than it was sent."""

import contextlib
import json
import sys
import time
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import rlmesh.adapters as adapt
from rlmesh._core.meta import read_value
from rlmesh._data.contract import EnvContract
from rlmesh._envs.validator import ValueValidator
from rlmesh._remote.wire.schema import core_pb, spaces_pb
from rlmesh._remote.wire.space_codec import read_contract, write_space
from rlmesh._remote.wire.value_codec import meta_writer, value_codec
from rlmesh.adapters._projection import ObservationProjection


def spec_of(space):
    write_space(space, spec := spaces_pb.SpaceSpec())
    return spec


def codec_of(space, rows=1):
    return value_codec("value", space, spec_of(space), rows)


def received(spec):
    env = {"observation_space": spec, "action_space": spec_of(spaces.Discrete(2))}
    return read_contract(core_pb.EnvContract(spec=env), 1 << 30, lanes_alone=True)


def stacked(spec):
    return spaces_pb.SpaceSpec(other={"sequence": {"item": spec, "stack": True}})


def sent(value):
    return bytes(meta_writer(exact=True).value(value, "value"))


@contextlib.contextmanager
def allocating_under(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def test_a_shape_with_very_many_axes_is_refused_before_they_are_multiplied():
    spec, began = spec_of(spaces.MultiBinary(1)), time.monotonic()
    spec.shape.extend([2**62] * 50_000)
    with pytest.raises(ValueError, match="axes"):
        received(spec)
    assert time.monotonic() - began < 2


def test_stacked_sequences_that_double_at_each_level_are_refused():
    spec = spec_of(spaces.Discrete(2))
    for _ in range(24):
        spec = stacked(spec)
    with pytest.raises(ValueError, match="parts"):
        received(spec)


def test_a_stacked_sequence_of_a_huge_item_is_refused_before_gymnasium_copies_it():
    spec = spec_of(spaces.MultiBinary(1))
    spec.shape[0] = 1 << 27
    with allocating_under(1 << 26), pytest.raises(ValueError, match="stacked"):
        received(stacked(spec))


@pytest.mark.parametrize(
    "item", [{"text": {"charset": "a" * 10**4}}, {"multi_discrete": {"nvec": [2] * 10**4}}]
)
def test_the_lists_in_a_stacked_item_count_once_for_each_copy(item):
    for _ in range(10):
        item = stacked(item)
    with pytest.raises(ValueError, match="stacked"):
        received(item)


def test_a_stacked_sequence_of_camera_frames_is_still_accepted():
    space = spaces.Sequence(spaces.Box(0, 255, (480, 640, 3), np.uint8), stack=True)
    assert received(spec_of(space)).observation_space == space


def test_a_space_of_very_many_tiny_leaves_is_refused():
    spec = spaces_pb.SpaceSpec(tuple={"spaces": [{"text": {}}] * 20_000})
    with allocating_under(1 << 26), pytest.raises(ValueError, match="parts"):
        received(spec)


def test_a_long_key_that_every_leaf_below_it_would_repeat_is_refused():
    inner = spaces.Tuple([spaces.Discrete(2)] * 1000)
    with pytest.raises(ValueError, match="keys"):
        received(spec_of(spaces.Dict({"k" * 100_000: inner})))


def test_claiming_many_rows_allocates_nothing_until_they_arrive():
    space = spaces.MultiDiscrete(np.arange(1, 501))
    with allocating_under(1 << 20), pytest.raises(ValueError, match="leaves"):
        codec_of(space, 20_000).decode(b"")


def test_a_large_batch_is_still_held_to_the_bounds_of_each_element():
    space = spaces.Box(np.float32([0, 5]), np.float32([1, 9]))
    codec, validator = codec_of(space, 2000), ValueValidator("strict")
    batch = np.tile(np.float32([1, 7]), (2000, 1))
    assert (
        codec.decode(bytes(codec.encode(batch, True)), validator.check_observation) == batch
    ).all()
    batch[-1, 0] = 7
    with pytest.raises(ValueError, match="element 3998"):
        codec.decode(bytes(codec.encode(batch, True)), validator.check_observation)


def test_an_array_of_countless_empty_rows_is_refused():
    codec = codec_of(spaces.Sequence(spaces.Discrete(2)))
    with pytest.raises(ValueError, match="empty rows"):
        codec.decode(bytes(codec.encode(np.empty((1 << 40, 0)), True)))


@pytest.mark.parametrize("shape", [(0, 1080, 1920, 3), (4096, 0)])
def test_an_ordinary_empty_array_still_arrives(shape):
    assert read_value(sent(np.empty(shape))).shape == shape


def test_keys_chosen_to_share_a_hash_are_refused_but_as_many_others_are_not():
    assert len(read_value(sent(dict.fromkeys(range(1000))))) == 1000
    with pytest.raises(ValueError, match="one hash"):
        read_value(sent({i * sys.hash_info.modulus: None for i in range(1000)}))


def test_a_time_whose_unit_has_no_length_is_refused():
    data = sent(np.zeros(1, "m8[100s]")).replace(b"100s", b"000s")
    with pytest.raises(ValueError, match="not an array type"):
        read_value(data)


@pytest.mark.parametrize("form", [np.str_, np.array])
def test_numpy_text_beyond_the_last_code_point_is_refused(form):
    with pytest.raises(ValueError, match="Unicode"):
        read_value(sent(form("a")).replace(b"a\0\0\0", b"\xff" * 4))


@pytest.mark.parametrize("value", [np.timedelta64("NaT"), np.timedelta64(1, "s")])
def test_a_duration_is_not_taken_for_a_discrete_value(value):
    data = bytes(codec_of(spaces.Sequence(spaces.Discrete(2))).encode(value, True))
    with pytest.raises(ValueError, match="numbers"):
        codec_of(spaces.Discrete(2)).decode(data)


def test_an_infinite_choice_of_a_one_of_is_refused():
    codec = codec_of(spaces.OneOf([spaces.Discrete(2)]))
    with pytest.raises(ValueError, match="form of its space"):
        codec.decode(
            bytes(codec.encode((np.inf, 0), True)), ValueValidator("warn").check_observation
        )


@pytest.mark.parametrize("path", [[-1], [False], [0, 0]])
def test_a_view_names_each_leaf_in_one_way_only(path):
    tags = adapt.EnvTags((adapt.StateTag("x/a"),), adapt.Action(adapt.Actuator("x/b", 1)))
    space = spaces.Tuple([spaces.MultiDiscrete([2, 2])])
    contract = EnvContract(observation_space=space, metadata=tags.to_metadata())
    assert (
        len(ObservationProjection(contract, json.dumps({"leaves": [[0]], "images": []})).space) == 1
    )
    with pytest.raises(ValueError, match="view"):
        ObservationProjection(contract, json.dumps({"leaves": [path], "images": []}))
