"""From a model's output to an env's action."""

import numpy as np
import pytest
from adapter_rig import acting, box
from gymnasium import spaces

import rlmesh.adapters as adapt
from rlmesh.adapters import Action, Actuator, AdapterResolutionError, CustomEncoding


def arm(dim=2, **options):
    return Actuator("x/arm", dim, **options)


@pytest.mark.parametrize(
    ("env", "model", "want"),
    [
        (arm(range=(0, 10)), arm(range=(0, 4)), [2.5, 7.5]),
        (arm(range=(0, 10)), arm(range=(0, 2), scale=2, offset=(1, 0), invert=True), [-11, -30]),
        (arm(labels=["a", "b"], scale=(1, 10)), arm(labels=["b", "a"], offset=(1, 0)), [3, 20]),
        (arm(labels=["a", "b"]), arm(), [1, 3]),
        (arm(range=(0, 2), clip=True), arm(), [1, 2]),
        (Action(Actuator(dim=1, fill=9), arm(), clip=(0, 2)), arm(), [2, 1, 2]),
        (
            Action(arm(1), Actuator("x/leg", 1, optional=True, fill=5)),
            Action(Actuator(dim=1), arm(1)),
            [3, 5],
        ),
    ],
)
def test_an_action_goes_through_its_steps_in_order(env, model, want):
    got = acting(env, model).transform_action([1, 3])

    np.testing.assert_array_equal(got, np.float32(want), strict=True)


def test_equal_ranges_leave_every_bit_alone():
    raw = np.float32([1e-12, 0.1])

    got = acting(arm(), arm(range=(-1, 1)), box(2, low=-1, high=1)).transform_action(raw)

    np.testing.assert_array_equal(got, raw)


@pytest.mark.parametrize(
    ("env", "model", "raw", "want"),
    [
        ({}, {}, [-0.1, 0, 0.1], [-1, 0, 1]),
        ({"threshold": 0.5}, {}, [0.4, 0.5, 0.6], [-1, 1, 1]),
        ({"range": (-1, 1)}, {"range": (0, 1), "invert": True}, [0.1, 0.5, 0.9], [1, 0, -1]),
        ({"range": (0, 1)}, {"range": (0, 1)}, [0.1, 0.5, 0.9], [0, 0, 1]),
        ({"range": (0, 1)}, {"range": (0, 1), "invert": True}, [0.1, 0.5, 0.9], [1, 0, 0]),
        ({"range": (0, 1)}, {"range": (-1, 1)}, [-0.9, -0.1, 0.1], [0, 0, 1]),
        ({"range": (0, 255)}, {}, [1, 127, 128], [0, 0, 255]),
        ({"range": (0, 1)}, {"threshold": 0.25}, [0.2, 0.25, 0.3], [0, 1, 1]),
        ({"range": (0, 1)}, {"range": (0, 1), "threshold": 0.5}, [0.6, 0.75, 0.9], [0, 1, 1]),
        ({"range": (-0.5, 0.5)}, {}, [-0.1, 0, 0.1], [-0.5, -0.5, 0.5]),
    ],
)
def test_a_binary_actuator_emits_values_that_its_env_can_take(env, model, raw, want):
    for binary in (True, False):
        adapter = acting(arm(3, binary=binary, **env), arm(3, binary=not binary, **model))
        assert adapter.transform_action(raw).tolist() == want


@pytest.mark.parametrize("raw", [[1, 3], [[1], [3]], {"data": (1, 3)}, np.array([3.0, 1])[::-1]])
def test_an_output_may_come_in_any_shape(raw):
    adapter = acting(arm(), arm(), box(2, 1, dtype=np.float64))

    np.testing.assert_array_equal(adapter.transform_action(raw), np.float32([1, 3]), strict=True)


@pytest.mark.parametrize(
    ("raw", "fragment"),
    [
        ([1, 2, 3], "must have 2 elements"),
        (None, "must hold numbers"),
        ([0, np.nan], "NaN at element 1"),
        ([0, np.inf], "maps to NaN"),
    ],
)
def test_an_output_that_is_no_action_is_refused(raw, fragment):
    with pytest.raises(ValueError, match=fragment):
        acting(arm(binary=True), arm(scale=0)).transform_action(raw)


def test_a_lone_number_is_an_action_but_not_a_batch():
    adapter = acting(arm(1), arm(1))

    assert adapter.transform_action(2).tolist() == [2]
    with pytest.raises(ValueError, match=r"shape \(1, 1\), got \(\)"):
        adapter.transform_action_batch([adapter], 2.0)


def test_a_custom_encoding_is_undone_first_and_on_a_copy():
    def from_degrees(value):
        assert value.dtype == np.float64
        return np.radians(value, out=value)

    encoding, raw = CustomEncoding("euler_xyz", to_base=from_degrees), np.array([0.0, 0, 90])

    got = acting(arm(3, encoding="axis_angle"), arm(3, encoding=encoding)).transform_action(raw)

    assert got == pytest.approx([0, 0, np.pi / 2])
    assert raw[2] == 90


TURN = {"dim": 3, "encoding": "euler_xyz"}
UNRESOLVED = {
    "no usable counterpart for 'x/arm'.*'x/leg'": (arm(), Actuator("x/leg", 2)),
    "has 3 elements, but env": (arm(), arm(3)),
    "on both sides": (arm(**TURN), arm(3)),
    "its encoding 'rot6d' has 6": (arm(**TURN), arm(3, encoding="rot6d")),
    "encoding must be one of": (arm(**TURN), arm(3, encoding="gravity_xyz")),
    "for each axis of axis_angle": (arm(**TURN), arm(3, encoding="axis_angle", scale=(1, 2, 3))),
    "neither is binary": (arm(), arm(threshold=0)),
    "move it to the env": (arm(), Action(arm(), clip=(0, 1))),
    "needs reference 'target'": (arm(reference="current"), arm(reference="target")),
    "the same set": (arm(), arm(labels=["a", "b"])),
    "whose width is 0": (arm(range=(0, 1)), arm(range=(1, 1))),
    "declared twice": (arm(), Action(arm(), arm())),
    "callable to_base": (arm(**TURN), arm(3, encoding=CustomEncoding("euler_xyz", abs))),
    "its role 'action/eef_pos' has 3": (Actuator(adapt.ACTION_EEF_POS, 2),) * 2,
    "need a Box of 2 elements.*Discrete": (arm(), arm(), spaces.Discrete(2)),
    "its space has bounds": (arm(range=(0, 1)), arm(), box(2, low=-1, high=1)),
}


@pytest.mark.parametrize("fragment", UNRESOLVED)
def test_an_action_that_cannot_be_mapped_fails_at_resolve(fragment):
    with pytest.raises(AdapterResolutionError, match=fragment):
        acting(*UNRESOLVED[fragment])
