"""On a repeatable env, failures are filmed afterwards, and the viewer costs only what it shows."""

import pytest
from crew import facts
from studio import Studio, Studios, entries, viewer_of

import rlmesh
from rlmesh._watch.viewer import Viewer

OPTIONS = {"seeds": [6, 7, 8, 30], "execution_horizon": 4, "max_episode_steps": 10}


class Live(Studios):
    repeatable = False


def videos(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.mp4")}


def play(folder, factory, model=viewer_of, **keywords):
    folder.mkdir(exist_ok=True)
    task = {"only": rlmesh.Task(factory, {"log": str(folder / "log")})}
    keywords = OPTIONS | {"video": "failures", "out": folder / "run"} | keywords
    return rlmesh.run_suite(model(str(folder / "shown")), task, **keywords)["only"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failure_gets_the_video_that_it_would_live_and_a_success_is_not_drawn(tmp_path, workers):
    live = play(tmp_path / "live", Live)

    later = play(tmp_path / "later", Studios, workers=workers)

    assert facts(later) == facts(live)
    assert len(videos(tmp_path / "live")) == 4
    assert videos(tmp_path / "later") == videos(tmp_path / "live")
    drawn = entries(tmp_path / "later" / "log", "drawn")
    assert {step for seed, _, step in drawn if seed == 8} == {0, 4, 8}
    assert sorted(entries(tmp_path / "later" / "shown", "shown")) == sorted(
        entries(tmp_path / "live" / "shown", "shown")
    )


def test_an_episode_that_ends_in_an_error_is_filmed_up_to_it(tmp_path):
    def failing(log):
        class Failing(viewer_of(log)):
            def predict_chunk(self, observation, context):
                assert context["predict_index"] < 1
                return super().predict_chunk(observation, context)

        return Failing

    for name, factory in (("live", Live), ("later", Studios)):
        assert play(tmp_path / name, factory, failing, on_error="record").num_errors == 4

    assert videos(tmp_path / "later") == videos(tmp_path / "live") != {}


@pytest.mark.parametrize("fault", ["came out otherwise", "that failed"])
def test_an_env_that_does_not_repeat_keeps_its_result_and_gets_no_video(tmp_path, fault):
    class Fickle(Studio):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            assert self.resets == 1 or fault != "that failed"
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + self.resets, *rest

    class Fickles(Studios):
        def make(self, log):
            return Fickle(log)

    with pytest.warns(UserWarning, match=f"episode 0 has no video.*{fault}"):
        result = play(tmp_path, Fickles, seeds=[7])

    assert (result.episodes[0].steps, result.success_rate, videos(tmp_path)) == (7, 0, {})


def test_the_viewer_is_shown_whole_frames_and_no_others_are_drawn_for_it(tmp_path, monkeypatch):
    shown, log = [], str(tmp_path / "log")

    async def take_snapshot(viewer, task, lane, name, reader, observation):
        frames = observation["pixels"]["front"], observation["wrist"]
        shown.append((lane.tally.steps, *(int(frame.min()) - 1 for frame in frames)))
        viewer._due = float("inf")

    class EveryThird(rlmesh.RunHooks):
        needed_roles = ()

        def on_step(self, event):
            session._resources.viewer._due = 0 if event.step % 3 == 1 else float("inf")

    monkeypatch.setattr(Viewer, "_take_snapshot", take_snapshot)
    with rlmesh.session(viewer_of(log), Studio(log), view="http", execution_horizon=8) as session:
        session.run(seeds=[10], hooks=EveryThird())

    assert shown == [(step,) * 3 for step in (0, 3, 6, 9)]
    assert sorted({step for *_, step in entries(log, "drawn")}) == [0, 3, 6, 8, 9]
