"""What constructors take, and what survives JSON."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from adapter_rig import GRIP
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmesh.adapters as adapt
from rlmesh.adapters import (
    Action,
    Actuator,
    Concat,
    Constant,
    Custom,
    CustomEncoding,
    EnvTags,
    Field,
    Image,
    ImageTag,
    ModelSpec,
    Previous,
    Rotation,
    Split,
    State,
    StateTag,
    Text,
    TextTag,
)

CAM, ROT = adapt.IMAGE_PRIMARY, adapt.EEF_ROT
ACTION = Action(
    Actuator("x/a", 2, range=(0, 1), scale=[1, 2], offset=0.5, clip=True, labels=["p", "q"]),
    Actuator(dim=2, fill=3),
    Actuator("x/b", 1, binary=True, invert=True, threshold=0, optional=True, fill=1, part="head"),
    clip=(-1, 1),
)
TAGS = EnvTags(
    {
        "cam": ImageTag(CAM, "chw", True, part="head", flip_vertical=True),
        "arm": (StateTag(ROT, ["quat_xyzw", "later"], frame="world"), TextTag(adapt.INSTRUCTION)),
        "flat": Split(Field("x/a", 2, range=(0, 1), provenance="sensed"), Field(dim=1)),
    },
    ACTION,
)
SPEC = ModelSpec(
    {
        "image": Image(
            CAM,
            size=8,
            fit=["pad_floor", "crop"],
            stack=2,
            stride=3,
            render=16,
            crop_area=0.9,
            normalize=(-1, 1),
            mean=[0.1, 0.2, 0.3],
            std=2,
            flip_vertical=True,
            jpeg_quality=95,
        ),
        "parts": (
            Concat(
                "x/a",
                Constant(dim=2, fill=1),
                State(
                    ROT, "rot6d_rows", post_rotate=Rotation.from_matrix(np.eye(3)), scale=[2] * 6
                ),
                pad_to=12,
                reshape=[3, -1],
                clip=(0, 1),
            ),
            State("x/a", index=0, dtype="float64", container="list"),
        ),
        "last": Previous("x/a", fill=0.5),
        "text": Text(adapt.INSTRUCTION, "list", "idle"),
    },
    ACTION,
)


@pytest.mark.parametrize("document", [TAGS, SPEC])
def test_a_document_comes_back_equal_from_each_of_its_forms(document):
    kind = type(document)
    copies = [
        kind.from_dict(document.to_dict()),
        kind.from_json(document.to_json()),
        kind.from_metadata(document.to_metadata()),
        pickle.loads(pickle.dumps(document)),
    ]

    assert copies == [document] * 4
    assert {*copies} == {document}
    assert json.loads(document.to_json()) == document.to_dict()


def test_defaults_are_left_out_of_json_apart_from_those_that_readers_expect():
    spec = ModelSpec({"i": Image(CAM), "s": State("x/a", offset=[1, 2]), "r": State("x/r")}, GRIP)

    assert spec.to_dict()["input"] == {
        "i": {
            "type": "image",
            "role": CAM,
            "height": None,
            "width": None,
            "layout": "hwc",
            "dtype": "uint8",
            "normalize": False,
            "lead_dims": 0,
            "upside_down": False,
            "resample": "bilinear",
        },
        "s": {
            "type": "state",
            "dtype": "float32",
            "components": [{"role": "x/a", "axis_offset": [1.0, 2.0]}],
        },
        "r": {"type": "state", "dtype": "float32", "components": ["x/r"]},
    }


def test_shorthands_and_numpy_values_are_stored_in_one_form():
    assert Image(CAM, size=np.int64(4), stack=3, stride=2, fit=["pad"], dtype=np.float32) == Image(
        CAM, 4, 4, stack=3, offsets=[-4, -2, 0], fit="pad", dtype="float32"
    )
    assert State("x/a", scale=np.arange(2), range=[0, 1]) == State(
        "x/a", scale=(0, 1), range=(0, 1)
    )
    assert replace(Image(CAM, size=4), width=5) == Image(CAM, 4, 5)


def test_a_document_keeps_its_own_copy_of_a_tree():
    tree = {"a": Text("x/a")}
    spec = ModelSpec(tree, GRIP)

    tree["b"] = Text("x/b")

    assert list(spec.input) == ["a"]


def test_roles_are_grouped_by_kind_in_declaration_order():
    assert TAGS.observation_roles == adapt.ObservationRoles(
        (CAM,), (ROT, "x/a"), (adapt.INSTRUCTION,)
    )


def nested(depth):
    return Text("x/a") if depth == 0 else {"k": nested(depth - 1)}


REFUSED = {
    "size or height": lambda: Image(CAM, height=2, size=2),
    "not both": lambda: Image(CAM, crop=0.5, crop_area=0.5),
    r"in \(0, 1\]": lambda: Image(CAM, crop=float("nan")),
    "jpeg_quality from": lambda: Image(CAM, jpeg_quality=101),
    "render size": lambda: Image(CAM, render=(4, 4097)),
    "stride or offsets": lambda: Image(CAM, stride=1, offsets=[0]),
    "stride of at least": lambda: Image(CAM, stride=0),
    "fill only with": lambda: Image(CAM, fill=1),
    "for normalize": lambda: Image(CAM, normalize=(1, 0)),
    "takes index": lambda: State("x/a", dim=1, index=0),
    "needs source": lambda: State("x/a", source="dream"),
    "never use its fill": lambda: State("x/a", fill=1),
    "built-in encoding": lambda: State(ROT, post_rotate=Rotation.from_matrix(np.eye(3))),
    "raw action": lambda: State("x/a", source="action", scale=2),
    "not a Constant": lambda: Concat(Constant()),
    "on the Concat": lambda: Concat(State("x/a", pad_to=3)),
    "dim of at least": lambda: Actuator("x/a"),
    "only dim and fill": lambda: Actuator(dim=1, binary=True),
    "pass optional": lambda: Actuator("x/a", 1, fill=1),
    "one number for fill": lambda: Actuator(dim=2, fill=[1, 2]),
    "range to clip": lambda: Actuator("x/a", 1, clip=True),
    "its encoding 6": lambda: Actuator("x/a", 3, CustomEncoding("rot6d", abs)),
    "at least one Field": Split,
    "at least one Actuator": Action,
    "declared twice": lambda: EnvTags((StateTag("x/a"), Split(Field("x/a", 1))), GRIP),
    "must not repeat": lambda: StateTag("x/a", labels=["p", "p"]),
    "2 labels but dim=3": lambda: Field("x/a", 3, labels=["p", "q"]),
    "not empty": lambda: State("x/a", scale=[]),
    "only names": lambda: State(ROT, ["rot6d", CustomEncoding("rot6d", abs)]),
    "exactly one": Custom,
    "base must be": lambda: CustomEncoding("rot9d", abs),
    "both callables": lambda: CustomEncoding("rot6d", abs, "m:f"),
    "first cross the second": lambda: Rotation.from_matrix(np.diag([1, 1, -1])),
    "deeper than 32": lambda: ModelSpec(nested(33), GRIP),
}


@pytest.mark.parametrize("fragment", REFUSED)
def test_a_constructor_refuses_what_cannot_be_meant(fragment):
    with pytest.raises(ValueError, match=fragment):
        REFUSED[fragment]()


@pytest.mark.parametrize(
    "make",
    [lambda: ModelSpec([Text("x/a")], GRIP), lambda: Concat(3), lambda: EnvTags(Image(CAM), GRIP)],
)
def test_a_node_of_the_wrong_type_is_a_type_error(make):
    with pytest.raises(TypeError):
        make()


MALFORMED = {
    "height must be": Image(CAM, height=-1),
    "stack must be": Image(CAM, stack=10**12, stride=1),
    "fill must be an integer": Image(CAM, optional=True, fill=256),
    "layout must be": Image(CAM, layout="whc"),
    "fit must be": Image(CAM, fit=[]),
    "role must be": Concat("sensor/a"),
    "scale must be": State("x/a", scale=float("inf")),
    "range must be": State("x/a", range=(1, 0)),
    "one -1": State("x/a", reshape=(-1, -1)),
    "true Rotation": State(ROT, "rot6d", post_rotate=Rotation(encoding="rot6d", value=[1] * 6)),
    "key 'type'": {"type": Text("x/a")},
}


@pytest.mark.parametrize("fragment", MALFORMED)
def test_a_malformed_leaf_is_neither_written_nor_resolved(fragment):
    spec = ModelSpec(MALFORMED[fragment], GRIP)

    with pytest.raises(ValueError, match=fragment):
        spec.to_dict()
    with pytest.raises(adapt.AdapterResolutionError, match=fragment):
        adapt.resolve(TAGS, None, None, spec)


def test_custom_code_can_be_named_in_json_but_not_written_to_it():
    data = {"input": {"type": "custom", "transform": "m:f"}, "output": TAGS.to_dict()["action"]}

    spec = ModelSpec.from_dict(data)

    assert spec.input == Custom(entrypoint="m:f")
    with pytest.raises(ValueError, match="no JSON form"):
        spec.to_json()


def test_unknown_keys_are_errors_unless_marked_as_private():
    data = TAGS.to_dict()
    data["observation"]["cam"]["x-note"] = 1
    assert EnvTags.from_dict(data) == TAGS

    data["observation"]["cam"]["colour"] = 1
    with pytest.raises(ValueError, match=r"'cam' has unknown keys \['colour'\]"):
        EnvTags.from_dict(data)


def test_metadata_may_lack_tags_but_may_not_hold_them_as_text():
    assert EnvTags.from_metadata({}) is None
    with pytest.raises(adapt.AdapterResolutionError, match="must be a mapping"):
        EnvTags.from_metadata({adapt.ENV_METADATA_KEY: TAGS.to_json()})


def test_endless_nesting_is_a_value_error():
    with pytest.raises(ValueError, match="malformed"):
        EnvTags.from_json('{"observation": ' + "[" * 100_000)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


JUNK = [None, True, -1, 0, 2.5, 10**400, float("nan"), "", "x", [], [[]], [1], {}, {"type": []}]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([TAGS, SPEC]), st.integers(0, 999), st.sampled_from(JUNK))
def test_damaged_json_is_refused_or_read_as_something_that_can_be_written(document, where, junk):
    data = document.to_dict()
    spots = list(places(data))
    node, key = spots[where % len(spots)]
    node[key] = junk

    try:
        read = type(document).from_dict(data)
    except ValueError:
        return
    assert isinstance(hash(read), int)
    assert type(document).from_json(read.to_json()).to_dict() == read.to_dict()


def test_importing_adapters_loads_no_image_codec():
    code = "import sys, rlmesh.adapters; print({'PIL', 'scipy'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
