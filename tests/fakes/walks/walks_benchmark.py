"""A small benchmark with two conventions and three tasks, as another package would declare it."""

import dataclasses

from crew import Walk

from rlmesh.bench import Protocol

GOALS = {"near": -1.0, "level": 0.0, "far": 1.0}


class Task(Walk):
    def __init__(self, goal, pause=0.0):
        super().__init__(goal, pause)
        self.config, self.furthest = {"goal": goal, "pause": pause}, 0.0

    def reset(self, *, seed=None, options=None):
        self.furthest = 0.0
        return super().reset(seed=seed)

    def step(self, action):
        result = super().step(action)
        self.furthest = max(self.furthest, float(self.place[0]))
        return result


def make_env(task, config=None, **overrides):
    return Task(**{"goal": GOALS[task]} | overrides)


def furthest(env):
    return env.furthest


WALKS = Protocol(
    "walks",
    1,
    episodes=6,
    seed_base=100,
    description="Walks past a goal",
    convention="short",
    max_episode_steps={"near": 4, "level": 5, "far": 6},
    make_env=make_env,
    official_config={task: {"goal": goal, "pause": 0.0} for task, goal in GOALS.items()},
    success="any",
    stop_on_success=True,
    columns={"furthest": furthest},
)
LONG = dataclasses.replace(
    WALKS, name="walks@long", convention="long", episodes=3, seed_base=7, max_episode_steps=None
)
