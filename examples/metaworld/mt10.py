"""Meta-World MT10: ten tasks, each with 50 goals. Needs `pip install metaworld mujoco==3.3.0`."""

import rlmesh
from rlmesh.bench.metaworld import TASKS, MetaWorld


class MT10(rlmesh.EnvFactory):
    @classmethod
    def enumerate_variants(cls):
        return [rlmesh.Variant(task, {"task": task}) for task in TASKS]

    def make(self, task="reach-v3", render_mode=None):
        return MetaWorld(task, render_mode=render_mode)  # trial i is goal i
