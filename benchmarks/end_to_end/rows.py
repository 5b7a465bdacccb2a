"""What each row of the race plays, and how its episodes are shared between two processes."""

from dataclasses import dataclass

FIRST_SEED = 1000
PROCESSES = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """A benchmark and a policy, at a size that is the same for every side."""

    name: str
    benchmark: str
    horizon: int
    cap: int
    episodes: int
    """For each task."""
    tasks: int = 1
    """How many of the benchmark's tasks are played, from the first."""
    checkpoint: str | None = None
    """The name of its ACT. Without one, the policy is a formula."""

    def share(self, process):
        """The tasks and episodes of one process. LIBERO's scripts can only be split by task."""
        if self.tasks > 1:
            return range(process, self.tasks, PROCESSES), range(self.episodes)
        start, stop = (self.episodes * edge // PROCESSES for edge in (process, process + 1))
        return range(1), range(start, stop)


ROWS = (
    Row(
        name="libero",
        benchmark="libero-spatial@lerobot",
        checkpoint="libero",
        horizon=10,
        cap=280,
        tasks=2,
        episodes=1,
    ),
    Row(
        name="libero-formula",
        benchmark="libero-spatial@openpi",
        horizon=5,
        cap=220,
        tasks=2,
        episodes=1,
    ),
    Row(
        name="aloha",
        benchmark="aloha-transfer-cube",
        checkpoint="aloha",
        horizon=100,
        cap=400,
        episodes=2,
    ),
    Row(name="pusht", benchmark="pusht", checkpoint="pusht", horizon=8, cap=300, episodes=20),
)
