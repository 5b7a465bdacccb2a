"""Meta-World's door-open with its scripted expert. Meta-World ignores seeds; trials pick goals."""

import warnings

import gymnasium as gym
import metaworld
from metaworld.policies import ENV_POLICY_MAP

import rlmesh

TASK = "door-open-v3"


class TrialPicksGoal(gym.Wrapper):
    def __init__(self, env, goals):
        env.set_task(goals[0])
        super().__init__(env)
        self.goals = goals

    def reset(self, *, seed=None, options=None):
        self.unwrapped.set_task(self.goals[rlmesh.trial_index(options) or 0])
        return self.env.reset()


class DoorOpen(rlmesh.EnvFactory):
    reset_options = ("trial_index",)

    def make(self):
        suite = metaworld.MT1(TASK, seed=0)
        return TrialPicksGoal(suite.train_classes[TASK](), suite.train_tasks)


def policy(observation, expert=ENV_POLICY_MAP[TASK]()):  # noqa: B008
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns that its own gains are high
        return expert.get_action(observation)
