"""State inputs, text, custom code and the shape of the payload."""

import numpy as np
import pytest
from adapter_rig import box, observing
from gymnasium import spaces

import rlmesh.adapters as adapt
from rlmesh.adapters import (
    Action,
    Actuator,
    AdapterResolutionError,
    Concat,
    Constant,
    Custom,
    CustomEncoding,
    Field,
    Previous,
    Split,
    State,
    StateTag,
    Text,
    TextTag,
)

Q, ROT, TASK = adapt.JOINT_POS, adapt.EEF_ROT, adapt.INSTRUCTION
TAGS = {
    "q": StateTag(Q, labels=["a", "b", "c"], frame="world"),
    "flat": Split(Field(dim=1), Field(ROT, 4, "quat_xyzw"), Field("x/down", 3, "gravity_xyz")),
    "stuck": StateTag("x/stuck", range=(1, 1)),
    "task": TextTag(TASK),
}
SPACE = spaces.Dict(q=box(3, low=0, high=4), flat=box(2, 4), stuck=box(1), task=spaces.Text(9))
OBS = {"q": np.float32([1, 2, 3]), "flat": [[9, 0, 0, 0], [1, 0, 0, -1]], "task": "lift"}
OUTPUT = Action(Actuator("x/skip", 1), Actuator("x/arm", 2, scale=10, labels=["a", "b"]))
ROLLED = CustomEncoding("quat_xyzw", lambda v: np.roll(v, 1), lambda v: np.roll(v, -1), "rolled")


def adapter_for(inputs, **options):
    return observing(TAGS, SPACE, inputs, OUTPUT, **options)


@pytest.mark.parametrize(
    ("leaf", "want"),
    [
        (State(Q, labels=["c", "a", "b"]), [3, 1, 2]),
        (State(Q, dim=2), [1, 2]),
        (State(Q, index=2), [3]),
        (State(Q, range=(-1, 1)), [-0.5, 0, 0.5]),
        (State(Q, range=(0, 8), scale=(1, 2, 3), offset=1), [3, 9, 19]),
        (State(Q, clip=(1.5, 2.5), pad_to=4, reshape=(2, -1)), [[1.5, 2], [2.5, 0]]),
        (State(Q, index=0, reshape=()), 1),
        (State(ROT, ["euler_xyz", "quat_xyzw"]), [0, 0, 0, 1]),
        (State(ROT, ["later", "rot6d"], dim=2), [1, 0]),
        (
            Concat(Constant(dim=2, fill=7), State("x/down", "gravity_xyz"), Q),
            [7, 7, 0, 0, -1, 1, 2, 3],
        ),
        (State("x/gone", dim=2, optional=True, fill=3, scale=(1, 2), offset=1), [4, 7]),
        (Concat(State(Q, index=0), State(ROT, ROLLED, scale=2), pad_to=6), [1, 2, 0, 0, 0, 0]),
    ],
)
def test_a_state_goes_through_its_steps_in_order(leaf, want):
    got = adapter_for(leaf).transform_obs(OBS)

    np.testing.assert_array_equal(got, np.array(want, np.float32), strict=True)


@pytest.mark.parametrize(
    "value",
    [[1, 2, 3], np.array([3.0, 2, 1])[::-1], np.arange(1, 4, dtype=">i2"), np.float16([[1, 2, 3]])],
)
def test_a_state_is_read_from_any_numbers(value):
    assert adapter_for(State(Q)).transform_obs({"q": value}).tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "float16", "float64"])
def test_a_state_is_cast_to_its_dtype_and_a_list_is_of_floats(dtype):
    leaves = State(Q, dtype=dtype), State(Q, dtype=dtype, reshape=(3, 1), container="list")

    array, floats = adapter_for(leaves).transform_obs(OBS)

    np.testing.assert_array_equal(array, np.array([1, 2, 3], dtype), strict=True)
    assert repr(floats) == "[1.0, 2.0, 3.0]"


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int32", 0.5),
        ("uint8", 256),
        ("uint64", -1),
        ("int64", 2.0**63),
        ("bool", 2),
        ("int8", np.nan),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(dtype, value):
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        adapter_for(State(Q, dtype=dtype)).transform_obs({"q": [0, value, 0]})


@pytest.mark.parametrize(
    ("obs", "fragment"),
    [
        ({"p": 1}, r"'q' is missing.*\['p'\]"),
        (np.zeros(3), "'q' is missing"),
        ({"q": [1, 2]}, "must have 3 elements"),
        ({"q": [1, None, 2]}, "must hold numbers"),
        ({"q": ["1", "2", "3"]}, "must hold numbers"),
        ({"q": [[1], [2, 3]]}, "not an array of numbers"),
        ({"q": [1, 2, 3], "task": b"lift"}, "must be a string"),
    ],
)
def test_an_observation_that_is_not_what_was_declared_is_refused(obs, fragment):
    with pytest.raises(ValueError, match=fragment):
        adapter_for((State(Q), Text(TASK))).transform_obs(obs)


UNRESOLVED = {
    "no usable counterpart.*'proprio/joint_pos'": State("x/gone"),
    "its width is known": State("x/gone", optional=True),
    "dim=4.*gives 3": State(Q, dim=4),
    "index=3.*gives 3": State(ROT, "euler_xyz", index=3),
    "the same set": State(Q, labels=["a", "b"], optional=True),
    "2 values for scale": State(Q, scale=(1, 2)),
    "on both sides": State(ROT),
    "unknown encoding": State(ROT, "rot9d"),
    "has no yaw": State("x/down", "rot6d"),
    "needs frame 'tool'": State(Q, frame="tool"),
    "has frame 'moon'": State(ROT, "rot6d", frame="moon"),
    "over its pad_to": State(Q, pad_to=2),
    "do not reshape": State(Q, reshape=(2, -1)),
    "unknown dtype": State(Q, dtype="half"),
    "whose width is 0": State("x/stuck", range=(0, 1)),
    "the limit is": Concat(Q, Constant(dim=2**31)),
    "model's own output": Previous("x/gone"),
    "dim=1, but": State("x/arm", dim=1, source="action"),
    r"drop \['index'\]": State(ROT, ROLLED, index=0),
    "callable from_base": State(ROT, CustomEncoding("rot6d", to_base=abs)),
    "not its own inverse": State(ROT, CustomEncoding("rot6d", np.negative, np.positive)),
    "instruction=": Text("x/hint"),
    "trust_entrypoints=True": Custom(entrypoint="builtins:sorted"),
}


@pytest.mark.parametrize("fragment", UNRESOLVED)
def test_an_input_that_cannot_be_made_fails_at_resolve(fragment):
    with pytest.raises(AdapterResolutionError, match=f"model input 'leaf'.*{fragment}"):
        adapter_for({"leaf": UNRESOLVED[fragment]})


def test_parts_and_provenances_choose_among_leaves_of_one_role():
    tags = (
        StateTag("x/a", part="left_arm", provenance="sensed"),
        StateTag("x/a", part="left_arm", provenance="privileged"),
        StateTag("x/a", part="right_arm"),
    )

    def chosen(**options):
        adapter = observing(tags, spaces.Tuple([spaces.Discrete(3)] * 3), State("x/a", **options))
        return adapter.transform_obs((0, 1, 2)).item()

    assert chosen(part="right_arm") == 2
    assert chosen(part="left_arm", provenance=["estimated", "privileged", "sensed"]) == 1
    with pytest.raises(AdapterResolutionError, match="choose one with part="):
        chosen(optional=True, dim=1)
    with pytest.raises(AdapterResolutionError, match="choose one with provenance="):
        chosen(part="left_arm")


@pytest.mark.parametrize(
    ("leaf", "want"),
    [
        (State(Q, frame="world", range=(0, 1)), []),
        (State(Q, provenance="sensed"), ["caution"]),
        (State(Q, range=(0, 1), scale=2), ["info"]),
        (State(ROT, "rot6d", range=(0, 1)), ["info"]),
        (Concat(*[State("proprio/typo", dim=1, optional=True)] * 2), ["caution", "info"]),
    ],
)
def test_advisories_mark_what_is_assumed_or_made_up(leaf, want):
    assert [note.severity for note in adapter_for(leaf).advisories()] == want


def test_previous_is_the_raw_output_of_the_step_before():
    last = State("x/arm", source="action", fill=0.5, labels=["b", "a"])
    adapter = adapter_for({"a": (last,)})

    for _ in range(2):
        adapter.observe(OBS)
        assert adapter.transform_obs(OBS)["a"][0].tolist() == [0.5, 0.5]
        adapter.transform_action([0, 1, 2])
        adapter.observe(OBS)
        adapter.transform_action([0, 9, 9])
        adapter.transform_action([0, 3, 4])
        assert adapter.transform_obs(OBS)["a"][0].tolist() == [4, 3]
        with pytest.raises(ValueError, match="recorded none"):
            adapter.transform_obs(OBS)
        adapter.reset()
    assert adapter.history_keys() == ("a[0]",)


def test_text_falls_back_on_its_fill_and_otherwise_vanishes():
    adapter = adapter_for(
        {"a": Text(TASK, "list", "idle"), "b": (Text(TASK), State(Q, index=0)), "c": (Text(TASK),)}
    )

    assert adapter.transform_obs(OBS) == {"a": ["lift"], "b": ["lift", 1], "c": ["lift"]}
    assert adapter.transform_obs({"q": OBS["q"]}) == {"a": ["idle"], "b": [{}, 1]}


def test_an_instruction_replaces_every_text_even_one_that_the_env_lacks():
    adapter = adapter_for((Text(TASK), Text("x/hint", "list")), instruction="push")

    assert adapter.transform_obs(OBS) == ["push", ["push"]]
    assert adapter.observation_keys() == frozenset()


def test_a_string_space_of_an_envs_own_counts_as_text():
    class Missions(spaces.Space):
        pass

    assert observing(TextTag(TASK), Missions(), Text(TASK)).transform_obs("go") == "go"


def test_keys_are_sorted_with_custom_ones_last_and_empty_containers_vanish():
    inputs = {
        "z": State(Q),
        "a": Custom(entrypoint="builtins:len"),
        "m": Text(TASK),
        "e": {"t": ()},
    }

    payload = adapter_for(inputs, trust_entrypoints=True).transform_obs(OBS)

    assert (list(payload), payload["a"]) == (["m", "z", "a"], 3)


def test_custom_code_gets_a_mapping_on_each_prediction_only():
    seen = []
    adapter = observing(StateTag(Q), box(1), (Custom(seen.append), Previous(adapt.ACTION_GRIPPER)))

    adapter.observe(5)
    adapter.transform_obs(6)

    assert seen == [{"<obs>": 6}]
    assert adapter.observation_keys() is None


def test_a_custom_encoding_must_keep_its_width():
    adapter = adapter_for(State(ROT, CustomEncoding("rot6d", lambda v: v[:3])))

    with pytest.raises(ValueError, match=r"must return shape \(6,\)"):
        adapter.transform_obs(OBS)
    assert "host-side encodings:" in adapter.describe()


def test_only_the_keys_that_are_read_are_touched():
    class Strict(dict):
        def __getitem__(self, key):
            assert key in adapter.observation_keys()
            return super().__getitem__(key)

    adapter = adapter_for((State(Q), Text(TASK)))

    assert adapter.transform_obs(Strict(OBS))[1] == "lift"
    assert adapter.observation_keys() == {"q", "task"}


def test_bridges_convert_values_on_their_way_in_and_out():
    adapter = adapter_for((Text(TASK), Custom(type)))

    assert adapter.transform_obs_value([OBS], input_bridge=min, custom_bridge=set) == ["lift", set]
    assert adapter.serve_route(tuple)(OBS) == ("lift", tuple)
    assert adapter.transform_action_value("abc", action_bridge=lambda s: [len(s), 0, 0])[0] == 3
