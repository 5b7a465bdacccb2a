"""Choosing a camera, and what is done to its frames."""

import io

import numpy as np
import PIL.Image
import pytest
from adapter_rig import box, noise, observing, pixels, viewing

import rlmesh.adapters as adapt
from rlmesh.adapters import AdapterResolutionError, Image, ImageTag


def encoded(picture, kind="PNG"):
    stream = io.BytesIO()
    picture.save(stream, kind)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("tag", "image", "want", "words"),
    [
        ({}, {"flip_vertical": True}, [[3, 4], [1, 2]], "flip top to bottom"),
        ({"flip_vertical": True}, {}, [[3, 4], [1, 2]], "flip top to bottom"),
        ({"upside_down": True}, {}, [[4, 3], [2, 1]], "turn 180 degrees"),
        ({"flip_vertical": True}, {"upside_down": True}, [[2, 1], [4, 3]], "mirror left to right"),
        ({"upside_down": True}, {"upside_down": True}, [[1, 2], [3, 4]], "hwc) =>"),
    ],
)
def test_flips_apply_where_the_two_sides_differ_and_are_described(tag, image, want, words):
    adapter = viewing((2, 2, 1), tag, **image)

    assert adapter.transform_obs(np.uint8([[[1], [2]], [[3], [4]]]))[..., 0].tolist() == want
    assert words in adapter.describe()


def test_a_frame_of_another_shape_than_its_space_is_refused_with_both_shapes():
    with pytest.raises(ValueError, match=r"\(3, 4, 5\).*\(4, 5, 3\)"):
        viewing((4, 5, 3)).transform_obs(noise(3, 4, 5))
    with pytest.raises(ValueError, match=r"\(4, 5\).*\(1, 4, 5\)"):
        viewing((1, 4, 5), {"layout": "chw"}).transform_obs(noise(4, 5))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_bytes_are_decoded_whatever_the_layout_of_the_space(channels):
    frame = noise(4, 5, channels)
    data = encoded(PIL.Image.fromarray(frame.squeeze()))

    for adapter in (viewing(frame.shape), viewing((channels, 4, 5), {"layout": "chw"})):
        np.testing.assert_array_equal(adapter.transform_obs(data), frame)


def test_palette_and_16_bit_pngs_give_their_colours():
    palette = PIL.Image.fromarray(noise(4, 5, 3)).quantize(8)
    deep = PIL.Image.fromarray(noise(4, 5).astype(np.uint16) * 257)

    got = viewing((4, 5, 3)).transform_obs(encoded(palette))
    np.testing.assert_array_equal(got, palette.convert("RGB"))
    np.testing.assert_array_equal(viewing((4, 5, 1)).transform_obs(encoded(deep)), noise(4, 5, 1))


@pytest.mark.parametrize(
    ("data", "fragment"),
    [
        (b"junk", "not a PNG or JPEG"),
        (encoded(PIL.Image.fromarray(noise(4, 5, 3)))[:60], "not a PNG or JPEG"),
        (encoded(PIL.Image.new("RGB", (5, 4)), "BMP"), "not a PNG or JPEG"),
        (encoded(PIL.Image.new("RGB", (9, 9)), "JPEG"), "decodes to 9x9"),
        (None, "must hold numbers"),
    ],
    ids=["junk", "cut short", "bitmap", "another size", "None"],
)
def test_what_is_not_the_cameras_picture_is_refused(data, fragment):
    with pytest.raises(ValueError, match=fragment):
        viewing((4, 5, 3)).transform_obs(data)


def test_the_jpeg_round_trip_comes_after_the_turn_and_before_the_channel_swap():
    frame, stream = noise(20, 28, 3), io.BytesIO()
    PIL.Image.fromarray(frame[::-1, ::-1]).save(stream, "JPEG", quality=60, subsampling=2)
    options = {"jpeg_quality": 60, "upside_down": True, "channel_order": "bgr"}

    got = viewing((3, 20, 28), {"layout": "chw"}, **options).transform_obs(frame.transpose(2, 0, 1))

    np.testing.assert_array_equal(got, np.asarray(PIL.Image.open(stream))[..., ::-1])


def test_the_first_fit_that_needs_no_upscaling_is_taken():
    adapter = viewing((4, 16, 3), size=8, fit=["later", "crop", "pad"])

    assert "resize to 2x8 (bilinear), pad to 8x8" in adapter.describe()
    assert [note.severity for note in adapter.advisories()] == ["info"]


def test_an_absent_optional_camera_is_a_blank_frame_with_a_caution():
    image = Image(
        adapt.IMAGE_WRIST, 2, 3, "chw", 3, "float32", True, 1, optional=True, fill=51, stack=2
    )
    adapter = observing(ImageTag(adapt.IMAGE_PRIMARY), pixels(4, 4, 3), image)

    got = adapter.transform_obs(None)

    np.testing.assert_array_equal(got, np.full((2, 1, 3, 2, 3), 0.2, np.float32), strict=True)
    assert [note.severity for note in adapter.advisories()] == ["caution"]
    assert adapter.history_windows() == (("<root>", 2, 72),)


def test_a_lone_camera_stands_in_for_a_registered_role_only():
    camera = ImageTag(adapt.IMAGE_PRIMARY), pixels(4, 4, 3)

    (note,) = observing(*camera, Image(adapt.IMAGE_WRIST)).advisories()

    assert (note.severity, "only camera" in str(note)) == ("caution", True)
    with pytest.raises(AdapterResolutionError, match=r"no usable counterpart.*'image/primary'"):
        observing(*camera, Image("image/wirst"))


BLANK = {"role": adapt.IMAGE_WRIST, "optional": True}
UNRESOLVED = {
    "another aspect ratio": {"size": 4},
    "allow_upscale=True": {"height": 16, "width": 24},
    "crops to 4x6": {"height": 6, "width": 9, "crop": 0.5},
    "unknown fit": {"size": 4, "fit": "later"},
    "unknown resample": {"resample": "nearest"},
    "unknown dtype": {"dtype": "complex64"},
    "needs 3 channels for channel_order": {"channel_order": "bgr"},
    "needs 3 channels for jpeg": {"jpeg_quality": 90},
    "needs 1 channels": {"channels": 1},
    "rendered at": {"render": 8},
    "size of 0": {"height": 0},
    "leaves nothing": {"crop": 1e-12},
    "uint8 cannot hold": {"normalize": True},
    "int32 cannot hold": {"dtype": "int32", "std": 2},
    "3 values for mean": {"dtype": "float32", "mean": (1, 2, 3)},
    "positive std": {"dtype": "float32", "std": 0},
    "as many offsets": {"stack": 2, "offsets": (0, 0)},
    "limit is 128": {"stack": 2, "stride": 128},
    "but no stack": {"stack_pad": "black"},
    "lead_dims over": {"lead_dims": 10**9},
    "16384 pixels a side": {"size": 10**9, "fit": "crop", "allow_upscale": True},
    "kept for 64 steps": {"size": 8000, "fit": "pad", "allow_upscale": True, "stack": 64},
    "values a row": {**BLANK, "size": 1, "channels": 2**31, "dtype": "float32", "std": 2},
    "height, width and channels": BLANK,
}


@pytest.mark.parametrize("fragment", UNRESOLVED)
def test_an_image_that_cannot_be_made_fails_at_resolve(fragment):
    image = Image(**{"role": adapt.IMAGE_PRIMARY, **UNRESOLVED[fragment]})

    with pytest.raises(AdapterResolutionError, match=f"model input 'view'.*{fragment}"):
        observing(ImageTag(adapt.IMAGE_PRIMARY), pixels(8, 12, 4), {"view": image})


def test_a_float_camera_needs_bounds_that_differ():
    with pytest.raises(AdapterResolutionError, match="black from white"):
        viewing((2, 2, 1), space=box(2, 2, 1, low=1, high=1))


def test_a_camera_that_looks_transposed_gets_a_hint():
    (note,) = viewing((3, 8, 8)).advisories()

    assert "layout='chw'" in note.message
