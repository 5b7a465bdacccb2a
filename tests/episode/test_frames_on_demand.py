"""An env draws the frames that somebody reads and no others, and no result changes."""

import asyncio
import contextlib
import functools
import tempfile

import gymnasium as gym
import pytest
from crew import facts
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import Varied, remembering
from studio import CAMERAS, AlwaysDrawn, Studio, Studios, entries, viewer_of

import rlmesh
from rlmesh.adapters import IMAGE_PRIMARY as FRONT
from rlmesh.adapters import IMAGE_WRIST as WRIST

ROLES = list(CAMERAS.values())


class Reads(rlmesh.RunHooks):
    def __init__(self, needed_roles):
        self.needed_roles, self.events, self.frames = needed_roles, [], []
        everything = needed_roles is None or "render" in needed_roles
        self.cameras = [role for role in ROLES if everything or role in needed_roles]

    def on_step(self, event):
        self.events.append(event)
        self.frames += [(event.step, int(event.read(role).flat[0]) - 1) for role in self.cameras]


@st.composite
def cases(draw):
    horizon = draw(st.integers(1, 6))
    lags = st.sets(st.integers(1, 9), max_size=3).map(lambda own: (*sorted(-x for x in own), 0))
    offsets = draw(st.none() | st.dictionaries(st.sampled_from(ROLES), lags))
    kind = draw(st.sampled_from(["declared", "uneven", "ensembled"]))
    model = {
        "declared": {"native_chunk": 8},
        "uneven": {"lengths": draw(st.lists(st.integers(1, 8), min_size=1, max_size=3))},
        "ensembled": {"native_chunk": 8, "ensemble_decay": 0.1},
    }[kind]
    options = {
        "execution_horizon": 1 if kind == "ensembled" else horizon,
        "prefetch_lead": draw(st.sampled_from([0, 0, 1, 2, 7])),
        "max_episode_steps": draw(st.integers(1, 30)),
        "seeds": draw(st.lists(st.integers(1, 40), min_size=1, max_size=2, unique=True)),
        "stop_on_success": draw(st.booleans()),
    }
    roles = [[], [], [()], [None], [["x/time"]], [[WRIST], ()], [["render"]]]
    return offsets, model, options, draw(st.sampled_from(roles))


def play(way, make_env, model, **options):
    with contextlib.ExitStack() as servers:

        def served(server):
            servers.enter_context(server).start()
            return server

        if way == "workers":
            return rlmesh.run(model, make_env, workers=2, **options)
        env = served(rlmesh.EnvServer(make_env())) if "served env" in way else make_env()
        if "served model" in way:
            model = rlmesh.RemoteModel(served(rlmesh.ModelServer(model)).address)
        if way == "async":
            return asyncio.run(rlmesh.run_async(model, env, **options))
        return rlmesh.run(model, env, **options)


def check(way, offsets, attributes, options, roles):
    with tempfile.TemporaryDirectory() as folder:
        whole, sparing = f"{folder}/whole", f"{folder}/sparing"
        model = functools.partial(viewer_of, offsets=offsets, **attributes)
        expected = rlmesh.run(model(whole), AlwaysDrawn(Studio(whole)), **options)
        hooks = [Reads(own) for own in roles]

        result = play(
            way, functools.partial(Studio, sparing), model(sparing), hooks=hooks, **options
        )

        shown, drawn = entries(sparing, "shown"), set(map(tuple, entries(sparing, "drawn")))
        assert facts(result) == facts(expected)
        assert sorted(shown) == sorted(entries(whole, "shown"))
        assert all(step == frame for hook in hooks for step, frame in hook.frames)
        if any(own is None or "render" in own for own in roles):
            assert drawn == set(map(tuple, entries(whole, "drawn")))
            return
        # An env cannot be told that its episode is about to end, nor how long a chunk will be that
        # has not come yet. So what is wanted is what is read if it goes on to the cap.
        if "lengths" in attributes and (options["prefetch_lead"] or has_stacks(offsets)):
            return
        rlmesh.run(
            model(endless := f"{folder}/endless"), Studio(endless), **options | {"seeds": [99]}
        )
        read = {(r, t) for *_, steps in entries(endless, "shown") for r in steps for t in steps[r]}
        watched = [role for hook in hooks for role in hook.cameras]
        read |= {(role, t) for role in watched for t in range(options["max_episode_steps"])}
        read |= {(role, 0) for role in ROLES}
        lengths = {episode.seed: episode.steps for episode in result.episodes}
        assert drawn == {(seed, r, t) for seed in lengths for r, t in read if t <= lengths[seed]}


def has_stacks(offsets):
    return any(len(own) > 1 for own in (offsets or {}).values())


@settings(max_examples=250)
@given(cases())
def test_the_model_gets_what_it_would_with_every_frame_drawn_and_nothing_else_is(case):
    check("local", *case)


@pytest.mark.parametrize("way", ["async", "served env", "served model", "served env, served model"])
@settings(max_examples=50)
@given(cases())
def test_so_it_is_in_every_way_of_running(way, case):
    check(way, *case)


@settings(max_examples=4)
@given(cases())
def test_so_it_is_on_workers(case):
    check("workers", *case)


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


def steps_drawn(log):
    return sorted({step for _, _, step in entries(log, "drawn")})


def test_a_stack_on_chunks_of_unknown_length_draws_only_the_end_of_each(log):
    rlmesh.run(viewer_of(log, {FRONT: (-1, 0)}), Studio(log), seeds=[9], execution_horizon=4)

    assert steps_drawn(log) == [0, 3, 4, 7, 8]


def test_gymnasiums_own_wrappers_let_frames_be_skipped_after_the_step_that_they_check(log):
    env = gym.wrappers.PassiveEnvChecker(Studio(log))
    env = gym.wrappers.TimeLimit(gym.wrappers.OrderEnforcing(env), 100)

    rlmesh.run(viewer_of(log), env, seeds=[7], execution_horizon=4)

    assert steps_drawn(log) == [0, 1, 4]


class Brightened(Studio):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation | {"wrist": observation["wrist"] | 0}, *rest


class Forwarding:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


@pytest.mark.parametrize("make", [Brightened, lambda log: Forwarding(Studio(log))])
def test_code_that_does_not_know_of_skipping_gets_every_frame(log, make):
    rlmesh.run(viewer_of(log), make(log), seeds=[5], execution_horizon=4)

    assert steps_drawn(log) == [0, 1, 2, 3, 4, 5]


def test_whoever_steps_by_hand_gets_every_frame_also_after_a_run(log, place):
    env = Studio(log)
    with rlmesh.session(viewer_of(log), place(env), execution_horizon=4) as session:
        session.run(seeds=[3])
        observation, _ = session.reset(seed=9)
        for step in range(1, 7):
            observation, *_ = session.step(session.predict(observation))
            assert observation["wrist"].max() == observation["pixels"]["front"].min() == step + 1

    assert not env.unread


def test_an_env_that_fails_in_a_step_is_left_drawing_everything(log):
    class Failing(Studio):
        def draw(self, camera):
            return 1 / 0 if self.t == 2 else super().draw(camera)

    with pytest.raises(ZeroDivisionError):
        rlmesh.run(viewer_of(log), env := Failing(log), seeds=[9], execution_horizon=4)

    assert not env.unread


def test_a_resumed_run_replays_its_episode_without_drawing_more(log, tmp_path):
    task = {"only": rlmesh.Task(Studios, {"log": log})}
    keywords = {"seeds": [9], "execution_horizon": 4, "out": tmp_path / "run"}
    model = viewer_of(str(tmp_path / "shown"))
    rlmesh.run_suite(model, task, **keywords)
    first = entries(log, "drawn")

    rlmesh.run_suite(model, task, **keywords | {"force_resume": True})

    assert len(entries(log, "drawn")) > len(first)
    assert steps_drawn(log) == [0, 4, 8]


def test_a_hook_is_not_shown_the_frames_that_no_hook_has_asked_for(log):
    rlmesh.run(viewer_of(log), AlwaysDrawn(Studio(log)), seeds=[2], hooks=(hook := Reads([WRIST])))

    event = hook.events[1]
    assert (event.observation["pixels"], event.observation["t"]) == ({"front": None}, 1)
    with pytest.raises(ValueError, match="add it to needed_roles"):
        event.read(FRONT)
    with pytest.raises(TypeError, match="list of roles"):
        rlmesh.run(viewer_of(log), Studio(log), hooks=Reads(WRIST))


@pytest.mark.parametrize(("roles", "trips"), [((), 2), (["x/time"], 2), (None, 5)])
def test_a_hook_that_does_not_render_leaves_a_chunk_in_one_round_trip(serve, roles, trips):
    def play(hook):
        hook.cameras, model = [], remembering(batched=False)
        result = rlmesh.run(model, serve(Varied()), seeds=[4], execution_horizon=3, hooks=hook)
        sizes = next(row for row in result.telemetry if (row.op, row.unit) == ("env.step", "bytes"))
        return [(event.reward, event.action.tolist()) for event in hook.events], sizes.count

    hook = Reads(roles)
    assert play(hook) == (play(Reads(None))[0], trips)
    if roles == ():
        assert {(event.observation, event.render) for event in hook.events} == {(None, None)}
        with pytest.raises(ValueError, match="read nothing"):
            hook.events[0].read("x/time")
    else:
        assert [event.read("x/time")[0] for event in hook.events] == [0, 1, 2, 3, 4]


def test_one_hook_that_needs_observations_gets_them_for_all():
    hooks = [Reads(()), Reads(["x/time"])]

    rlmesh.run(remembering(batched=False), Varied(), seeds=[2], execution_horizon=3, hooks=hooks)

    assert [[e.read("x/time")[0] for e in hook.events] for hook in hooks] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(("per_frame", "verdict"), [(0, "PASS"), (1, "FAIL")])
def test_check_finds_an_env_whose_episode_depends_on_what_it_draws(cli, write, per_frame, verdict):
    write(f"""
        import studio

        class Noisy(studio.Studio):
            def reset(self, *, seed=None, options=None):
                self.draws = 0
                return super().reset(seed=seed + 9)

            def draw(self, camera):
                self.draws += {per_frame} * (camera not in self.unread)
                return super().draw(camera)

            def observe(self):
                observation = super().observe()
                return observation | {{"t": observation["t"] + self.draws}}

        env = Noisy("log")
    """)

    assert f"{verdict}  skipping" in cli("check", "env.py", status=per_frame).stdout
