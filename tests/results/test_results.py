"""Success rules, summaries, telemetry and hooks."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import Camera, Clock, Watcher, factory_of, idle, spec_of, still

import rlmesh
import rlmesh.adapters as adapt
from rlmesh._core.tally import Series

BLIP = [False, True, False]


@pytest.mark.parametrize(("rule", "rate"), [("any", 1.0), ("final", 0.0)])
def test_the_rule_decides_and_is_named(run, place, rule, rate):
    result = run(idle(), place(Clock(flags=BLIP)), success=rule)
    [episode] = result.episodes
    assert (result.success_rate, result.success_rule) == (rate, rule)
    assert (episode.success_final, episode.success_any, episode.first_success_step) == (
        False,
        True,
        1,
    )


def test_a_factorys_rule_travels_with_its_env_and_the_argument_beats_it(place):
    env = place(factory_of(lambda: Clock(flags=BLIP), success="any"))
    assert rlmesh.run(idle(), env).success_rate == 1
    assert rlmesh.run(idle(), env, success="final").success_rate == 0


def test_a_function_can_judge_from_the_last_info_and_the_result():
    def lasted(info, result):
        return info["t"] == result.steps == 3

    result = rlmesh.run(idle(), Clock(3), success=lasted)
    assert (result.success_rate, result.success_rule) == (1, "lasted")


def test_rules_that_disagree_with_none_chosen_warn_once_and_show_both():
    with pytest.warns(UserWarning, match="succeeded at some step") as caught:
        result = rlmesh.run(idle(), Clock(flags=BLIP), episodes=2)
    assert len(caught) == 1
    for summary in (str(result), repr(result), result._repr_html_()):
        assert "0.0% (0/2, rule: final)" in summary
        assert "100.0% (2/2, rule: any)" in summary


def test_stop_on_success_ends_at_the_first_true_flag():
    [episode] = rlmesh.run(idle(), Clock(flags=BLIP), stop_on_success=True).episodes
    assert (episode.steps, episode.success, episode.truncated) == (2, True, True)


@pytest.mark.parametrize(
    ("info", "flag"),
    [
        ({}, None),
        ({"is_success": np.float32(1)}, True),
        ({"success": np.array([0.0])}, False),
        ({"task_success": 1}, True),
        ({"is_success": False, "success": True}, False),
        ({"is_success": None, "success": True}, True),
        ({"task_success": None}, None),
    ],
)
def test_the_flag_is_the_first_usable_key_and_never_termination(place, info, flag):
    class Reporting(Clock):
        def step(self, action):
            return *super().step(action)[:4], info

    [episode] = rlmesh.run(idle(), place(Reporting(1))).episodes
    assert episode.terminated
    assert episode.success is episode.success_any is flag


def test_a_nan_reward_is_reported_and_one_that_is_no_number_refused(place):
    class Paying(Clock):
        def step(self, action):
            return super().step(action)[0], self.pay, True, False, {}

    env = Paying()
    env.pay, target = float("nan"), place(env)
    with pytest.warns(UserWarning, match="NaN"):
        assert "NaN" in rlmesh.run(idle(), target).advisories[0]
    env.pay = np.ones(2)
    with pytest.raises((TypeError, RuntimeError), match="reward must be one number"):
        rlmesh.run(idle(), target)


def test_an_empty_result_has_no_rate():
    result = rlmesh.RunResult()
    assert (result.num_episodes, result.mean_reward, result.success_rate) == (0, None, None)
    assert result.format_telemetry().startswith("(no telemetry")


def test_text_in_a_summary_stays_text():
    def rule(info, result):
        return True

    rule.__name__ = "<b>\x1b[2J"
    result = rlmesh.run(idle(), Clock(), success=rule)
    assert "\x1b" not in str(result)
    assert "<b>" not in result._repr_html_()


def test_telemetry_counts_each_call_and_a_servers_share(serve):
    local = rlmesh.run(idle(), Clock(3), episodes=2)
    served = rlmesh.run(idle(), serve(Clock(3)), episodes=2)

    assert {(row.op, row.component, row.metric): row.count for row in local.telemetry} == {
        ("env.reset", "env", "rpc.total"): 2,
        ("env.step", "env", "rpc.total"): 6,
        ("model.predict", "model", "rpc.total"): 6,
        ("runner.round", "runner", "rpc.total"): 6,
    }
    step = {row.metric: row for row in served.telemetry if row.op == "env.step"}
    times = {f"endpoint.{part}" for part in ("total", "decode", "user", "encode")}
    assert step.keys() == {"rpc.total", "request.bytes", "response.bytes", *times}
    assert {row.count for row in step.values()} == {6}
    assert (step["request.bytes"].unit, step["rpc.total"].unit) == ("bytes", "ms")
    assert len(served.format_telemetry().splitlines()) == len(served.telemetry) + 1


@given(st.lists(st.integers(1, 10**12), min_size=1), st.floats(0, 1))
def test_a_series_knows_its_quantiles_within_two_percent(samples, q):
    series = Series()
    for sample in samples:
        series.add(sample)
    assert series.quantile(q) == pytest.approx(np.quantile(samples, q, method="inverted_cdf"), 0.02)


def test_hooks_fire_in_order(run, place):
    log = []
    model = idle(on_episode_end=lambda: log.append("model"), on_close=lambda: log.append("close"))
    run(model, place(Clock(2)), seeds=[8, 9], hooks=Watcher(log))
    assert log == [
        *("run", "start 0 8", "step 0", "step 1", "end 0", "model"),
        *("start 1 9", "step 0", "step 1", "end 1", "model", "done 2", "close"),
    ]


@pytest.mark.parametrize("adapted", [False, True])
def test_what_a_hook_keeps_never_changes(run, place, adapted):
    payloads, watcher = [], Watcher()

    def vandal(observation):
        payloads.append(observation)
        if not adapted:
            observation["cam"][...] = 200
        return np.ones(1, np.float32)

    class Overwriting(Camera):
        def step(self, action):
            action[...] = -1
            return super().step(action)

    spec = spec_of(cam=adapt.Image(adapt.IMAGE_PRIMARY)) if adapted else rlmesh.NO_ADAPTER
    run(rlmesh.Model(vandal, spec=spec), place(Overwriting()), hooks=watcher)

    assert [event.observation["cam"].max() for event in watcher.steps] == [0, 1, 2]
    assert [event.read("x/time").item() for event in watcher.steps] == [0, 1, 2]
    assert [event.action.item() for event in watcher.steps] == [1, 1, 1]
    assert not adapted or [payload["cam"].max() for payload in payloads] == [0, 1, 2]


def test_a_hooks_error_keeps_its_type_and_beats_a_later_one(run):
    class Failing(Watcher):
        def on_episode_end(self, result):
            raise LookupError("first")

        def on_run_end(self, result):
            super().on_run_end(result)
            raise ValueError("second")

    with pytest.raises(LookupError, match="first") as caught:
        run(idle(), Clock(), episodes=3, hooks=[failing := Failing(), other := Watcher()])
    assert failing.results == other.results == [caught.value.partial_result]
    assert caught.value.partial_result.num_episodes == 1


def test_async_hooks_are_awaited(run):
    ended = []

    class Slow(rlmesh.RunHooks):
        async def on_episode_end(self, result):
            await asyncio.sleep(0)
            ended.append(result.index)

    run(rlmesh.Model(still), Clock(), episodes=2, hooks=Slow())
    assert ended == [0, 1]


def test_a_hook_can_render_and_read_in_the_middle_of_a_run(run, place):
    seen = []

    class Filming(Watcher):
        def on_step(self, event):
            sources = self.context.frame_sources()
            frame = self.context.read(event.observation, sources.roles[0])
            seen.append((sources.labels, sources.render().max(), frame.max()))

    factory = factory_of(lambda: Camera(2, render_mode="rgb_array"))
    run(idle(), place(factory), hooks=Filming())
    labels = ("render", adapt.IMAGE_PRIMARY)
    assert seen == [(labels, 101, 0), (labels, 102, 1)]
    assert len(factory.made[0].threads) == 1
