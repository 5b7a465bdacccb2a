"""Intervals, comparisons and the early stop, against SciPy and against simulation."""

import json

import hypothesis.strategies as st
import numpy as np
import pytest
from crew import Seen, Stepper, Walk, Walks, facts
from hypothesis import given
from rigs import Clock, idle
from scipy import stats

import rlmesh
from rlmesh.results import intervals


def result_of(flags, rewards=None, first_seed=0, start="start", **fields):
    return rlmesh.RunResult(
        tuple(
            rlmesh.EpisodeResult(
                i,
                first_seed + i,
                1,
                0.0 if rewards is None else float(rewards[i]),
                True,
                False,
                None if flag is None else bool(flag),
                trial=i,
                start_digest=f"{start} {i}",
            )
            for i, flag in enumerate(flags)
        ),
        **fields,
    )


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


A = [1] * 70 + [1] * 10 + [0] * 2 + [0] * 18
B = [1] * 70 + [0] * 10 + [1] * 2 + [0] * 18


def test_known_intervals():
    ninety = result_of([1] * 90 + [0] * 10)

    assert ninety.success_interval() == pytest.approx((0.8256, 0.9448), abs=5e-5)
    assert result_of([0] * 10).success_interval() == pytest.approx((0, 0.2775), abs=5e-5)
    assert intervals.sequence(90, 100) == pytest.approx((0.7717, 0.9712), abs=5e-5)
    assert "90.0% (90/100, rule: final), 95% interval 82.6% to 94.5%" in str(ninety)
    assert result_of([None]).success_interval() is rlmesh.RunResult().reward_interval() is None
    with pytest.raises(ValueError, match=r"such as 0\.95"):
        ninety.success_interval(95)


@given(st.integers(0, 500), st.integers(1, 500), st.floats(0.5, 0.999))
def test_wilsons_interval_is_scipys(won, lost, level):
    expected = stats.binomtest(won, won + lost).proportion_ci(level, method="wilson")

    assert intervals.wilson(won, won + lost, level) == pytest.approx(tuple(expected), abs=1e-9)


def test_pairs_show_a_difference_that_unpaired_episodes_cannot():
    paired = rlmesh.compare(result_of(A), result_of(B))
    unpaired = rlmesh.compare(result_of(A), result_of(B, first_seed=1000))

    assert (paired.paired, paired.verdict, paired.difference) == (
        True,
        "better",
        pytest.approx(0.08),
    )
    assert paired.p_value == pytest.approx(0.0386, abs=5e-5)
    assert 0 < paired.interval[0] < 0.08 < paired.interval[1]
    assert (unpaired.paired, unpaired.p_value) == (False, pytest.approx(0.246, abs=5e-4))
    assert "seeds or trials differ" in str(unpaired)
    assert "Too few episodes" in unpaired.sentence
    assert 400 < unpaired.episodes_needed < 500
    assert "A is worse" in rlmesh.compare(result_of(B), result_of(A)).sentence
    assert rlmesh.compare(result_of(A), result_of(A)).p_value == 1


def test_episodes_that_began_differently_are_not_paired():
    comparison = rlmesh.compare(result_of(A), result_of(B, start="elsewhere"))

    assert not comparison.paired
    assert "ignores its seed" in str(comparison)


def test_a_shorter_run_is_compared_on_the_episodes_that_both_have():
    comparison = rlmesh.compare(result_of(A), result_of(B[:80], num_missing=20))

    assert (comparison.paired, comparison.counts, comparison.difference) == (True, (80, 80), 0.125)
    assert "20 episodes of A and 0 of B have no partner" in str(comparison)
    assert "B is unfinished" in str(comparison)


def test_without_flags_rewards_are_compared():
    rewards = np.random.default_rng(0).normal(size=(2, 30)) * [[10], [0.1]]
    ahead, behind = rewards.sum(0) + 0.2, rewards[0]

    comparison = rlmesh.compare(result_of([None] * 30, ahead), result_of([None] * 30, behind))

    assert (comparison.metric, comparison.verdict) == ("reward", "better")
    assert comparison.p_value == pytest.approx(stats.ttest_rel(ahead, behind).pvalue)
    constant = [result_of([None] * 30, [value] * 30) for value in (500, 500, 9)]
    assert [rlmesh.compare(constant[0], b).verdict for b in constant[1:]] == ["undecided", "better"]


def test_the_command_compares_folders_and_lists_what_differs(cli, tmp_path):
    for name, gain in (("a", 0.5), ("b", -0.5)):
        model = Stepper.from_config(gain=gain)
        rlmesh.run(model, Walks, seeds=range(40), success="final", out=tmp_path / name)
    header = json.loads((path := tmp_path / "b" / "run.json").read_text())
    header["fingerprint"]["env"]["packages"]["numpy"] = "0.1"
    path.write_text(json.dumps(header))

    said = cli("compare", "a", "b").stdout

    assert said.startswith("A is better than B")
    assert f"fingerprint.env.packages.numpy is '{np.__version__}' in A, '0.1' in B" in said
    assert json.loads(cli("compare", "b", "a", "--json").stdout)["verdict"] == "worse"
    assert "not a saved run" in cli("compare", "a", ".", status=1).stderr


def test_holms_correction():
    assert intervals.holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_the_early_stop_comes_at_the_same_episode_however_it_runs(run, serve, tmp_path):
    keywords = {"base_seed": 0, "until_width": 0.3}
    lanes = serve([Walk(pause=pause) for pause in (0, 0, 0.002)])

    one, many = run(Stepper, Walk(), **keywords), run(Stepper, lanes, out=tmp_path, **keywords)

    assert facts(one) == facts(many) == facts(rlmesh.RunResult.load(tmp_path))
    assert one.success_interval() == intervals.sequence(one.num_successes, one.num_episodes)
    assert np.ptp(one.success_interval()) <= 0.3
    shorter = rlmesh.RunResult(one.episodes[:-1], until_width=0.3)
    assert np.ptp(shorter.success_interval()) > 0.3
    again = run(Stepper, lanes, out=tmp_path, hooks=(seen := Seen()), **keywords)
    assert (facts(again), seen.started, again.num_missing) == (facts(one), [], 0)
    with pytest.raises(ValueError, match="no success flag"):
        run(idle(), Clock(), until_width=0.3)


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_the_sequence_holds_the_rate_at_every_peek_where_wilson_does_not(rate):
    counts = np.arange(1, 301)
    won = np.cumsum(np.random.default_rng(0).random((2000, 300)) < rate, axis=1)
    seen = set(zip(won.ravel().tolist(), np.tile(counts, 2000).tolist(), strict=True))

    def ever_missed(method):
        missed = np.zeros((301, 301), bool)
        for pair in seen:
            missed[pair] = not holds(method(*pair), rate)
        return missed[won, counts].any(axis=1).mean()

    assert ever_missed(intervals.sequence) <= 0.05 < 0.2 < ever_missed(intervals.wilson)


def coverage(trial, times=300):
    random = np.random.default_rng(1)
    return np.mean([trial(random) for _ in range(times)])


@pytest.mark.parametrize(
    "rates", [[0.99] * 10, [1, 1, 0.97], [0, 0, 0.95], [0, 0.3, 0.6, 1], [0.5] * 2]
)
def test_a_suites_interval_covers(rates):
    def trial(random):
        suite = {str(i): result_of(random.random(20) < rate) for i, rate in enumerate(rates)}
        return holds(rlmesh.SuiteResult(suite).success_interval(), np.mean(rates))

    assert coverage(trial, 200) >= 0.92


@pytest.mark.parametrize("first_seed", [0, 1000])
@pytest.mark.parametrize(("a", "b"), [(0.8, 0.7), (0.98, 0.98), (0.5, 0.5)])
def test_a_comparisons_interval_covers_and_equals_are_seldom_told_apart(a, b, first_seed):
    def trial(random):
        luck = random.random(50)
        other = np.where(
            random.random(50) < (0.3 if first_seed == 0 else 1), random.random(50), luck
        )
        found = rlmesh.compare(result_of(luck < a), result_of(other < b, first_seed=first_seed))
        return holds(found.interval, a - b) and (a != b or found.verdict == "undecided")

    assert coverage(trial) >= 0.92


def test_the_rewards_interval_covers_and_is_seeded():
    def trial(random):
        return holds(result_of([0] * 12, random.normal(3, 2, 12)).reward_interval(), 3)

    assert coverage(trial, 200) >= 0.92
    result = result_of([0] * 5, [1, 2, 3, 5, 8])
    assert result.reward_interval() == result.reward_interval()


def test_a_suites_reward_interval_covers_where_one_task_dwarfs_the_rest():
    def trial(random):
        runs = {
            str(i): result_of([0] * 4, random.normal(0, scale, 4))
            for i, scale in enumerate([100, 1, 1])
        }
        return holds(rlmesh.SuiteResult(runs).reward_interval(), 0)

    assert coverage(trial, 150) >= 0.9


def test_rewards_may_be_compared_although_there_are_flags():
    a, b = (result_of([0] * 9, np.arange(9) * scale) for scale in (2, 1))

    assert rlmesh.compare(a, b).verdict == "undecided"
    assert rlmesh.compare(a, b, metric="reward").verdict == "better"
