"""Envs that skip frames at random give the bits of their plain loops in all that is left."""

import pytest
import skipping
from environments import call

pytestmark = pytest.mark.timeout(600)


@pytest.mark.usefixtures("assets")
def test_libero_with_a_stove_and_drawers_skips_frames_and_changes_nothing_else():
    assert call("libero", skipping.libero, "libero-goal", 1, 2, 8, False) == []


@pytest.mark.parametrize(
    ("name", "gym_id", "steps"),
    [
        ("aloha-transfer-cube", "gym_aloha:gym_aloha/AlohaTransferCube-v0", 5),
        ("aloha-insertion", "gym_aloha:gym_aloha/AlohaInsertion-v0", 5),
        ("pusht", "gym_pusht:gym_pusht/PushT-v0", 200),
    ],
    ids=["cube", "insertion", "pusht"],
)
def test_lerobots_envs_skip_frames_and_change_nothing_else(name, gym_id, steps):
    assert call(name, skipping.lerobot_gym, name, gym_id, steps) == []


def test_a_wrapped_stock_task_of_robosuite_skips_frames_and_changes_nothing_else():
    assert call("libero", skipping.robosuite_lift, 8, {}) == []


@pytest.mark.usefixtures("assets")
def test_robosuite_wraps_liberos_control_env():
    facts = call("libero", skipping.robosuite_behind_libero)

    assert [fact for fact, holds in facts.items() if not holds] == []
