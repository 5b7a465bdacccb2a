"""Tags on an env, and readers and adapters made from what the env says of itself."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from adapter_rig import GRIP, box, noise, pixels
from gymnasium import spaces

import rlmesh.adapters as adapt
from rlmesh.adapters import (
    AdapterResolutionError,
    EnvTags,
    Field,
    Image,
    ImageTag,
    ModelSpec,
    Split,
    State,
    StateTag,
    Text,
    TextTag,
)

CAM, ROT, TASK = adapt.IMAGE_PRIMARY, adapt.EEF_ROT, adapt.INSTRUCTION
TAGS = EnvTags(
    {"cam": ImageTag(CAM, "chw", True), "rot": StateTag(ROT, "quat_wxyz"), "task": TextTag(TASK)},
    GRIP,
)
OBS = {"cam": noise(3, 4, 6), "rot": np.array([2.0, 0, 0, 0]), "task": "lift"}


class Env:
    metadata = {"render_modes": []}  # noqa: RUF012
    observation_space = spaces.Dict(cam=pixels(3, 4, 6), rot=box(4), task=spaces.Text(9))
    action_space = box(1)


@pytest.fixture
def env():
    return adapt.tag(Env(), TAGS)


def test_tagging_an_env_leaves_its_class_alone(env):
    assert EnvTags.from_metadata(env.metadata) == TAGS
    assert env.metadata["render_modes"] == []
    assert Env.metadata == {"render_modes": []}


def test_tagging_warns_of_each_advisory_and_checks_unless_told_not_to():
    with pytest.warns(UserWarning, match="unregistered role 'proprio/typo'"):
        adapt.tag(Env(), EnvTags({"rot": StateTag("proprio/typo")}, GRIP))
    with pytest.raises(AdapterResolutionError, match="needs an observation_space"):
        adapt.tag(SimpleNamespace(), TAGS)
    assert adapt.tag(SimpleNamespace(), TAGS, validate=False).metadata == TAGS.to_metadata()


MISFITS = {
    r"tag for 'eye'.*\['cam', 'rot', 'task'\]": {"eye": ImageTag(CAM)},
    "needs a Tuple space of 1": (ImageTag(CAM),),
    "needs a Dict space": {"rot": {"w": StateTag("x/w")}},
    r"3-D Box.*Box\(4,\)": {"rot": ImageTag(CAM)},
    "needs a Text space": {"rot": TextTag(TASK)},
    "needs a Box, Discrete": {"task": StateTag("x/a")},
    "add up to 3": {"rot": Split(Field("x/a", 3))},
    "only dim": {"rot": Split(Field(dim=4, range=(0, 1)))},
    "its encoding 'rot6d' has 6": {"rot": StateTag(ROT, "rot6d")},
    "list of labels has 1": {"rot": StateTag("x/a", labels=["w"])},
    "its space has bounds": {"cam": StateTag("x/a", range=(0, 1))},
    "action role": {"rot": StateTag(adapt.ACTION_EEF_ROT)},
}


@pytest.mark.parametrize("fragment", MISFITS)
def test_tags_that_do_not_fit_their_spaces_are_refused(fragment):
    with pytest.raises(AdapterResolutionError, match=fragment):
        adapt.check_tags(EnvTags(MISFITS[fragment], GRIP), Env.observation_space, Env.action_space)


def test_an_untagged_env_resolves_nothing():
    with pytest.raises(AdapterResolutionError, match="env contract carries no adapter tags"):
        adapt.resolve_from_contract(Env(), ModelSpec({}, GRIP))
    with pytest.raises(AdapterResolutionError, match="env contract carries no adapter tags"):
        adapt.resolve_reader(Env(), CAM)


def test_a_tag_from_a_later_release_matters_only_to_a_model_that_wants_it(env):
    env.metadata[adapt.ENV_METADATA_KEY]["observation"]["rot"]["type"] = "pose"

    (note,) = adapt.resolve_from_contract(env, ModelSpec(Text(TASK), GRIP)).advisories()

    assert "unknown type 'pose'" in note.message
    with pytest.raises(AdapterResolutionError, match="upgrade rlmesh"):
        adapt.resolve_from_contract(env, ModelSpec(State(ROT, "rot6d", optional=True), GRIP))


def test_a_role_reads_upright_in_the_envs_own_layout_and_encoding(env):
    reader = adapt.resolve_reader(env, TASK, ROT, CAM)

    values = reader(OBS)

    assert reader.roles == tuple(values) == (TASK, ROT, CAM)
    np.testing.assert_equal(values, {TASK: "lift", ROT: OBS["rot"], CAM: OBS["cam"][:, ::-1, ::-1]})


def test_a_leaf_reads_as_it_declares_whatever_the_action_tags_say(env):
    env.metadata[adapt.ENV_METADATA_KEY]["action"] = "nonsense"

    values = adapt.resolve_reader(env, Image(CAM, 2, 3), State(ROT, "quat_xyzw"))(OBS)

    assert (values[CAM].shape, values[ROT].tolist()) == ((2, 3, 3), [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("items", "error", "fragment"),
    [
        ((), TypeError, "at least one"),
        ((adapt.Concat(ROT),), TypeError, "can read a role"),
        (("x/gone",), AdapterResolutionError, "no usable counterpart.*'image/primary'"),
        ((Image(adapt.IMAGE_WRIST),), AdapterResolutionError, "no usable counterpart"),
        ((CAM, Image(CAM)), AdapterResolutionError, "read twice"),
        ((Image(CAM, stack=2),), AdapterResolutionError, "earlier steps"),
    ],
)
def test_a_reader_refuses_what_it_cannot_read(env, items, error, fragment):
    with pytest.raises(error, match=fragment):
        adapt.resolve_reader(env, *items)


def test_a_plan_is_plain_data_from_which_an_equal_adapter_is_built(env):
    spec = ModelSpec({"i": Image(CAM, 2, 3), "s": State(ROT, "rot6d", dim=2)}, GRIP)
    adapter = adapt.resolve_from_contract(env, spec)

    rebuilt = adapt.Adapter(pickle.loads(pickle.dumps(adapter.plan)))

    assert {rebuilt.plan} == {adapter.plan}
    np.testing.assert_equal(rebuilt.transform_obs(OBS), adapter.transform_obs(OBS))


def test_a_hand_written_adapter_wraps_a_policy():
    class Doubling(adapt.AdapterBase[int]):
        def transform_obs(self, raw_obs):
            return raw_obs * 2

        def transform_action(self, raw_action):
            return -raw_action

    assert Doubling().wrap_predict(lambda payload: payload + 1)(3) == -7
    assert "Doubling" in Doubling().explain()
