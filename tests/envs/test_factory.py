"""EnvFactory, parameters and `describe`."""

import json

import numpy as np
import pytest
from rigs import MOVE, TAGS, Camera, Clock, factory_of, spec_of

import rlmesh
import rlmesh.adapters as adapt
from rlmesh import Param, ParamSpec, Variant, Vector
from rlmesh.params import MissingParamError, ParamError, UnknownParamError, validate

SPEC = ParamSpec(
    Param("task", choices=["a", "b"], description="which one"),
    Param("n", int),
    Param("gain", "float"),
    Param("up", Vector(2, unit=True)),
    Param("mode", "enum", choices=[1, "fast"]),
)


class Suite(rlmesh.EnvFactory):
    params, tags = SPEC, TAGS

    def make(self, task, n=1, gain=0.5, up=(0, 1), mode=1, flag: bool = False):
        Suite.last = Camera()
        return Suite.last

    @classmethod
    def enumerate_variants(cls):
        return [Variant("first", {"task": "a"}, id="kept as metadata")]

    @classmethod
    def enumerate_params(cls):
        return {"n": range(2)}


def test_make_publishes_into_a_copy_of_the_metadata():
    env = factory_of(Clock, tags=TAGS, reset_options=("trial_index",))().make()
    assert adapt.EnvTags.from_metadata(env.metadata) == TAGS
    assert env.metadata[rlmesh.ENV_RESET_OPTIONS_KEY] == ["trial_index"]
    assert adapt.ENV_METADATA_KEY not in Clock.metadata


def test_values_take_their_declared_types():
    given = {"task": "b", "n": 2.0, "gain": 1, "up": np.array([0.6, 0.8]), "mode": "fast"}
    checked = validate(SPEC, Suite.make, given)
    assert checked == {"task": "b", "n": 2, "gain": 1.0, "up": (0.6, 0.8), "mode": "fast"}
    assert [type(checked[name]) for name in ("n", "gain")] == [int, float]


@pytest.mark.parametrize(
    "given",
    [
        {"task": "c"},
        {"n": True},
        {"n": 1.5},
        {"n": "1"},
        {"gain": float("inf")},
        {"up": [1, 1]},
        {"up": [1]},
        {"mode": True},
        {"flag": 1},
    ],
)
def test_a_bad_value_is_refused_by_name(given):
    with pytest.raises(ParamError, match=next(iter(given))):
        validate(SPEC, Suite.make, {"task": "a"} | given)


def test_unknown_and_missing_parameters():
    def open_ended(**rest):
        pass

    with pytest.raises(MissingParamError, match="task"):
        rlmesh.run(rlmesh.RANDOM_SAMPLE, Suite)
    with pytest.raises(UnknownParamError, match="tsak"):
        Suite().serve(0, tsak="a")
    with pytest.raises(UnknownParamError):
        validate(ParamSpec(), open_ended, {"x": 1})
    assert validate(ParamSpec(extra="passthrough"), open_ended, {"x": 1}) == {"x": 1}
    with pytest.raises(ValueError, match="duplicate"):
        ParamSpec(Param("a"), Param("a"))


def test_tag_params_select_the_tags():
    blind = adapt.EnvTags({"t": adapt.StateTag("x/time")}, MOVE)
    members = {
        "tags": TAGS,
        "tag_params": ("camera",),
        "params": ParamSpec(Param("camera", bool, choices=[True, False])),
        "tags_for": classmethod(lambda cls, camera: TAGS if camera else blind),
        "make": lambda self, camera=True: Camera(),
    }
    factory = type("Branching", (rlmesh.EnvFactory,), members)()
    assert adapt.EnvTags.from_metadata(factory.make().metadata) == TAGS
    assert adapt.EnvTags.from_metadata(factory.make(False).metadata) == blind

    many = ParamSpec(Param("camera", int, choices=range(9)))
    for fault in (
        {"tags": blind},
        {"params": None},
        {"params": many},
        {"make": lambda s, camera: 0},
    ):
        with pytest.raises(TypeError, match="tag"):
            type("Broken", (rlmesh.EnvFactory,), members | fault)


def test_describing_an_env_builds_and_closes_one():
    described = rlmesh.describe("test_factory:Suite", generated_at="2026-06-01T00:00:00Z")

    assert (described["schema_version"], described["kind"], Suite.last.closes) == (1, "env", 1)
    assert described["target"] == dict.fromkeys(["entrypoint", "qualname"], "test_factory:Suite")
    assert described["env_tags"] == TAGS.to_dict()
    assert described["env_spec"]["action_space"]["details"]["high"] is None
    assert described["params"]["param_spec"]["params"][0] == {
        "name": "task",
        "type": "str",
        "required": True,
        "default": None,
        "choices": ["a", "b"],
        "description": "which one",
    }
    assert described["params"]["signature_tier"] == [
        {"name": "flag", "type": "bool", "required": False, "default": False}
    ]
    assert described["variants"]["catalog"][0]["metadata"] == {"id": "kept as metadata"}
    assert described["variants"]["variations"] == {"n": [0, 1]}
    assert json.loads(rlmesh.describe_json(Suite())) == Suite.describe()


def test_describing_a_model_does_not_load_it():
    class Policy(rlmesh.Model):
        spec = spec_of(t=adapt.State("x/time"))

        def load(self, checkpoint: str):
            raise AssertionError

        def predict_chunk(self, observation):
            return []

    described = Policy.describe()
    assert (described["corners"], described["model_spec"]) == (
        ["predict_chunk"],
        Policy.spec.to_dict(),
    )
    assert described["params"]["signature_tier"][0]["required"]
    assert rlmesh.describe(lambda: Clock(), kind="env")["env_tags"] is None
    with pytest.raises(TypeError, match="kind"):
        rlmesh.describe(lambda: Clock())
