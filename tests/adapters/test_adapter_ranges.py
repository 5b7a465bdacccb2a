"""A model's range, against bounds that differ from one element to the next."""

import numpy as np
import pytest
from adapter_rig import acting, box, observing, viewing
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import rlmesh.adapters as adapt

LARGEST = np.finfo(np.float32).max
JOINTS = adapt.ACTION_JOINT_POS


def limits(*pairs, dtype=np.float32):
    return spaces.Box(*np.array(pairs, dtype).T, dtype=dtype)


def reading(space, tag=None, **state):
    state = adapt.State("x/q", **{"range": (-1, 1)} | state)
    return observing(adapt.StateTag("x/q", **(tag or {})), space, state)


def driving(space, env=None, **model):
    dim = space.shape[0]
    return acting(
        adapt.Actuator(JOINTS, dim, **(env or {})), adapt.Actuator(JOINTS, dim, **model), space
    )


def severities(adapter):
    return [note.severity for note in adapter.advisories()]


@given(
    st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 9)), min_size=1, max_size=9), st.data()
)
def test_each_element_keeps_its_own_bounds_in_any_order_of_labels(joints, data):
    space = limits(*((low, low + width) for low, width in joints))
    order = data.draw(st.permutations(range(len(joints))))
    env, model = {"labels": list(map(str, sorted(order)))}, {"labels": list(map(str, order))}
    shares = np.linspace(0.1, 0.8, len(joints))
    values, normalised = space.low + shares * (space.high - space.low), (shares * 4 - 1)[order]

    state = reading(space, env, range=(-1, 3), **model).transform_obs(values)
    action = driving(space, env, range=(-1, 3), **model).transform_action(normalised)

    assert state == pytest.approx(normalised, abs=1e-5)
    assert action == pytest.approx(values, abs=1e-5)


def test_a_cut_or_a_field_takes_the_bounds_of_its_own_elements():
    space, values = limits((0, 2), (0, 4), (0, 8), (-np.inf, np.inf)), np.float32([2, 2, 2, 2])
    fields = adapt.Split(adapt.Field(dim=1), adapt.Field("x/q", 2), adapt.Field(dim=1))
    field = observing(fields, space, adapt.State("x/q", range=(0, 1)))

    assert reading(space, index=2).transform_obs(values).tolist() == [-0.5]
    assert reading(space, dim=2).transform_obs(values).tolist() == [1, 0]
    assert field.transform_obs(values).tolist() == [0.5, 0.25]
    assert severities(reading(space, dim=3)) == []
    assert severities(reading(space, index=3)) == ["info"]


@pytest.mark.parametrize(
    ("dtype", "none"),
    [
        ("float32", (-np.inf, np.inf)),
        ("float32", (0, np.inf)),
        ("float32", (-LARGEST, LARGEST)),
        ("float32", (0, LARGEST)),
        ("float64", (-LARGEST, LARGEST)),
        ("float64", (np.finfo(float).min, np.finfo(float).max)),
        ("float16", (-65504, 65504)),
        ("int32", (0, 2**31 - 1)),
        ("int64", (-(2**63), 0)),
    ],
)
def test_an_element_with_no_bound_is_passed_on_and_named(dtype, none):
    mixed, alone = limits((0, 8), none, dtype=dtype), limits(none, dtype=dtype)
    state, action = reading(mixed), driving(mixed, range=(-1, 1))

    assert state.transform_obs(np.array([2, 7], dtype)).tolist() == [-0.5, 7]
    assert action.transform_action([0.5, 0.3]) == pytest.approx([6, 0.3])
    for adapter in (state, action):
        (note,) = adapter.advisories()
        assert (note.severity, "elements [1]" in note.message) == ("caution", True)
    assert reading(alone).transform_obs(np.array([7], dtype)).tolist() == [7]
    assert driving(alone, range=(-1, 1)).transform_action([0.5]).tolist() == [0.5]
    assert reading(alone, {"range": (0, 8)}).transform_obs([2]).tolist() == [-0.5]


def test_a_locked_joint_is_held_and_is_seen_at_the_middle():
    space = limits((0, 8), (3, 3))

    assert driving(space, range=(-1, 1)).transform_action([1, 0.7]).tolist() == [8, 3]
    assert reading(space, range=(0, 4)).transform_obs([2, 3]).tolist() == [1, 2]
    assert severities(reading(space)) == ["caution"]


def test_bounds_too_far_apart_for_float32_are_refused():
    with pytest.raises(adapt.AdapterResolutionError, match="mapped to the range"):
        driving(limits((0, 1), (-3e38, 3e38)), range=(-1, 1))


def test_each_binary_element_goes_to_its_own_ends():
    adapter = driving(limits((0, 0.5), (0, 255), (-1, 1)), range=(0, 1), binary=True)

    assert adapter.transform_action([0.6] * 3).tolist() == [0.5, 255, 1]
    assert adapter.transform_action([0.4] * 3).tolist() == [0, 0, -1]
    assert "binary ([0, 0, -1] below zero" in adapter.describe()


def test_a_converted_rotation_does_not_take_the_bounds_of_other_elements():
    space = limits((-1, 1), (-1, 1), (-1, 1), (0, 1))
    adapter = reading(space, {"encoding": "quat_xyzw"}, encoding="quat_wxyz", range=(0, 9))

    assert adapter.transform_obs([0, 0, 0, 1]).tolist() == [1, 0, 0, 0]
    assert severities(adapter) == ["info"]


def test_describe_lists_bounds_only_where_they_differ():
    """A saved run resumes only with the same text."""
    alike, unlike = limits((0, 2), (0, 2)), limits((0, 2), (0, 4))

    assert driving(alike, range=(-1, 1)).describe().endswith("[0:2], map (-1, 1) to (0, 2)")
    assert driving(unlike, range=(-1, 1)).describe().endswith("map (-1, 1) to [(0, 2), (0, 4)]")
    assert driving(unlike).describe().endswith("<- output[0:2]")
    assert "map (0, 1) to levels (0, 255)" in viewing((2, 2, 3), space=box(2, 2, 3)).describe()


@pytest.mark.parametrize("options", [{}, {"jpeg_quality": 90}, {"crop": 0.25}, {"stack": 2}])
@pytest.mark.parametrize("high", [np.inf, LARGEST, np.float32([255, 255, 9]) * np.ones((8, 8, 1))])
def test_a_frame_is_checked_unless_its_pixels_share_finite_bounds(options, high):
    space = spaces.Box(0, np.float32(high), (8, 8, 3))
    adapter, frame = viewing(space.shape, space=space, **options), np.ones(space.shape, np.float32)
    before = adapter.transform_obs(frame)

    frame[0, 0, 0] = 200
    with pytest.raises(ValueError, match=r"value 200.*bounds"):
        adapter.transform_obs(frame * [1, 0, 0])

    np.testing.assert_array_equal(adapter.transform_obs(frame.clip(0, 1)), before)
