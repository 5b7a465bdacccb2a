"""Every rotation encoding against SciPy."""

import warnings

import numpy as np
import pytest
from adapter_rig import acting, box, observing
from scipy.spatial.transform import Rotation

import rlmesh.adapters as adapt

ENCODE = {
    "quat_xyzw": lambda r: r.as_quat(),
    "quat_wxyz": lambda r: np.roll(r.as_quat(), 1),
    "axis_angle": lambda r: r.as_rotvec(),
    "axis_angle_shortest": lambda r: r.as_rotvec(),
    "euler_xyz": lambda r: r.as_euler("xyz"),
    "rot6d": lambda r: r.as_matrix()[:, :2].T.ravel(),
    "rot6d_rowmajor": lambda r: r.as_matrix()[:, :2].ravel(),
    "rot6d_rows": lambda r: r.as_matrix()[:2].ravel(),
    "gravity_xyz": lambda r: r.inv().apply([0, 0, -1]),
}
WHOLE = [name for name in ENCODE if name != "gravity_xyz"]
RANDOM = Rotation.from_quat(np.random.default_rng(0).normal(size=(40, 4)))


def converter(source, target, **options):
    tag, space = adapt.StateTag(adapt.EEF_ROT, source), box(adapt.ROTATION_DIMS[source])
    return observing(tag, space, adapt.State(adapt.EEF_ROT, target, **options)).transform_obs


def assert_encodes(value, encoding, rotation):
    want = ENCODE[encoding](rotation)
    if encoding.startswith("quat"):
        value = value * np.sign(value @ want)
    elif encoding == "axis_angle":  # which may go the long way round
        value = Rotation.from_rotvec(value).as_rotvec()
    np.testing.assert_allclose(value, want, atol=1e-5)


@pytest.mark.parametrize("target", ENCODE)
@pytest.mark.parametrize("source", WHOLE)
def test_a_state_converts_as_scipy_does(source, target):
    mount = Rotation.from_euler("xyz", [0.3, -1.1, 2.0])
    plain = converter(source, target)
    turned = converter(source, target, post_rotate=adapt.Rotation.from_matrix(mount.as_matrix()))

    for rotation in RANDOM:
        value = ENCODE[source](rotation)
        assert_encodes(plain(value), target, rotation)
        assert_encodes(turned(value), target, rotation * mount)


@pytest.mark.parametrize("env", WHOLE)
@pytest.mark.parametrize("model", WHOLE)
def test_an_action_converts_as_scipy_does(model, env):
    sides = (adapt.Actuator(adapt.ACTION_EEF_ROT, adapt.ROTATION_DIMS[e], e) for e in (env, model))
    adapter = acting(*sides)

    for rotation in RANDOM[:8]:
        assert_encodes(adapter.transform_action(ENCODE[model](rotation)), env, rotation)


@pytest.mark.parametrize("axis", [*np.eye(3), np.array([0.6, 0.0, -0.8])])
def test_a_half_turn_survives_the_matrix(axis):
    rotation = Rotation.from_rotvec(np.pi * axis)

    assert_encodes(
        converter("rot6d", "quat_xyzw")(ENCODE["rot6d"](rotation)), "quat_xyzw", rotation
    )


@pytest.mark.parametrize("pitch", [np.pi / 2, -np.pi / 2])
def test_gimbal_lock_puts_the_whole_turn_in_the_roll(pitch):
    rotation = Rotation.from_euler("xyz", [0.4, pitch, 0.9])

    angles = converter("quat_xyzw", "euler_xyz")(rotation.as_quat())

    assert angles[2] == 0
    assert (Rotation.from_euler("xyz", angles) * rotation.inv()).magnitude() < 1e-5


def test_axis_angle_keeps_a_quaternions_sign_and_the_shortest_form_does_not():
    quat = [0.8, 0, 0, -0.6]

    assert converter("quat_xyzw", "axis_angle")(quat) == pytest.approx([4.428595, 0, 0])
    assert converter("quat_xyzw", "axis_angle_shortest")(quat) == pytest.approx([-1.85459, 0, 0])
    assert converter("axis_angle", "axis_angle_shortest")([4.428595, 0, 0]) == pytest.approx(
        [-1.85459, 0, 0]
    )


@pytest.mark.parametrize(
    ("encoding", "want"),
    [
        ("rot6d", [0, 1, 0, -1, 0, 0]),
        ("rot6d_rowmajor", [0, -1, 1, 0, 0, 0]),
        ("rot6d_rows", [0, -1, 0, 1, 0, 0]),
    ],
)
def test_the_three_6d_forms_differ_on_a_quarter_turn(encoding, want):
    assert converter("axis_angle", encoding)([0, 0, np.pi / 2]) == pytest.approx(want, abs=1e-6)


def test_equal_encodings_pass_through_unnormalised():
    assert converter("quat_xyzw", "quat_xyzw")([0, 0, 0, -2]).tolist() == [0, 0, 0, -2]


def test_a_zero_quaternion_is_the_identity():
    assert converter("quat_wxyz", "rot6d")(np.zeros(4)).tolist() == [1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("target", ENCODE)
def test_a_nan_rotation_is_not_passed_off_as_a_real_one(target):
    assert np.isnan(converter("quat_xyzw", target)([np.nan, 0, 0, 1])).any()


@pytest.mark.parametrize("value", [[0, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, 0], [1, 2, 3, 2, 4, 6]])
def test_a_degenerate_6d_rotation_warns_once(value):
    sides = [adapt.Actuator("x/turn", 3, "axis_angle"), adapt.Actuator("x/turn", 6, "rot6d")]

    for convert in (converter("rot6d", "quat_xyzw"), acting(*sides).transform_action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            convert([1, 0, 0, 0.5, 0.5, 0])
            assert not caught
            convert(value)
            convert(value)
        assert ["zero or parallel" in str(warning.message) for warning in caught] == [True]
