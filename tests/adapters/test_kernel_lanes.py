"""Stacks, batches and forks, and who owns which memory."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from adapter_rig import GRIP, box, noise, observing, pixels, viewing
from gymnasium import spaces

import rlmesh.adapters as adapt
from rlmesh.adapters import Adapter

TAGS = {
    "cam": adapt.ImageTag(adapt.IMAGE_PRIMARY),
    "q": adapt.StateTag(adapt.JOINT_POS),
    "task": adapt.TextTag(adapt.INSTRUCTION),
}
SPACE = spaces.Dict(cam=pixels(96, 96, 3), q=box(2), task=spaces.Text(9))
INPUTS = {
    "raw": adapt.Image(adapt.IMAGE_PRIMARY),
    "stack": adapt.Image(adapt.IMAGE_PRIMARY, size=48, stack=3, layout="chw", dtype="float32"),
    "state": adapt.Concat(adapt.JOINT_POS, adapt.Previous(adapt.ACTION_GRIPPER)),
    "more": (adapt.State(adapt.JOINT_POS, container="list"), adapt.Text(adapt.INSTRUCTION)),
    "own": adapt.Custom(lambda obs: obs["q"]),
}


def observation(seed):
    return {"cam": noise(96, 96, 3, seed=seed), "q": np.float32([seed, 1]), "task": f"t{seed}"}


def level(value):
    return np.full((1, 1, 1), value, np.uint8)


def play(adapter, seeds):
    payloads = []
    for seed in seeds:
        payloads.append(adapter.transform_obs(observation(seed)))
        adapter.transform_action([seed])
    return payloads


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"stack": 3}, [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5]]),
        ({"stack": 2, "stride": 3}, [[1, 1], [1, 2], [1, 3], [1, 4], [2, 5]]),
        (
            {"stack": 3, "offsets": (-3, -1, 0), "stack_pad": "black"},
            [[0, 0, 1], [0, 1, 2], [0, 2, 3], [1, 3, 4], [2, 4, 5]],
        ),
    ],
)
def test_a_stack_holds_the_steps_asked_for_and_starts_again_on_reset(options, want):
    adapter = viewing((1, 1, 1), **options)

    for _ in range(2):
        assert [adapter.transform_obs(level(t)).ravel().tolist() for t in range(1, 6)] == want
        adapter.reset()


def test_observed_steps_enter_the_stack():
    adapter = viewing((1, 1, 1), stack=2)

    adapter.transform_obs(level(0))
    for t in (1, 2, 3):
        adapter.observe(level(t))

    assert adapter.transform_obs(level(4)).ravel().tolist() == [3, 4]


def test_a_step_that_fails_leaves_the_stack_as_it_was():
    adapter = viewing((1, 1, 1), stack=2, dtype="int8")
    adapter.transform_obs(level(1))

    for bad in (level(200), np.zeros((2, 1, 1), np.uint8)):
        with pytest.raises(ValueError, match="<root>"):
            adapter.transform_obs(bad)

    assert adapter.transform_obs(level(2)).ravel().tolist() == [1, 2]


def test_a_batch_equals_its_lanes_stepped_alone():
    adapter = observing(TAGS, SPACE, INPUTS)
    lanes, alone = [adapter.fork() for _ in range(3)], [adapter.fork() for _ in range(3)]

    for step in range(5):
        if step == 3:
            lanes[1].reset()
            alone[1].reset()
        seeds = [10 * lane + step for lane in range(3)]
        batch = Adapter.transform_obs_batch(lanes, [observation(seed) for seed in seeds])
        actions = Adapter.transform_action_batch(lanes, np.array(seeds)[:, None])
        singles = [play(lane, [seed])[0] for lane, seed in zip(alone, seeds, strict=True)]

        for key in ("raw", "stack", "state"):
            want = np.stack([single[key] for single in singles])
            np.testing.assert_array_equal(batch[key], want, strict=True)
        assert batch["more"] == [[single["more"][i] for single in singles] for i in range(2)]
        np.testing.assert_equal(batch["own"], [single["own"] for single in singles])
        np.testing.assert_array_equal(actions, np.float32(seeds)[:, None], strict=True)


def test_a_batch_refuses_lanes_that_do_not_belong_together():
    adapter, other = observing(TAGS, SPACE, INPUTS), observing(TAGS, SPACE, INPUTS)

    for lanes in ([], [adapter, adapter], [adapter, other]):
        with pytest.raises(ValueError, match="distinct forks"):
            Adapter.transform_obs_batch(lanes, [observation(0)] * len(lanes))
    lanes = [adapter, adapter.fork()]
    with pytest.raises(ValueError, match="1 observations for 2 lanes"):
        Adapter.transform_obs_batch(lanes, [observation(0)])
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 2\)"):
        Adapter.transform_action_batch(lanes, np.zeros((1, 2)))
    with pytest.raises(ValueError, match="NaN at element 0 of lane 1"):
        Adapter.transform_action_batch(lanes, [[0], [np.nan]])
    with pytest.raises(ValueError, match=r"no text in lanes \[1\]"):
        Adapter.transform_obs_batch(lanes, [observation(0), {"cam": noise(96, 96, 3), "q": [0, 0]}])


def test_forks_on_threads_do_not_disturb_each_other():
    adapter = observing(TAGS, SPACE, INPUTS)
    episodes = [range(start, start + 30) for start in (0, 100, 200, 300)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seeds: play(adapter.fork(), seeds), episodes))

    np.testing.assert_equal(together, [play(adapter.fork(), seeds) for seeds in episodes])


def test_a_payload_shares_no_memory_with_the_observation_and_is_writable():
    obs = observation(1)

    payload = observing(TAGS, SPACE, INPUTS).transform_obs(obs)

    for array in (payload[key] for key in ("raw", "stack", "state", "own")):
        assert array.flags.writeable
        assert not any(np.shares_memory(array, obs[key]) for key in ("cam", "q"))


def test_a_policy_that_overwrites_its_payload_does_not_change_the_next():
    adapter, untouched = observing(TAGS, SPACE, INPUTS), observing(TAGS, SPACE, INPUTS)

    play(adapter, [1])[0]["stack"][:] = 0

    np.testing.assert_equal(play(adapter, [2])[0], play(untouched, [1, 2])[1])


@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[5:9].T, memoryview])
def test_any_hold_on_a_result_keeps_it_from_being_reused(hold):
    adapter = viewing((96, 96, 3))
    held = hold(adapter.transform_obs(noise(96, 96, 3)))

    for seed in range(1, 12):
        adapter.transform_obs(noise(96, 96, 3, seed=seed))
    del adapter
    gc.collect()

    np.testing.assert_array_equal(held, hold(noise(96, 96, 3)))


def test_a_result_that_was_let_go_lends_its_memory_to_the_next():
    adapter, frame = viewing((96, 96, 3)), noise(96, 96, 3)

    assert len({adapter.transform_obs(frame).ctypes.data for _ in range(5)}) == 1


def test_an_action_is_a_new_array_and_its_input_is_left_alone():
    adapter, raw = observing(TAGS, SPACE, INPUTS, GRIP), np.float32([0.5])
    adapter.transform_obs(observation(0))

    action = adapter.transform_action(raw)
    raw[0], action[0] = 7, 8

    assert raw[0] == 7
    assert adapter.transform_obs(observation(0))["state"][2] == 0.5


def test_memory_is_flat_over_many_steps_lanes_and_errors():
    adapter, obs = observing(TAGS, SPACE, INPUTS), observation(0)

    def work(rounds):
        for index in range(rounds):
            lanes = [adapter.fork() for _ in range(1 + index % 3)]
            Adapter.transform_obs_batch(lanes, [obs] * len(lanes))
            adapter.transform_obs(obs)
            adapter.transform_action([0.0])
            with pytest.raises(ValueError, match="missing"):
                adapter.transform_obs({"cam": obs["cam"]})
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = work(300)
        assert work(3000) - before < 3000 * 8  # less than the smallest object for each round
    finally:
        tracemalloc.stop()
