"""The manual's examples, run as written and compared with each policy's own preprocessing."""

import io
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from adapter_rig import box, exact_resize, levels_apart, noise, pixels, viewing
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rlmesh.adapters as adapt

MANUAL = (Path(__file__).parents[2] / "docs/adapters.md").read_text(encoding="utf-8")
OBS = {
    "front": noise(256, 256, 3),
    "wrist": noise(256, 256, 3, seed=1),
    "pos": np.array([0.1, 0.2, 0.3]),
    "quat": np.array([0.8, 0, 0, -0.6]),
    "fingers": np.array([0.04, -0.04]),
    "task": "open the drawer",
}


@pytest.fixture(scope="module")
def manual():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(block, names)
    return names


def adapter_from(manual, name):
    return adapt.resolve(*(manual[n] for n in ("tags", "observation_space", "action_space", name)))


def padded_as_openpi(frame, height, width):
    ratio = max(frame.shape[1] / width, frame.shape[0] / height)
    rows, columns = (max(int(n / ratio), 1) for n in frame.shape[:2])
    inner = PIL.Image.fromarray(frame).resize((columns, rows), PIL.Image.Resampling.BILINEAR)
    out = np.zeros((height, width, 3), np.uint8)
    out[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns] = inner
    return out


def test_the_manual_shows_what_describe_prints(manual):
    assert f"```text\n{manual['adapter'].describe()}\n```" in MANUAL
    assert manual["adapter"].explain() == manual["adapter"].describe()


def test_openvla_sees_a_turned_compressed_zoomed_frame_and_flips_its_gripper(manual):
    adapter, stream = adapter_from(manual, "openvla"), io.BytesIO()
    PIL.Image.fromarray(OBS["front"][::-1, ::-1]).save(stream, "JPEG", quality=95)
    want = exact_resize(np.asarray(PIL.Image.open(stream)), 224, 224, "lanczos3_aa", crop=0.9**0.5)

    assert levels_apart(adapter.transform_obs(OBS)["image"], np.rint(want)) <= 1
    for g in (0, 0.3, 0.5, 0.7, 1):
        assert adapter.transform_action([0] * 6 + [g])[6] == -np.sign(2 * g - 1)


def test_openpi_sees_both_cameras_turned_and_a_signed_axis_angle(manual):
    payload = adapter_from(manual, "openpi").transform_obs(OBS)

    for key, camera in (("observation/image", "front"), ("observation/wrist_image", "wrist")):
        assert levels_apart(payload[key], padded_as_openpi(OBS[camera][::-1, ::-1], 224, 224)) <= 1
    assert payload["observation/state"] == pytest.approx(
        [0.1, 0.2, 0.3, 4.428595, 0, 0, 0.04, -0.04]
    )
    assert payload["prompt"] == OBS["task"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(*[st.integers(1, 300)] * 4)
@example(128, 128, 224, 224)  # many ties, where two roundings of whole levels would add up
@example(480, 640, 224, 224)
@example(225, 225, 224, 224)  # a square that openpi's rounding shrinks to 223
def test_pad_floor_is_within_a_level_of_openpi_at_any_size(rows, columns, height, width):
    frame = noise(rows, columns, 3)
    options = {"fit": "pad_floor", "resample": "bilinear_aa", "allow_upscale": True}

    got = viewing(frame.shape, height=height, width=width, **options).transform_obs(frame)

    assert levels_apart(got, padded_as_openpi(frame, height, width)) <= 1


def test_act_sees_frames_over_255_on_a_camera_axis_and_its_data_sets_statistics(manual):
    draw = np.random.default_rng(0).uniform
    names = "qpos_mean", "qpos_std", "action_mean", "action_std"
    stats = {name: draw(0.01, 1, 14).astype(np.float32) for name in names}
    frame, qpos, output = noise(48, 64, 3), draw(-1, 1, 14), draw(-1, 1, 14)
    space = spaces.Dict(top=pixels(48, 64, 3), qpos=box(14))
    adapter = adapt.resolve(manual["aloha"], space, box(14), manual["act"](stats))

    payload = adapter.transform_obs({"top": frame, "qpos": qpos})

    image = np.float32(np.stack([frame.transpose(2, 0, 1)])[None] / 255)
    np.testing.assert_array_equal(payload["image"], image)
    normalised = (qpos - stats["qpos_mean"]) / stats["qpos_std"]
    assert payload["qpos"] == pytest.approx(normalised[None], abs=1e-4)
    assert adapter.transform_action(output) == pytest.approx(
        output * stats["action_std"] + stats["action_mean"], abs=1e-6
    )
