"""What `video="failures"` adds to an episode of LIBERO that succeeds, and that its videos are true.

The policy reads no camera, so that a step is as cheap as it can be. It needs LIBERO's assets.
"""

import runpy
import statistics
import tempfile
import time
from pathlib import Path

import rlmesh
import rlmesh.adapters as adapt

Scripted = runpy.run_path(str(Path(__file__).parents[1] / "examples/libero/scripted.py"))[
    "Scripted"
]
TASK, EPISODES, ROUNDS = "libero-spatial/0", 4, 2


class Blind(Scripted):
    spec = adapt.ModelSpec(
        {
            "instruction": adapt.Text(adapt.INSTRUCTION),
            "robot0_eef_pos": adapt.State(adapt.EEF_POS),
            **{
                f"{name}_pos": adapt.State("x/object_pos", part=name, provenance="privileged")
                for name in ("akita_black_bowl_1", "plate_1")
            },
        },
        rlmesh.bench.get_protocol("libero").tags.action,
    )


class Laps(rlmesh.RunHooks):
    """Times each episode that succeeds, with its reset, but for the first."""

    def __init__(self):
        self.seconds, self.last = [], None

    def on_episode_end(self, result):
        if self.last is not None and result.success:
            self.seconds.append(time.perf_counter() - self.last)
        self.last = time.perf_counter()


def play(**keywords):
    """Give the videos of a run."""
    with tempfile.TemporaryDirectory() as folder:
        rlmesh.run(Blind, TASK, out=folder, progress=False, **keywords)
        return {file.name: file.read_bytes() for file in Path(folder).rglob("*.mp4")}


if __name__ == "__main__":
    laps = {None: Laps(), "failures": Laps()}
    for video, hooks in [*laps.items()] * ROUNDS:
        hooks.last = None
        play(episodes=EPISODES, video=video, hooks=hooks)
    plain, filmed = (statistics.median(hooks.seconds) for hooks in laps.values())
    print(f"A success takes {plain:.2f} s, and {filmed:.2f} s with it: {filmed / plain - 1:+.1%}")
    live, later = (play(episodes=1, max_episode_steps=20, video=v) for v in ("all", "failures"))
    print(f"A failure's {len(later)} videos equal those filmed live: {later == live != {}}")
