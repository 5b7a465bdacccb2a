"""Episodes an hour for whole commands on two cores, beside the official loops and `lerobot-eval`.

    python benchmarks/end_to_end/race.py [ROW ...] [--episodes N] [--tasks N] [--steps N]

Linux only. Its first use installs LeRobot and torch, about 7 GB, and needs a Python 3.12.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[2] / "tests/benchmarks"))

import installation
import numpy as np
from assets import libero_assets
from rows import PROCESSES, ROWS
from sides import HERE, Setting, race, sides_of

from rlmesh._envs.rendering.choice import find_renderer
from rlmesh.launchers._local import thread_limits


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = {row.name: row for row in ROWS}
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(known)}")
    parser.add_argument("--episodes", type=int, help="for each task")
    parser.add_argument("--tasks", type=int, choices=range(2, 11), help="of LIBERO")
    parser.add_argument("--steps", type=int, help="a lower cap than the official one, for a trial")
    parser.add_argument("--prepare", action="store_true", help="install and warm up, and no more")
    given, rows = parser.parse_args(), []
    for name in given.rows or known:
        if not (row := known.get(name)):
            parser.error(f"there is no row {name!r}; choose from {', '.join(known)}")
        row = dataclasses.replace(
            row,
            episodes=row.episodes if given.episodes is None else given.episodes,
            tasks=row.tasks if row.tasks == 1 else given.tasks or row.tasks,
            cap=row.cap if given.steps is None else min(given.steps, row.cap),
        )
        if min(row.episodes, row.cap) < 1 or (row.tasks if row.tasks > 1 else row.episodes) % 2:
            parser.error(f"{name} needs work that two processes can share evenly")
        rows.append(row)
    return rows, given.prepare


def warm_up(row, setting):
    """Play a step on each side, once for each build, to fill the caches of Numba and Mesa."""
    if not (mark := Path(setting.python.package_folder).parent / f"warm-{row.name}").exists():
        print(f"Warming up {row.name}", file=sys.stderr)
        short = dataclasses.replace(row, cap=1, episodes=min(row.episodes, PROCESSES))
        for side in sides_of(row).values():
            race(side, dataclasses.replace(short, tasks=min(row.tasks, PROCESSES)), setting)
        mark.touch()


def differences(row, outcome, reference):
    """What shows that a side did other work than the official loop."""
    if len(outcome.episodes) != row.tasks * row.episodes:
        return [f"{len(outcome.episodes)} episodes"]
    found = [] if outcome.calls == reference.calls else ["other inputs or actions"]
    # lerobot-eval keeps rewards in single precision.
    if not np.allclose(outcome.episodes, reference.episodes, rtol=1e-6, atol=1e-9):
        found.append("other steps or rewards")
    return found


def report(row, outcomes):
    """Print a row's lines of the table, and return whether its sides did the same work."""
    reference, same = outcomes["official loop"], True
    policy = "ACT" if row.checkpoint else "formula"
    played = f"`{row.benchmark}`, {policy}, horizon {row.horizon}"
    size = f"{row.tasks} x {row.episodes}, cap {row.cap}"
    for name, outcome in outcomes.items():
        found = differences(row, outcome, reference)
        steps, reward = np.sum(outcome.episodes, axis=0)
        cells = (
            f"{played} | {size} | {name}",
            f"{len(outcome.episodes) * 3600 / outcome.seconds:,.0f}",
            f"{reference.seconds / outcome.seconds:.2f}x",
            f"{outcome.seconds:.1f} | {outcome.start_up:.1f}",
            f"{outcome.in_model / PROCESSES / outcome.seconds:.0%}",
            f"{steps:,.0f} | {len(outcome.calls):,} | {reward:.6g}",
            f"NO: {', '.join(found)}" if found else "yes",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        played, size, same = "", "", same and not found
    return same


def main():
    rows, only_prepare = parse_arguments()
    os.environ |= {"RLMESH_CACHE_DIR": str(installation.OWN_CACHE), "HF_HUB_OFFLINE": "1"}
    if any(row.tasks > 1 for row in rows):
        os.environ["LIBERO_ASSETS"] = str(libero_assets())
    python = installation.policy_interpreter()
    built = {row: installation.simulator_packages(python, row.benchmark) for row in rows}

    renderer = find_renderer(0, screen_first=False)
    os.environ |= renderer.variables() | thread_limits({}, 1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:PROCESSES])
    with tempfile.TemporaryDirectory() as folder:
        saving = [python.executable, HERE / "checkpoints.py", folder]
        subprocess.run(saving, env=python.variables(os.environ), check=True, stdout=sys.stderr)
        settings = {row: Setting(python, built[row][0], Path(folder)) for row in rows}
        for row in rows:
            warm_up(row, settings[row])
        if only_prepare:
            return
        builds = ", ".join(f"{row.name} {seconds:.0f} s" for row, (_, seconds) in built.items())
        print(
            f"MuJoCo draws with {renderer.backend}, on {renderer.name}. LeRobot is at "
            f"{installation.LEROBOT}. Each side has {PROCESSES} cores, a copy of the policy on the "
            "CPU for each, one thread to a library, and no videos. Environments were built "
            f"beforehand, which took rlmesh this long: {builds}.\n\n"
            "| benchmark | tasks x episodes | side | episodes an hour | speed | seconds | "
            "start-up s | in model | steps | model calls | reward | same work |\n"
            f"|---|---|---|{'--:|' * 8}---|",
            flush=True,
        )
        same = [
            report(row, {name: race(side, row, setting) for name, side in sides_of(row).items()})
            for row, setting in settings.items()
        ]
    print(
        "\nStart-up lasts until the policy's first call, and is part of the seconds. The same work "
        "means that every call of the policy had the official loop's inputs and actions, bit for "
        "bit, and that every episode had its steps and reward."
    )
    if not all(same):
        sys.exit("The sides did not all do the same work, so their times cannot be compared.")


if __name__ == "__main__":
    main()
