"""The tracing policy as a model, which notes what it sees in a file that outlasts a kill."""

import json

import tracing

import rlmesh


class Traced(rlmesh.Model):
    spec = rlmesh.NO_ADAPTER

    def load(self, kind: str, log: str, keys: list | None = None):
        self.kind, self.log, self.keys = kind, log, keys

    def predict(self, observation, context):
        seen, action = tracing.act(self.kind, observation, self.keys)
        with open(self.log, "a") as file:
            print(json.dumps([context["episode_seed"], context["predict_index"], seen]), file=file)
        return action


def traces_in(log):
    """The digests of each episode, in order of seed. One that was replayed must have agreed."""
    episodes = {}
    for seed, step, seen in map(json.loads, log.read_text().splitlines()):
        assert episodes.setdefault(seed, {}).setdefault(step, seen) == seen
    return [list(episodes[seed].values()) for seed in sorted(episodes)]
