"""A vector env's autoreset mode is known, given or refused, and `rlmesh check` tests it."""

import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from rigs import Clock, factory_of, idle

import rlmesh
from rlmesh._check.env_autoreset import check_autoreset
from rlmesh._envs.env import Env

MODES = ["next_step", "same_step", "disabled"]


class Lanes(gym.Env):
    """Three lanes that restart in `mode`, and do not say so. Steps pay `pay`."""

    num_envs = 3
    single_observation_space = spaces.Box(-np.inf, np.inf, (1,))
    single_action_space = Clock.action_space

    def __init__(self, mode, lengths=(2, 3, 5), pay=1.0, spread=0.0):
        self.mode, self.lengths, self.pay, self.spread = mode, np.array(lengths), pay, spread
        self.t, self.x, self.ends = np.zeros((3, 3))

    def restart(self, lanes):
        self.t[lanes] = 0
        self.x[lanes] = self.spread * self.np_random.random(3)[lanes]
        self.ends[lanes] = (self.lengths + self.spread * self.np_random.random(3))[lanes]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if isinstance(seed, int) else None)
        mask = (options or {}).get("reset_mask") if self.mode == "disabled" else None
        self.restart(slice(None) if mask is None else mask)
        return self.x[:, None].astype("f4"), {}

    def step(self, actions):
        restarting = (self.t >= self.ends) & (self.mode == "next_step")
        self.t += 1
        self.x += 1 + actions[:, 0]
        self.restart(restarting)
        ended = self.t >= self.ends
        self.restart(ended & (self.mode == "same_step"))
        return self.x[:, None].astype("f4"), self.pay * ~restarting, ended, np.zeros(3, bool), {}


def scores(result):
    return {(episode.steps, episode.reward) for episode in result.episodes}


WHOLE = {(2, 2), (3, 3), (5, 5)}


@pytest.mark.parametrize("mode", MODES)
def test_an_undeclared_mode_is_refused_until_it_is_given(run, mode):
    for env in (Lanes(mode), factory_of(lambda: Lanes(mode))):
        with pytest.raises(ValueError, match="declares no autoreset mode; pass autoreset="):
            run(idle(), env, episodes=12)
        assert scores(run(idle(), env, episodes=12, autoreset=mode)) == WHOLE


@pytest.mark.parametrize("mode", MODES)
def test_so_it_is_by_a_server(mode):
    for env in (Lanes(mode), factory_of(lambda: Lanes(mode))):
        with pytest.raises(ValueError, match="declares no autoreset mode"):
            rlmesh.EnvServer(env)
        (server := rlmesh.EnvServer(env, autoreset=mode)).start()
        try:
            assert scores(rlmesh.run(idle(), server.address, episodes=12)) == WHOLE
        finally:
            server.shutdown()


def source_of(mode):
    return f"""
    import runpy
    def make_env():
        return runpy.run_path({__file__!r})["Lanes"]({mode!r})
    """


def test_the_serve_command_takes_a_mode(spawn, write):
    server = spawn(write(source_of("same_step")), "--autoreset", "same_step")
    assert scores(rlmesh.run(idle(), server.address, episodes=12)) == WHOLE


def test_a_mode_that_contradicts_the_envs_own_is_refused(place):
    with pytest.raises(ValueError, match="own mode is 'next_step'"):
        rlmesh.run(idle(), place(gym.vector.SyncVectorEnv([Clock] * 2)), autoreset="same_step")


def test_the_keyword_overrules_a_server_without_our_extensions(serve, monkeypatch):
    monkeypatch.setattr("rlmesh._remote.client.env_client._OFFERS", frozenset())
    env = Lanes("same_step")
    env.metadata = {"autoreset_mode": "NextStep"}
    result = rlmesh.run(idle(), serve(env).address, episodes=12, autoreset="same_step")
    assert scores(result) == WHOLE


def test_a_mode_that_another_env_left_in_gymnasiums_metadata_does_not_count(monkeypatch):
    monkeypatch.setitem(gym.Env.metadata, "autoreset_mode", "NextStep")
    for env in (Lanes("same_step"), factory_of(lambda: Lanes("same_step"), success="any")):
        with pytest.raises(ValueError, match="declares no autoreset mode"):
            rlmesh.run(idle(), env)


def library_env(module, mode, **members):
    return type("Library", (Lanes,), {"__module__": module, **members})(mode)


def test_isaac_labs_lanes_are_found_inside_the_wrappers_of_gym_make():
    env = gym.wrappers.OrderEnforcing(library_env("isaaclab.envs.direct_rl_env", "same_step"))
    assert scores(rlmesh.run(idle(), env, episodes=12)) == WHOLE


def test_maniskill_restarts_only_with_auto_reset_whatever_it_declares():
    module, metadata = "mani_skill.vector.wrappers.gymnasium", {"autoreset_mode": "SameStep"}
    env = library_env(module, "same_step", metadata=metadata, auto_reset=True)
    assert scores(rlmesh.run(idle(), env, episodes=12)) == WHOLE
    with pytest.raises(ValueError, match="auto_reset=True"):
        rlmesh.run(idle(), library_env(module, "disabled", metadata=metadata, auto_reset=False))


@pytest.mark.parametrize(("mode", "declared"), list(itertools.product(MODES, MODES)))
@pytest.mark.parametrize("pay", [0, 1])
@pytest.mark.parametrize("spread", [0, 9])
def test_check_passes_only_a_true_declaration(mode, declared, pay, spread):
    env = Env(Lanes(mode, pay=pay, spread=spread), autoreset=declared)
    finding = check_autoreset(env, range(500))
    assert finding.verdict == ("pass" if mode == declared else "fail"), finding


def test_check_sees_restarts_in_a_disabled_env_that_does_obey_its_mask():
    class Masked(Lanes):
        def reset(self, *, seed=None, options=None):
            self.mode = "disabled"
            start, self.mode = super().reset(seed=seed, options=options), "next_step"
            return start

    assert check_autoreset(Env(Masked(None), autoreset="disabled"), range(99)).verdict == "fail"


def test_the_check_command_names_the_mode_that_it_sees(cli, write):
    path = write(source_of("same_step"))
    for flags in ([], ["--autoreset", "next_step"]):
        checks = json.loads(cli("check", path, "--json", *flags, status=1).stdout)["checks"]
        (finding,) = (check for check in checks if check["name"] == "autoreset")
        assert finding["verdict"] == "fail"
        assert "behaves as 'same_step'" in finding["detail"]
