"""What counts as evidence: errors, copies of one episode, pairs, and suites of any shape."""

import dataclasses
import itertools
import json
import math

import gymnasium as gym
import numpy as np
import pytest
from crew import Stepper, Walk
from gymnasium import spaces
from rigs import idle
from scipy import stats

import rlmesh
from rlmesh.results import intervals


def run_of(outcomes, *, seeds=None, starts=None, rewards=None, **fields):
    """An outcome is a flag, "error", "cut" (short, as a failure) or "lost" (before its reset)."""
    seeds = range(len(outcomes)) if seeds is None else seeds
    episodes = []
    for i, (outcome, seed) in enumerate(zip(outcomes, seeds, strict=True)):
        failed, won = outcome in ("error", "lost"), outcome == 1
        episodes.append(
            rlmesh.EpisodeResult(
                *(i, seed, 1, float(won if rewards is None else rewards[i]), True, False),
                success=None if failed else bool(won),
                start_digest=None if outcome == "lost" else str(starts[i] if starts else seed),
                error="ValueError" if failed else None,
                cut_short=outcome == "cut",
            )
        )
    return rlmesh.RunResult(tuple(episodes), **fields)


def changed(run, **columns):
    episodes = (
        dataclasses.replace(one, **{name: make(one) for name, make in columns.items()})
        for one in run.episodes
    )
    return dataclasses.replace(run, episodes=tuple(episodes))


def suite_of(*runs):
    return rlmesh.SuiteResult({f"task {i}": run for i, run in enumerate(runs)})


class Doors(gym.Env):
    """Shows one of `starts` doors. What else depends on the seed is hidden."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Box(-9, 9, (1,))

    def __init__(self, starts=1, wins=lambda luck: True, pays=lambda luck: 1.0):
        self.starts, self.wins, self.pays = starts, wins, pays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([seed % self.starts]), {}

    def step(self, action):
        luck = self.np_random.random()
        return np.float32([0]), self.pays(luck), True, False, {"success": self.wins(luck)}


# Episodes with no ending of their own


@pytest.mark.parametrize("whole", [lambda run: run, lambda run: suite_of(run, run)])
@pytest.mark.parametrize("seeds", [range(40), range(100, 140)])
@pytest.mark.parametrize("fate", ["error", "lost", "unplayed"])
def test_dodging_the_hard_episodes_wins_nothing(fate, seeds, whole):
    dodger = (
        run_of([1] * 24, num_missing=16) if fate == "unplayed" else run_of([1] * 24 + [fate] * 16)
    )
    honest = run_of([0] * 10 + [1] * 30, seeds=seeds)

    for metric in ("success", "reward"):
        ahead = rlmesh.compare(whole(dodger), whole(honest), metric=metric)
        behind = rlmesh.compare(whole(honest), whole(dodger), metric=metric)

        assert ahead.verdict == behind.verdict == "undecided"
        assert ahead.difference > 0 > 0.6 - 0.75 > ahead.interval[0]
        assert ahead.interval == pytest.approx((-behind.interval[1], -behind.interval[0]))
        assert f"depends on how {16 * (len(ahead.tasks) or 1)} errored" in ahead.sentence
        assert "the scored episodes alone" in str(ahead)
        assert {task.verdict for task in ahead.tasks.values()} <= {"undecided"}


def test_cutting_a_rivals_episodes_short_wins_nothing():
    found = rlmesh.compare(run_of([1] * 20), run_of([1] * 8 + ["cut"] * 12))

    assert (found.verdict, found.depends_on, found.b) == ("undecided", 12, 0.4)


def test_a_few_errors_do_not_hide_a_wide_lead():
    a, b = run_of([1] * 37 + ["error", "lost", 1]), run_of([0] * 30 + [1] * 10)

    found = rlmesh.compare(a, b)

    assert (found.verdict, found.depends_on) == ("better", 0)
    assert found.p_value == pytest.approx(stats.binomtest(30, 32).pvalue)


def test_episodes_that_the_other_run_was_never_to_play_do_not_matter():
    longer = run_of([1] * 20 + ["error"] * 30, num_missing=10**9)

    for metric in ("success", "reward"):
        assert rlmesh.compare(longer, run_of([0] * 20), metric=metric).verdict == "better"


def test_a_task_that_is_yet_to_be_played_could_go_either_way():
    won, lost, unplayed = run_of([1] * 12), run_of([0] * 12), rlmesh.RunResult(num_missing=12)

    assert rlmesh.compare(suite_of(won, unplayed), suite_of(lost, won)).verdict == "undecided"
    assert rlmesh.compare(suite_of(won, won), suite_of(lost, won)).verdict == "better"


@pytest.mark.parametrize("first_seed", [0, 100])
def test_a_verdict_holds_for_every_way_that_the_errors_could_have_ended(first_seed):
    def compared(flags):
        a = suite_of(run_of(flags[:9]), run_of(flags[9:21]))
        parts = flags[21:30], flags[30:]
        b = suite_of(*(run_of(x, seeds=range(first_seed, first_seed + len(x))) for x in parts))
        return rlmesh.compare(a, b).verdict

    random, verdicts = np.random.default_rng(0), []
    for _ in range(25):
        flags = (random.random(42) < np.repeat([0.8, 0.25], 21)).tolist()
        places = random.choice(42, 3, replace=False).tolist()

        def ending(*ways, flags=flags, places=places):
            return [ways[places.index(i)] if i in places else x for i, x in enumerate(flags)]

        verdicts.append(verdict := compared(ending("error", "error", "error")))
        if verdict != "undecided":
            assert {compared(ending(*x)) for x in itertools.product((0, 1), repeat=3)} == {verdict}
    assert set(verdicts) == {"better", "undecided"}


# Pairs

FLAGS = [1] * 12 + [0] * 8


def as_released(run):
    return changed(run, trial=lambda episode: episode.index)


@pytest.mark.parametrize("one", [as_released, lambda run: run])
@pytest.mark.parametrize("other", [as_released, lambda run: run])
def test_episodes_pair_in_any_order_whichever_version_saved_them(one, other):
    backwards = run_of(FLAGS[::-1], seeds=range(19, -1, -1))

    found = rlmesh.compare(one(run_of(FLAGS)), other(backwards))

    assert (found.paired, found.counts, found.notes) == (True, (20, 20), ())
    assert found.interval[1] < 0.15


def test_an_env_that_takes_no_seed_pairs_by_what_it_showed():
    unseeded = changed(run_of(FLAGS), seed=lambda _: None)
    elsewhere = changed(unseeded, start_digest=lambda episode: f"other {episode.index}")
    unknown = changed(unseeded, start_digest=lambda _: None)

    assert rlmesh.compare(unseeded, unseeded).paired
    assert rlmesh.compare(unseeded, as_released(run_of(FLAGS))).paired
    assert "given no seed" in str(rlmesh.compare(unseeded, elsewhere))
    assert not rlmesh.compare(unknown, unknown).paired


def test_trials_that_an_env_was_given_must_agree():
    a, b = (changed(run_of(FLAGS), trial=lambda x, n=n: n + x.index) for n in (0, 50))

    assert (rlmesh.compare(a, b).paired, rlmesh.compare(b, b).paired) == (False, True)


def test_real_runs_pair_when_shuffled_and_saved(tmp_path):
    rlmesh.run(Stepper, Walk(), seeds=[5, 1, 9, 3], out=tmp_path)

    found = rlmesh.compare(tmp_path, rlmesh.run(Stepper, Walk(), seeds=[3, 5, 1, 9]))

    assert (found.paired, found.counts) == (True, (4, 4))


# Copies


def test_copies_count_once_wherever_an_interval_is_shown(run, place):
    result = run(idle(), place(Doors(starts=3)), seeds=range(30))

    assert (result.success_rate, result.mean_reward, result.to_dict()["num_distinct"]) == (1, 1, 3)
    assert result.success_interval() == intervals.wilson(3, 3)
    assert "(30/30, rule: final), 95% interval 43.9% to 100.0%" in str(result)
    for shown in (str(result), str(suite_of(result)), suite_of(result).to_markdown()):
        assert "30 episodes, 3 distinct" in shown
    three = run_of([1] * 3)
    assert suite_of(result, result).success_interval() == suite_of(three, three).success_interval()


@pytest.mark.parametrize("hidden", [{"wins": lambda luck: luck < 0.8}, {"pays": lambda luck: luck}])
def test_any_difference_in_how_they_ended_makes_all_count(hidden):
    result = rlmesh.run(idle(), Doors(**hidden), seeds=range(30))

    assert result.success_interval() == intervals.wilson(result.num_successes, 30)
    assert "distinct" not in str(result)


def test_steps_show_chance_but_rounding_errors_and_the_viewer_do_not():
    copies = run_of([1] * 9, starts=[0] * 9)

    assert changed(copies, steps=lambda episode: episode.index).num_distinct == 9
    assert changed(copies, reward=lambda episode: 5 + 1e-9 * episode.index).num_distinct == 1
    assert changed(copies, reward=lambda _: float("nan")).num_distinct == 1
    assert run_of([1, 1, 1, "error", "cut", "cut"], starts=[0] * 6).num_distinct == 2


def test_an_interval_holds_its_rate_when_one_start_comes_up_far_more_often():
    result = run_of([1] * 90 + [0] * 10, starts=[0] * 90 + list(range(1, 11)))

    for whole in (result, suite_of(result, result)):
        for low, high in (whole.success_interval(), whole.reward_interval()):
            assert low < 1 / 11 < 0.9 < high


@pytest.mark.parametrize("metric", ["success", "reward"])
@pytest.mark.parametrize("seeds", [range(50), range(50, 100)])
def test_one_start_cannot_tell_two_policies_apart(metric, seeds):
    a, b = run_of([1] * 50, starts=[0] * 50), run_of([0] * 50, starts=[0] * 50, seeds=seeds)

    for sides in ((a, b), (suite_of(a, a), suite_of(b, b))):
        found = rlmesh.compare(*sides, metric=metric)
        assert (found.verdict, found.difference) == ("undecided", 1)
        assert "A has 50 episodes, 1 distinct" in str(found)


def test_chance_on_either_side_makes_every_pair_count():
    sure, lucky = run_of([1] * 40, starts=[0] * 40), run_of([0, 1] * 20, starts=[0] * 40)

    assert rlmesh.compare(sure, lucky).p_value == pytest.approx(2 * 0.5**20)


def test_copies_do_not_end_an_early_stop_early_nor_make_it_endless():
    result = rlmesh.run(idle(), Doors(starts=2), base_seed=0, episodes=10**9, until_width=0.3)

    assert (result.num_episodes, result.num_missing) == (2 + intervals.episodes_for_width(0.3), 0)
    assert result.success_interval() == intervals.sequence(2, 2)
    assert "still wider than until_width=0.3" in str(result)


def test_an_early_stop_counts_every_episode_once_chance_shows():
    result = rlmesh.run(idle(), Doors(wins=lambda luck: luck < 0.9), base_seed=0, until_width=0.3)

    assert np.ptp(result.success_interval()) <= 0.3
    assert result.num_episodes < intervals.episodes_for_width(0.3)
    assert "wider" not in str(result)


# Suites of any shape. benchmarks/coverage.py has the whole grid.

SHAPES = [(40, 1, [0.5]), (40, 1, [0.98]), (20, 3, [0.3]), (20, 2, [0.02, 0.98]), (3, 20, [0.02])]


def flags_of(random, tasks, episodes, rates):
    return (random.random((tasks, episodes)) < np.resize(rates, (tasks, 1))).tolist()


@pytest.mark.parametrize(("tasks", "episodes", "rates"), SHAPES)
def test_a_suites_interval_covers_at_any_shape(tasks, episodes, rates):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        suite = suite_of(*map(run_of, flags_of(random, tasks, episodes, rates)))
        low, high = suite.success_interval()
        covered.append(low <= np.mean(rates) <= high)

    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize("design", ["paired", "a pair missing", "unpaired"])
@pytest.mark.parametrize(("tasks", "episodes", "rates"), [(20, 1, [0.5]), (10, 3, [0.2, 0.7])])
def test_equal_policies_are_seldom_told_apart_at_any_shape(tasks, episodes, rates, design):
    random, told = np.random.default_rng(0), []
    for _ in range(100):
        a, b = (flags_of(random, tasks, episodes, rates) for _ in "ab")
        b[0] = b[0] + [0] * (design == "a pair missing")
        a[1] = a[1][: -1 if design == "a pair missing" and episodes > 1 else None]
        first = 100 * (design == "unpaired")
        theirs = (run_of(flags, seeds=range(first, first + len(flags))) for flags in b)
        found = rlmesh.compare(suite_of(*map(run_of, a)), suite_of(*theirs))
        told.append(found.verdict != "undecided" or not found.interval[0] < 0 < found.interval[1])

    assert np.mean(told) <= 0.08


def test_a_suites_interval_is_not_widened_by_how_much_its_tasks_differ():
    easy, hard = run_of([1] * 48 + [0] * 2), run_of([0] * 48 + [1] * 2)

    width = np.ptp(suite_of(*[easy, hard] * 10).success_interval())

    assert 1 < width / (2 * 1.96 * math.sqrt(0.04 * 0.96 / 1000)) < 1.15


@pytest.mark.parametrize("tasks", [1, 7, 49])
def test_a_suite_that_never_fails_is_as_sure_as_clopper_and_pearson(tasks):
    low, high = suite_of(*[run_of([1] * 3)] * tasks).success_interval()

    assert (low, high) == (pytest.approx(0.025 ** (1 / (3 * tasks))), 1)


@pytest.mark.parametrize("metric", ["success", "reward"])
@pytest.mark.parametrize("seed", [0, 9])
def test_many_tasks_of_one_episode_can_show_a_difference(metric, seed):
    a = suite_of(*(run_of([i % 4 > 0]) for i in range(40)))
    b = suite_of(*(run_of([i % 4 > 2], seeds=[seed]) for i in range(40)))

    found = rlmesh.compare(a, b, metric=metric)

    assert found.verdict == "better"
    assert 0.25 < found.interval[0] < 0.5 < found.interval[1] < 0.75


# Rewards


@pytest.mark.parametrize(
    "rewards", [[0, 0, 1], [9, 10, 500], [500] * 11 + [20], [-3, -0.1], [2, 2]]
)
def test_a_reward_interval_stays_within_the_rewards(rewards):
    result = run_of([0] * len(rewards), rewards=rewards)

    for low, high in (result.reward_interval(), suite_of(result, result).reward_interval(0.999)):
        assert min(rewards) <= low <= result.mean_reward <= high <= max(rewards)


def test_unpaired_rewards_get_welchs_test():
    a, b = np.random.default_rng(0).normal(size=(2, 15)) * [[1], [3]]

    found = rlmesh.compare(
        run_of([0] * 15, rewards=a),
        run_of([0] * 15, rewards=b, seeds=range(50, 65)),
        metric="reward",
    )

    expected = stats.ttest_ind(a, b, equal_var=False)
    assert found.p_value == pytest.approx(expected.pvalue)
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize("result", [run_of(["error"] * 2), rlmesh.RunResult(num_missing=2)])
def test_with_no_scored_episode_there_is_no_mean(result, tmp_path):
    rlmesh.write_report(result, tmp_path / "report.html")

    assert result.mean_reward is result.to_dict()["mean_reward"] is result.reward_interval() is None
    assert dict(result.summary())["mean reward"] == "unknown"
    assert [row[4] for row in suite_of(result, run_of([1])).table()[1:]] == ["n/a", "1", "n/a"]
    assert "mean reward; there is" not in (tmp_path / "report.html").read_text()


# What a summary must say


def test_a_forced_resume_and_a_horizon_are_named_wherever_a_result_is_shown(tmp_path):
    forced = run_of(FLAGS, overruled=("the weights changed",), execution_horizon=8)
    suite = suite_of(forced, run_of(FLAGS))
    rlmesh.write_report(forced, tmp_path / "report.html")
    shown = [str(forced), str(suite), suite.to_latex(), (tmp_path / "report.html").read_text()]

    assert all("execution horizon 8" in text for text in shown)
    for text in (
        *shown,
        str(rlmesh.compare(run_of(FLAGS), forced)),
        str(rlmesh.compare(suite, suite)),
    ):
        assert "the resume was forced" in text
        assert "the weights changed" in text
    data = json.loads(json.dumps(suite.to_dict()))
    assert data["overruled"] == {"task 0": ["the weights changed"]}
    assert data["tasks"]["task 0"]["execution_horizon"] == 8
