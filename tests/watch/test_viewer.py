"""The viewer's keys, guards and failures. tests/screens looks at it in a browser and a terminal."""

import base64
import contextlib
import http.client
import io
import json
import socket
import warnings

import numpy as np
import pytest
from films import BLUE, RED, Flipped, Set, looks, make_env
from PIL import Image
from rigs import Clock, idle, outcomes

import rlmesh


@pytest.fixture
def page():
    """Makes requests of a viewer at `page.view`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path="/state", key=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(
            "GET" if key is None else "POST",
            path if key is None else "/key",
            headers=headers | ({"X-Key": key} if key else {}),
        )
        with contextlib.closing(connection):
            response = connection.getresponse()
            body = response.read()
        return (
            json.loads(body)
            if (path, key, response.status) == ("/state", None, 200)
            else response.status
        )

    ask.view, ask.port = rlmesh.View("http", port, fps=1000, format="png"), port
    return ask


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data.partition(",")[2]))))


def test_a_session_shows_each_source_beside_what_the_model_sees(page, place, host):
    with rlmesh.session(host(Flipped()), place(Set()), view=page.view) as session:
        observation, _ = session.reset(seed=2)
        assert page()["pictures"][0][0] == "render, 32x32"
        page(key="2")
        session.step(session.predict(observation))

        state = page()

    assert state["sources"] == ["render", "image/primary", "image/wrist"]
    assert state["figures"] == {"step": "1", "reward": "0.5", "success": "yes"}
    (_, raw), (caption, adapted) = state["pictures"]
    assert caption == "the model's pixels, 32x24 float32 chw rgb"
    assert looks(pixels(raw)[0], RED)
    assert looks(pixels(adapted)[0], BLUE)
    with pytest.raises(ConnectionRefusedError):
        page()


class Presses(rlmesh.RunHooks):
    def __init__(self, page, keys):
        self.page, self.keys = page, keys

    def on_step(self, event):
        if key := self.keys.get((event.episode, event.step)):
            self.page(key=key)


def test_n_ends_the_episode_and_q_the_run_and_a_resumed_run_plays_them_again(page, run, tmp_path):
    hooks, keywords = (
        Presses(page, {(0, 1): "n", (2, 0): "q"}),
        {"seeds": range(5), "out": tmp_path},
    )

    result = run(Flipped, Set(), view=page.view, hooks=hooks, **keywords)

    assert [(e.steps, e.truncated, e.cut_short) for e in result.episodes] == [
        (3, True, True),
        (5, False, False),
        (2, True, True),
    ]
    assert result.num_missing == 2
    assert "cut short" in str(result)
    resumed = run(Flipped, Set(), **keywords)
    assert (resumed.total_steps, resumed.advisories) == (25, ())


@pytest.mark.parametrize("workers", [1, 2])
def test_q_ends_a_suite(workers, page):
    tasks, hooks = (
        dict.fromkeys("abcdef", lambda: make_env(pause=0.01)),
        Presses(page, {(1, 0): "q"}),
    )

    suite = rlmesh.run_suite(
        Flipped, tasks, episodes=3, workers=workers, view=page.view, hooks=hooks
    )

    assert 2 <= suite.num_episodes <= 4


def test_another_sites_page_can_neither_read_nor_press(page):
    with rlmesh.session(Flipped, Set(), view=page.view) as session:
        observation, _ = session.reset()
        refused = [
            page(Host="rebound.example.org"),
            page(Origin="https://example.org"),
            page(Sec_Fetch_Site="cross-site"),
            page(key="q", Origin="http://127.0.0.1:1"),
            page(key="q", Host="rebound.example.org", Origin="http://rebound.example.org"),
            page(key=""),
        ]
        session.step(session.predict(observation))

        assert (refused, session.done, page("/../viewer.py")) == ([403] * 6, False, 404)


def test_a_failing_viewer_warns_and_changes_nothing(page, run):
    class Blind(Set):
        def render(self):
            raise RuntimeError("no display")

    def check(env, view, message, model=Flipped):
        with pytest.warns(UserWarning, match=message):
            result = run(model, env, seeds=range(2), view=view)
        assert outcomes(result) == outcomes(run(model, env, seeds=range(2)))

    check(Blind(), page.view, "no display")
    check(Clock(), page.view, "no frames", idle())
    check(Set(), True, "not a terminal")
    check(Set(), rlmesh.View("http", 0, source="side"), "no source 'side'")
    with socket.create_server(("127.0.0.1", page.port)):
        check(Set(), page.view, "in use")
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("error")
        assert run(Flipped, Blind(), view=page.view).total_steps == 5


@pytest.mark.parametrize(
    "view", ["web", "http:", "http:70000", "terminal:1", 1, {"fps": 0}, {"format": "gif"}]
)
def test_bad_views_are_refused(view):
    with pytest.raises(ValueError, match="view"):
        rlmesh.session(Flipped, Set(), view=rlmesh.View(**view) if isinstance(view, dict) else view)
