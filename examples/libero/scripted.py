"""Solves LIBERO's first spatial task from the objects' true poses, and stays still in any other.

rlmesh run examples/libero/scripted.py libero-spatial/0
"""

import numpy as np

import rlmesh

TASK = "pick up the black bowl between the plate and the ramekin and place it on the plate"
OPEN, CLOSED = -1, 1
RIM = np.array([0, 0.048, 0])  # the bowl is too wide to grasp, so the fingers take its rim
METRES_PER_UNIT = 0.05  # how far an action of 1 moves the controller's target


def waypoints(bowl, plate):
    """Each is where the hand goes, its grip, and the steps that it takes."""
    return [
        (bowl + RIM + [0, 0, 0.12], OPEN, 30),
        (bowl + RIM + [0, 0, 0.025], OPEN, 16),
        (bowl + RIM + [0, 0, 0.025], CLOSED, 10),
        (bowl + RIM + [0, 0, 0.12], CLOSED, 12),
        (plate + RIM + [0, 0, 0.12], CLOSED, 24),
        (plate + RIM + [0, 0, 0.035], CLOSED, 16),
        (plate + RIM + [0, 0, 0.035], OPEN, 10),
        (plate + RIM + [0, 0, 0.12], OPEN, 10),
    ]


class Scripted(rlmesh.Model):
    spec = rlmesh.NO_ADAPTER  # it reads LIBERO's own keys

    def predict(self, observation, context):
        state = context["state"]
        if not state:
            state["plan"] = []
            if observation["instruction"] == TASK:
                stops = waypoints(observation["akita_black_bowl_1_pos"], observation["plate_1_pos"])
                state["plan"] = [
                    (place, grip) for place, grip, steps in stops for _ in range(steps)
                ]
        hand = observation["robot0_eef_pos"]
        place, grip = state["plan"].pop(0) if state["plan"] else (hand, OPEN)
        move = np.clip((place - hand) / METRES_PER_UNIT, -1, 1)
        return np.float32([*move, 0, 0, 0, grip])
