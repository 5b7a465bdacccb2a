"""ALOHA and PushT by name, against plain loops over their Gymnasium ids."""

import json

import numpy as np
import plain_loops
import pytest
from environments import call_meanwhile
from traced import Traced, traces_in

import rlmesh
import rlmesh.adapters as adapt

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize(
    ("name", "gym_id", "steps", "workers"),
    [
        ("aloha-transfer-cube", "gym_aloha:gym_aloha/AlohaTransferCube-v0", 3, 1),
        ("aloha-insertion", "gym_aloha:gym_aloha/AlohaInsertion-v0", 3, 2),
        ("pusht", "gym_pusht:gym_pusht/PushT-v0", 300, 2),
    ],
    ids=["cube", "insertion", "pusht"],
)
def test_episodes_and_greatest_rewards_are_the_official_ones(
    name, gym_id, steps, workers, tmp_path, monkeypatch
):
    kind = name.partition("-")[0]
    official = call_meanwhile(name, plain_loops.lerobot_gym, kind, gym_id, 3, steps)
    model = Traced.from_config(kind=kind)
    monkeypatch.setenv("TRACE_LOG", str(tmp_path / "log"))

    result = rlmesh.run(model, name, episodes=3, max_episode_steps=steps, workers=workers)

    traces, rewards = official.result()
    assert traces_in(tmp_path / "log") == traces
    assert [one.extras["max_reward"] for one in result.episodes] == pytest.approx(rewards)
    assert result.mean_extras["max_reward"] == pytest.approx(np.mean(rewards))
    assert (result.success_rate, result.advisories) == (0, ())


class Still(rlmesh.Model):
    spec = adapt.ModelSpec(
        input={"place": adapt.State("x/agent_pos"), "frame": adapt.Image(adapt.IMAGE_PRIMARY)},
        output=adapt.Action(adapt.Actuator("x/agent_target", 2)),
    )

    def predict(self, observation):
        return observation["place"]


def test_a_full_run_of_pusht_gets_a_record(tmp_path, cli):
    rlmesh.run_suite(Still, "pusht", workers=2, out=tmp_path)

    summary = json.loads((tmp_path / "record.json").read_text())
    assert [(row["seed"], row["length"]) for row in summary["episode_records"]] == [
        (1000 + i, 300) for i in range(50)
    ]
    assert "of 50 episodes" in cli("bench", "verify", "record.json").stdout


def test_an_episode_may_go_on_beyond_the_official_cap():
    result = rlmesh.run(Still, "pusht", episodes=1, max_episode_steps=310)

    assert result.episodes[0].steps == 310
