"""The image kernel against float64 NumPy, against Pillow, and against its own portable loops."""

import os
from unittest import mock

import numpy as np
import PIL.Image
import pytest
from adapter_rig import box, exact_resize, levels_apart, noise, viewing
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmesh._core.canvas import instruction_set

MODES = ["bilinear", "bilinear_aa", "bicubic_aa", "lanczos3_aa", "area"]
EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "400"))
seeded = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
sides = st.one_of(st.integers(1, 12), st.integers(13, 150))


def portable():
    return mock.patch.dict(os.environ, RLMESH_SIMD="off")


@pytest.fixture(params=["best", "portable"])
def either_path(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("RLMESH_SIMD", "off")


def flipped(axis):
    return lambda a: np.flip(np.flip(a, axis).copy(), axis)


def spaced(axis, step):
    index = (slice(None),) * axis + (slice(None, None, step),)
    return lambda a: np.repeat(a, step, axis)[index]


# Each gives the same values with other strides.
VIEWS = {
    "dense": np.copy,
    "fortran": np.asfortranarray,
    "channels first": lambda a: a.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "channels last": lambda a: a.transpose(1, 2, 0).copy().transpose(2, 0, 1),
    "without alpha": lambda a: np.pad(a, [(0, 0), (0, 0), (0, 1)])[..., :-1],
    **{f"flipped {axis}": flipped(axis) for axis in (0, 1, 2, (0, 1), (0, 1, 2))},
    **{f"every {step} of {axis}": spaced(axis, step) for axis in range(3) for step in (2, 5)},
}


@st.composite
def jobs(draw):
    channels = draw(st.sampled_from([1, 2, 3, 3, 3, 4, 7]))
    frame = noise(draw(sides), draw(sides), channels, seed=draw(st.integers(0, 9)))
    if draw(st.booleans()):
        frame = np.where(frame > 127, 255, 0).astype(np.uint8)  # the worst case for overshoot
    size = [draw(st.one_of(sides, st.just(n))) for n in frame.shape[:2]]
    geometry = {
        "resample": draw(st.sampled_from(MODES)),
        "fit": draw(st.sampled_from(["stretch", "crop", "pad"])),
        "crop": draw(st.sampled_from([1.0, 1.0, 0.95, 0.5, 0.13])),
        "crop_mode": draw(st.sampled_from(["zoom", "slice"])),
    }
    image = {
        "layout": draw(st.sampled_from(["hwc", "chw"])),
        "upside_down": draw(st.booleans()),
        "flip_vertical": draw(st.booleans()),
        "channel_order": draw(st.sampled_from(["rgb", "bgr"] if channels == 3 else ["rgb"])),
        "dtype": draw(st.sampled_from(["uint8", "uint8", "float32", "int16"])),
    }
    return frame, size, geometry, image, draw(st.sampled_from(["hwc", "chw"]))


def run(job, view="dense"):
    frame, (height, width), geometry, image, layout = job
    given = VIEWS[view](frame.transpose(2, 0, 1) if layout == "chw" else frame)
    given.flags.writeable = False
    options = {"height": height, "width": width, "allow_upscale": True, **geometry, **image}
    out = viewing(given.shape, {"layout": layout}, **options).transform_obs(given)
    return out.transpose(1, 2, 0) if image["layout"] == "chw" else out


@seeded
@given(jobs(), st.sampled_from(list(VIEWS)))
def test_every_pixel_is_within_a_level_of_float64_and_the_same_on_any_path(job, view):
    frame, size, geometry, image, _ = job
    frame = frame[::-1, ::-1] if image["upside_down"] else frame
    frame = frame[::-1] if image["flip_vertical"] else frame
    frame = frame[..., ::-1] if image["channel_order"] == "bgr" else frame

    got = run(job, view)

    assert levels_apart(got, np.rint(exact_resize(frame, *size, **geometry))) <= 1
    np.testing.assert_array_equal(got, run(job))
    with portable():
        np.testing.assert_array_equal(got, run(job, view))


def test_the_portable_loops_can_be_asked_for():
    with portable():
        assert instruction_set() == "portable"


@pytest.mark.parametrize("resample", MODES)
@pytest.mark.parametrize(("shape", "size"), [((480, 640), 224), ((1080, 1920), 9), ((64, 64), 500)])
def test_large_ratios_are_as_close_and_keep_the_brightness(either_path, resample, shape, size):
    frame = noise(*shape, 3)
    options = {"size": size, "resample": resample, "fit": "stretch", "allow_upscale": True}

    got = viewing(frame.shape, **options).transform_obs(frame)

    exact = exact_resize(frame, size, size, resample)
    assert levels_apart(got, np.rint(exact)) <= 1
    assert abs((got - exact).mean()) < 0.3  # a pass whose every other pixel is a tie gives 0.25


@pytest.mark.parametrize("resample", MODES)
def test_a_flat_frame_stays_flat(either_path, resample):
    adapter = viewing((301, 97, 3), height=7, width=45, fit="stretch", resample=resample)

    for level in (0, 1, 127, 254, 255):
        assert (adapter.transform_obs(np.full((301, 97, 3), level, np.uint8)) == level).all()


@pytest.mark.parametrize(
    ("resample", "theirs"),
    [("bilinear_aa", "BILINEAR"), ("bicubic_aa", "BICUBIC"), ("lanczos3_aa", "LANCZOS")],
)
def test_antialiased_modes_agree_with_pillow(resample, theirs):
    frame, method = noise(120, 160, 3), PIL.Image.Resampling[theirs]
    want = PIL.Image.fromarray(frame).resize((56, 120), method).resize((56, 42), method)

    got = viewing(frame.shape, height=42, width=56, resample=resample).transform_obs(frame)

    assert levels_apart(got, np.asarray(want)) <= 1


def test_one_adapter_takes_frames_of_many_strides_in_turn():
    frame = noise(40, 50, 3)
    adapter = viewing(frame.shape, height=20, width=25, resample="bilinear_aa")
    want = adapter.transform_obs(frame)

    for view in [*VIEWS.values()] * 2:
        np.testing.assert_array_equal(adapter.transform_obs(view(frame)), want)


def test_a_broadcast_frame_is_read_as_its_values():
    frame = np.broadcast_to(noise(40, 1, 1), (40, 50, 3))

    np.testing.assert_array_equal(viewing(frame.shape).transform_obs(frame), frame)


@pytest.mark.parametrize("layout", ["hwc", "chw"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("span", [(0, 1), (-1, 1), (0, 255), (1e-7, 3e-5), (-1e5, 1e5)])
@pytest.mark.parametrize("standardize", [False, True])
def test_normalising_gives_numpys_float32_bits(either_path, layout, dtype, span, standardize):
    frame = np.resize(np.arange(256, dtype=np.uint8), (16, 17, 3))
    stats = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)} if standardize else {}
    low, high = np.float32(span)
    want = low + frame.astype(np.float32) / np.float32(255) * (high - low)
    if standardize:
        want = (want - np.float32(stats["mean"])) / np.float32(stats["std"])

    got = viewing(frame.shape, layout=layout, dtype=dtype, normalize=span, **stats)
    got = got.transform_obs(frame)

    with np.errstate(over="ignore"):
        want = (want.transpose(2, 0, 1) if layout == "chw" else want).astype(dtype)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "uint32", "int32", "uint64", "int64"])
def test_levels_widen_to_any_integer(either_path, dtype):
    frame = noise(5, 23, 3)

    got = viewing(frame.shape, dtype=dtype).transform_obs(frame)

    np.testing.assert_array_equal(got, frame.astype(dtype), strict=True)


@pytest.mark.parametrize(("dtype", "most"), [("bool", 1), ("int8", 127)])
def test_a_narrow_dtype_takes_the_levels_that_it_holds_and_refuses_the_rest(dtype, most):
    adapter = viewing((4, 9, 1), dtype=dtype)

    assert (adapter.transform_obs(np.full((4, 9, 1), most, np.uint8)) == most).all()
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        adapter.transform_obs(np.full((4, 9, 1), most + 1, np.uint8))


@pytest.mark.parametrize("view", ["dense", "flipped (0, 1)", "channels first", "every 2 of 1"])
@pytest.mark.parametrize("dtype", ["float16", "float32", ">f4", "float64"])
@pytest.mark.parametrize("bounds", [(-1, 1), (0, 1), (0, 255), (-np.inf, np.inf)])
def test_float_frames_are_mapped_from_their_bounds(either_path, view, dtype, bounds):
    low, high = bounds
    shares = np.arange(-20, 550).reshape(10, 19, 3) / 510  # with ties, and past both ends
    if not np.isfinite(low):
        low, high, shares = 0, 1, shares.clip(-0.001, 1.001)
    frame = VIEWS[view]((low + shares * (high - low)).astype(dtype))
    space = box(10, 19, 3, low=bounds[0], high=bounds[1])

    got = viewing(frame.shape, space=space).transform_obs(frame)

    want = np.clip(np.rint((frame.astype(float) - low) / (high - low) * 255), 0, 255)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("view", ["dense", "flipped (0, 1)", "channels first", "every 2 of 1"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("stray", [-np.inf, -1e4, -0.004, 1.004, 256 / 255 + 256, np.inf])
def test_one_pixel_outside_0_to_1_is_found_wherever_it_is(either_path, view, dtype, stray):
    adapter, fine = viewing((3, 7, 3), space=box(3, 7, 3)), np.full((3, 7, 3), 0.5, dtype)
    fine[:, 2] = np.nan
    assert set(adapter.transform_obs(VIEWS[view](fine)).flat) == {0, 128}

    for place in np.ndindex(fine.shape):
        (frame := fine.copy())[place] = stray
        with pytest.raises(ValueError, match=f"value {frame[place]:g}, .* within 0 to 1"):
            adapter.transform_obs(VIEWS[view](frame))


def test_floats_that_are_no_level_go_to_the_ends(either_path):
    frame = np.resize(np.float32([np.nan, np.inf, -np.inf, 1e30]), (1, 12, 1))

    got = viewing(frame.shape, space=box(1, 12, 1, low=0, high=1)).transform_obs(frame)

    assert got.ravel().tolist() == [0, 255, 0, 255] * 3


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", ">i2", "int32", "uint64", "int64"])
def test_integer_frames_are_clamped(either_path, dtype):
    frame = np.arange(-200, 370).reshape(10, 19, 3).astype(dtype)

    got = viewing(frame.shape).transform_obs(frame)

    np.testing.assert_array_equal(got, np.clip(frame.astype(float), 0, 255))


def test_padding_is_black_before_it_is_normalised():
    options = {"size": 8, "fit": "pad", "dtype": "float32", "normalize": True, "layout": "chw"}
    adapter = viewing((8, 16, 2), mean=(0.5, 0.25), std=0.5, **options)

    got = adapter.transform_obs(np.full((8, 16, 2), 255, np.uint8))

    assert got[:, :, 0].tolist() == [
        [-1] * 2 + [1] * 4 + [-1] * 2,
        [-0.5] * 2 + [1.5] * 4 + [-0.5] * 2,
    ]
