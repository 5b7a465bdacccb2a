"""The viewer in tmux."""

import shlex
import subprocess

import pytest
from crew import eventually
from rigs import RLMESH

RED_ABOVE, ENDLESS = "38;2;200;30;30", '{"steps": 99999, "pause": 0.01}'
RUN = [*RLMESH, "run", "films:Flipped", "films:make_env", "--seeds", "0..9", "--out", "out"]


@pytest.fixture
def tmux(tmp_path):
    def call(*arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", tmp_path / "tmux", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def shows(text):
        eventually(lambda: text in call("capture-pane", "-p", "-e"))
        return call("capture-pane", "-p")

    call("new-session", "-d", "-x", "110", "-y", "30", "-c", tmp_path, "PS1='$ ' sh")
    call.shows, call.type = shows, lambda *keys: call("send-keys", *keys)
    yield call
    call("kill-server")


@pytest.mark.parametrize(("key", "status"), [("q", 1), ("Escape", 1), ("C-c", 130)])
def test_it_draws_switches_skips_and_gives_the_terminal_back(key, status, tmux):
    tmux.type(shlex.join([*RUN, "--env-kwargs", ENDLESS, "--view", "terminal"]), "Enter")

    assert "\u2580" * 20 in tmux.shows("[1 render]")
    tmux.type("Tab")
    tmux.shows("[2 image/primary]")
    screen = tmux.shows(RED_ABOVE)
    assert "the model's pixels" in screen
    assert "success yes" in screen
    tmux.type("n")
    tmux.shows("seed 1")
    tmux.type(key)
    tmux.shows("Saved in out")

    tmux.type("echo status $?; stty -a", "Enter")
    screen = tmux.shows("icanon")
    assert f"status {status}" in screen
    assert not any(trace in screen for trace in ("\u2580", "-icanon", "-echo "))


def test_replay_shows_the_episode_and_then_its_verdict(tmux, cli):
    cli(*RUN[len(RLMESH) :], "--env-kwargs", '{"steps": 60}')

    tmux.type(shlex.join([*RLMESH, "replay", "out", "--episode", "3"]), "Enter")

    assert "seed 3" in tmux.shows("[1 render]")
    tmux.shows("Episode 3 reproduced")
