"""The policies that the official loop and rlmesh both play. Their inputs have LeRobot's keys."""

import functools

import numpy as np
from notes import noting_calls


@functools.cache
def noted_act():
    """LeRobot's ACT, which from now on notes its calls in this process."""
    from lerobot.policies.act.modeling_act import ACTPolicy

    ACTPolicy.predict_action_chunk = noting_calls(ACTPolicy.predict_action_chunk)
    return ACTPolicy


class Act:
    """A checkpoint, loaded and fed by LeRobot's own code."""

    def __init__(self, folder):
        from lerobot.envs import prepare_canonical_observation
        from lerobot.policies import make_pre_post_processors

        self.to_tensors = prepare_canonical_observation
        self.policy = noted_act().from_pretrained(folder)
        self.before, self.after = make_pre_post_processors(self.policy.config, folder)

    def chunk(self, inputs):
        batch = self.to_tensors({key: np.array(value)[None] for key, value in inputs.items()})
        return self.after(self.policy.predict_action_chunk(self.before(batch)))[0].numpy()


class Formula:
    """Small moves of LIBERO's arm that depend on every input, and take almost no time."""

    def __init__(self, horizon):
        self.phases = np.arange(horizon * 7).reshape(horizon, 7)

    @noting_calls
    def chunk(self, inputs):
        total = sum(float(inputs[key].sum(dtype=np.float64)) for key in sorted(inputs))
        return np.float32(0.2 * np.sin(total + self.phases))


def policy_for(row, checkpoints):
    return Act(f"{checkpoints}/{row.checkpoint}") if row.checkpoint else Formula(row.horizon)
