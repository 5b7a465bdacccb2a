"""How often a suite's 95% intervals hold the truth, and equal policies are told apart.

    python benchmarks/coverage.py

Every shape is simulated 300 times. The worst of so many noisy figures is worse than the truth, so
the five worst shapes of each row are simulated 5,000 times afresh, and the worst of those is
printed. Its standard error is 0.3 points. The draws are seeded.
"""

import itertools
from collections import Counter
from functools import partial

import numpy as np

from rlmesh.results import intervals, verdicts
from rlmesh.results.matching import Outcomes

TASKS, EPISODES, LEVEL = (2, 3, 10, 50, 90), (1, 2, 3, 10, 50), 0.95
RATES = {
    **{f"all {rate}": partial(np.full, fill_value=rate) for rate in (0.02, 0.2, 0.5, 0.98)},
    "0.02 to 0.98": partial(np.linspace, 0.02, 0.98),
    "0.02 or 0.98": partial(np.resize, [0.02, 0.98]),
}
SHAPES = list(itertools.product(TASKS, EPISODES, RATES))
RIVALS = {"equal": lambda rates: rates, "reversed": np.flip, "weaker": lambda rates: 0.7 * rates}


def sample(values):
    return Counter(values.astype(float).tolist())


def misses_rate(random, rates, episodes):
    low, high = rate_interval(random, rates, episodes)
    return not low <= rates.mean() <= high


def rate_interval(random, rates, episodes):
    won = random.random((len(rates), episodes)) < rates[:, None]
    return intervals.mean_interval(list(map(sample, won)), LEVEL, rates=True)


def relative_width(random, rates, episodes):
    """Against the normal interval of someone who knew every task's rate."""
    error = np.sqrt(np.sum(rates * (1 - rates)) / episodes) / len(rates)
    return np.ptp(rate_interval(random, rates, episodes)) / (2 * 1.96 * error)


def misses_reward(random, rates, episodes):
    rewards = random.normal(rates[:, None], 0.2, (len(rates), episodes))
    low, high = intervals.mean_interval(list(map(sample, rewards)), LEVEL, rates=False)
    return not low <= rates.mean() <= high


def lined_up(a, b, design):
    rows = list(zip(a, b, strict=True))
    if design == "a pair missing" and a.shape[1] > 1:
        rows[0] = a[0, 1:], b[0, 1:]
    paired = design != "unpaired"
    return [Outcomes(sample(x), sample(y), sample(x - y) if paired else None) for x, y in rows]


def errs_on_success(random, rates, episodes, *, design, rival):
    """A verdict where the means are equal, or else an interval that misses their difference."""
    others, (luck, fresh, mix) = RIVALS[rival](rates), random.random((3, len(rates), episodes))
    theirs = fresh if design == "unpaired" else np.where(mix < 0.5, luck, fresh)
    a, b = 1.0 * (luck < rates[:, None]), 1.0 * (theirs < others[:, None])
    (low, high), p_value = verdicts.of_successes(lined_up(a, b, design), LEVEL)
    return not low <= np.mean(rates - others) <= high if rival == "weaker" else p_value < 1 - LEVEL


def errs_on_reward(random, rates, episodes, *, design):
    a, b = random.normal(rates[:, None], 0.2, (2, len(rates), episodes))
    return verdicts.of_rewards(lined_up(a, b, design), LEVEL)[1] < 1 - LEVEL


def mean(trial, shape, times, seed):
    tasks, episodes, rates = shape
    random = np.random.default_rng([seed, SHAPES.index(shape)])
    return np.mean([trial(random, RATES[rates](tasks), episodes) for _ in range(times)])


def worst(trial, shapes):
    suspects = sorted(shapes, key=lambda shape: mean(trial, shape, 300, seed=0))[-5:]
    return max((mean(trial, shape, 5000, seed=1), shape) for shape in suspects)


def rows():
    yield "The success interval misses", misses_rate, SHAPES
    for design in ("paired", "a pair missing", "unpaired"):
        trial = partial(errs_on_success, design=design)
        yield f"Equal policies get a verdict, {design}", partial(trial, rival="equal"), SHAPES
        mixed = [shape for shape in SHAPES if not shape[2].startswith("all")]
        yield "The same, but good at opposite tasks", partial(trial, rival="reversed"), mixed
        yield "The interval misses a real difference", partial(trial, rival="weaker"), SHAPES
    plain = [shape for shape in SHAPES if shape[2] in ("all 0.5", "0.02 to 0.98")]
    enough = [shape for shape in plain if shape[0] * shape[1] >= 6]
    yield "The reward interval misses, from 6 episodes in all", misses_reward, enough
    for design in ("paired", "a pair missing", "unpaired"):
        yield (
            f"Equal rewards get a verdict, {design}",
            partial(errs_on_reward, design=design),
            plain,
        )


if __name__ == "__main__":
    print("| How often | At worst | Tasks | Episodes of each | Rates |\n|---|--:|--:|--:|---|")
    for name, trial, shapes in rows():
        share, shape = worst(trial, shapes)
        print(f"| {name} | {share:.1%} | {' | '.join(map(str, shape))} |", flush=True)
    print("\n| Episodes of each of 50 tasks | " + " | ".join(RATES) + " |")
    print("|--:" * (len(RATES) + 1) + "|")
    for episodes in EPISODES:
        widths = (mean(relative_width, (50, episodes, rates), 300, seed=0) for rates in RATES)
        print(f"| {episodes} | " + " | ".join(f"{width:.2f}" for width in widths) + " |")
