"""The tracing policy as a model, which notes what it sees in a file that outlasts a kill."""

import json
import os

import tracing

import rlmesh


class Traced(rlmesh.Model):
    spec = rlmesh.NO_ADAPTER

    def load(self, kind: str, keys: list | None = None):
        self.kind, self.keys = kind, keys

    def predict(self, observation, context):
        seen, action = tracing.act(self.kind, observation, self.keys)
        # If a parameter named the file, the model would count as changed whenever that grew.
        with open(os.environ["TRACE_LOG"], "a") as file:
            print(json.dumps([context["episode_seed"], context["predict_index"], seen]), file=file)
        return action


def traces_in(log):
    """The digests of each episode, in order of seed. One that was replayed must have agreed."""
    episodes = {}
    for seed, step, seen in map(json.loads, log.read_text().splitlines()):
        assert episodes.setdefault(seed, {}).setdefault(step, seen) == seen
    return [list(episodes[seed].values()) for seed in sorted(episodes)]
