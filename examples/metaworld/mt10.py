"""Meta-World MT10: ten tasks, each with 50 goals. Needs `pip install metaworld mujoco==3.3.0`."""

import rlmesh
from rlmesh.bench.metaworld import TASKS, MetaWorld


class MT10(rlmesh.EnvFactory):
    @classmethod
    def enumerate_variants(cls):
        return [rlmesh.Variant(task, {"task": task}) for task in TASKS]

    def make(self, task="reach-v3", render_mode=None, use_one_hot=False):
        # Trial i is the task's goal i in metaworld.MT10(seed=0).
        return MetaWorld(task, render_mode=render_mode, use_one_hot=use_one_hot)
