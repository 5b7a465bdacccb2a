"""Many tasks in one run, their tables, and suite.toml."""

import asyncio
import json
import unicodedata

import click
import numpy as np
import pytest
from crew import Seen, Stepper, StopAfter, Walk, Walks, facts
from rigs import TAGS, Camera, Watcher, spec_of

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._cli.suite_file import read_suite

SEEDS = range(8)


def each_alone(**goals):
    return {
        name: facts(rlmesh.run(Stepper, Walk(goal), seeds=SEEDS)) for name, goal in goals.items()
    }


def by_task(suite):
    return {name: facts(result) for name, result in suite.items()}


@pytest.mark.parametrize("workers", [1, 3])
def test_a_factorys_variants_are_played_as_each_would_be_alone(workers, host):
    suite = rlmesh.run_suite(host(Stepper()), Walks, seeds=SEEDS, workers=workers)

    assert by_task(suite) == each_alone(near=-1, far=1)
    assert suite.success_rate == (suite["near"].success_rate + suite["far"].success_rate) / 2


def test_tasks_may_be_any_env_with_keywords_and_hooks_of_their_own(serve):
    loads, shared, own = [], Watcher(), Watcher()

    class Counted(Stepper):
        def load(self):
            loads.append(super().load())

    tasks = {
        "object": Walk(),
        "served": serve(Walk()).address,
        "function": rlmesh.Task(lambda goal: Walk(goal), {"goal": 1}, episodes=3, hooks=own),
        "capped": rlmesh.Task(Walks, seeds=[9], max_episode_steps=1),
    }

    suite = asyncio.run(rlmesh.run_suite_async(Counted, tasks, seeds=SEEDS, hooks=shared))

    expected = each_alone(object=0, served=0, function=1)
    assert list(by_task(suite).values())[:3] == [
        *[expected["object"]] * 2,
        expected["function"][:3],
    ]
    assert suite["capped"].total_steps == 1
    assert (len(loads), shared.results, own.results) == (
        1,
        list(suite.values()),
        [suite["function"]],
    )
    with pytest.raises(TypeError, match="did you mean 'episodes'"):
        rlmesh.Task(Walks, episods=3)


def test_tasks_with_unlike_adapters_share_batches_on_workers():
    class Reader(rlmesh.Model):
        spec = spec_of(text=adapt.Text(adapt.INSTRUCTION), time=adapt.State("x/time"))

        def predict_batch(self, batch):
            sizes.append(len(set(batch["text"])))
            return np.array([[len(text)] for text in batch["text"]], "f4") + batch["time"]

    class Paid(Camera):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(action[0]), *rest

    sizes, steps = [], 4000
    make = lambda: adapt.tag(Paid(steps), TAGS)  # noqa: E731
    tasks = {text: rlmesh.Task(make, instruction=text) for text in ("go", "stop")}

    suite = rlmesh.run_suite(Reader, tasks, episodes=2, workers=2)

    assert [run.mean_reward - sum(range(steps)) for run in suite.values()] == [2 * steps, 4 * steps]
    assert max(sizes) == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_a_suite_resumes_and_checks_finished_tasks_before_it_plays_others(workers, tmp_path):
    model, seen, keywords = Stepper(), Seen(), {"seeds": SEEDS, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt) as raised:
        rlmesh.run_suite(model, Walks, hooks=StopAfter(8), **keywords)
    saved = rlmesh.SuiteResult.load(tmp_path)
    assert by_task(saved) == by_task(raised.value.partial_result)
    assert (saved.success_rate, saved.num_missing, saved.table()[0][-1]) == (None, 8, "not played")

    model.gain = 0.2
    with pytest.raises(ValueError, match="first action"):
        rlmesh.run_suite(model, Walks, hooks=seen, workers=workers, **keywords)
    assert not seen.started
    with pytest.raises(ValueError, match="has the task 'near' too"):
        rlmesh.run_suite(model, {"far": Walks}, **keywords)

    suite = rlmesh.run_suite(Stepper, Walks, hooks=seen, workers=workers, **keywords)
    assert len(seen.started) == 8
    assert (
        by_task(suite) == by_task(rlmesh.SuiteResult.load(tmp_path)) == each_alone(near=-1, far=1)
    )
    assert (tmp_path / "table.md").read_text() == suite.to_markdown()
    assert (tmp_path / "table.tex").read_text() == suite.to_latex()


def test_names_stay_text_in_every_table_and_path(tmp_path):
    names = ["../up", "A|b_50%", "a|B_50%", "<b>\x1b[2J", "table.md", "\\input{x}"]

    suite = rlmesh.run_suite(Stepper, dict.fromkeys(names, Walks), seeds=[1], out=tmp_path / "out")

    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert by_task(rlmesh.SuiteResult.load(tmp_path / "out")) == by_task(suite)
    assert "\x1b" not in str(suite) + suite.to_markdown() + suite.to_latex()
    assert r"| A\|b\_50% |" in suite.to_markdown()
    assert r"A\textbar{}b\_50\% &" in suite.to_latex()
    assert r"\input" not in suite.to_latex()
    assert "<b>" not in suite._repr_html_()


def test_suites_are_compared_overall_and_by_task_with_holms_correction():
    a, b = (
        rlmesh.run_suite(Stepper.from_config(gain=gain), Walks, seeds=range(60))
        for gain in (0.2, 0.05)
    )

    comparison = rlmesh.compare(a, b)

    assert (comparison.verdict, comparison.paired) == ("better", True)
    assert comparison.difference == pytest.approx(a.success_rate - b.success_rate)
    assert 0 < comparison.interval[0] < comparison.difference < comparison.interval[1]
    least = min(rlmesh.compare(a[task], b[task]).p_value for task in a)
    assert min(task.p_value for task in comparison.tasks.values()) == pytest.approx(2 * least)
    with pytest.raises(ValueError, match="pick that task"):
        rlmesh.compare(a, b["far"])


SUITE = """\
env = "walks.py"
seeds = "0..7"

[tasks."près d'ici"]
params = { goal = -1 }

[tasks.far]
params.goal = 1
episodes = 3
"""


def test_the_command_reads_a_file_and_finds_its_envs_beside_it(cli, write, tmp_path):
    (tmp_path / "my suite").mkdir()
    write("from crew import Walk\ndef make_env(goal): return Walk(goal)", "my suite/walks.py")
    write(SUITE, "my suite/suite.toml")
    arguments = "suite", "crew:Stepper", "my suite/suite.toml", "--out", "out"

    table = cli(*arguments, "--workers", 2).stdout

    suite, expected = rlmesh.SuiteResult.load(tmp_path / "out"), each_alone(near=-1, far=1)
    assert by_task(suite) == {"près d'ici": expected["near"], "far": expected["far"][:3]}
    assert table == f"{suite}\n"
    assert json.loads(cli(*arguments, "--json").stdout)["success_rate"] == suite.success_rate
    assert "mean over tasks" in cli("suite", "crew:Stepper", "crew:Walks").stdout


@pytest.mark.parametrize(
    "saved",
    [
        SUITE.replace("\n", "\r\n"),
        SUITE.replace("\n", "\r"),
        "\ufeff" + SUITE,
        SUITE.replace("\n", "  \n\n\t").replace("0..7", " 0 .. 7 "),
        unicodedata.normalize("NFD", SUITE),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(saved, tmp_path):
    (path := tmp_path / "suite.toml").write_bytes(saved.replace("walks.py", "crew:Walks").encode())

    tasks, shared = read_suite(path)

    assert shared == {"seeds": list(SEEDS)}
    assert {name: (task.env.keywords, task.options) for name, task in tasks.items()} == {
        "près d'ici": ({"goal": -1}, {}),
        "far": ({"goal": 1}, {"episodes": 3}),
    }


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (SUITE.replace("episodes", "epsiodes"), "task 'far': 'epsiodes' is no key; did you mean"),
        (SUITE.replace("tasks.far", "task.far"), "did you mean 'tasks'"),
        (SUITE + "workers = 2", "before the first"),
        (SUITE + 'stop_on_success = "no"', "stop_on_success"),
        (SUITE.replace('"0..7"', "50"), 'write "0..49" or .50.'),
        (SUITE.replace('"près d\'ici"', "près"), "line 4.*quotes"),
        (SUITE.replace('env = "walks.py"', ""), "has no `env`"),
        ("", "no .tasks.NAME."),
    ],
)
def test_a_mistake_in_the_file_is_named(typed, said, write):
    with pytest.raises(click.UsageError, match=said):
        read_suite(write(typed, "suite.toml"))


def test_a_refused_resume_leaves_the_suite_as_it_was(tmp_path):
    rlmesh.run_suite(Stepper, {"a": Walks}, seeds=SEEDS, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    with pytest.raises(ValueError, match="gain"):
        rlmesh.run_suite(
            Stepper.from_config(gain=1), {"a": Walks, "b": Walks}, seeds=SEEDS, out=tmp_path
        )

    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_tasks_on_one_server_resume(serve, faults, tmp_path):
    (faults / "2").write_text("raise raise")
    tasks, keywords = (
        dict.fromkeys("ab", serve(Walk()).address),
        {"seeds": SEEDS, "out": tmp_path / "out"},
    )
    assert rlmesh.run_suite(Stepper, tasks, on_error="record", **keywords).num_errors == 2

    assert by_task(rlmesh.run_suite(Stepper, tasks, **keywords)) == each_alone(a=0, b=0)


def test_a_task_that_only_ever_failed_is_not_quietly_left_out_of_a_comparison(faults):
    (faults / "1").write_text("raise")
    a, b = (rlmesh.run_suite(Stepper, Walks, seeds=[1], on_error="record") for _ in range(2))

    with pytest.raises(ValueError, match="every episode of 'near' has an error in A"):
        rlmesh.compare(a, b)
    assert (a["near"].to_dict()["mean_reward"], a["near"].success_rate_if_errors_failed) == (
        None,
        0,
    )


def test_async_hooks_are_waited_for_on_workers():
    class Slow(rlmesh.RunHooks):
        async def on_run_start(self, context):
            await asyncio.sleep(0.3)
            log.append("start")

        def on_episode_end(self, result):
            assert "start" in log

        async def on_run_end(self, result):
            await asyncio.sleep(0.3)
            log.append("end")

    log = []
    rlmesh.run_suite(Stepper, Walks, seeds=SEEDS, workers=3, hooks=Slow())

    assert sorted(log) == ["end", "end", "start", "start"]
