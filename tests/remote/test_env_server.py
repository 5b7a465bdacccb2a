"""EnvServer and RemoteEnv."""

import signal
import socket
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from rigs import TAGS, Camera, Clock, Gated, factory_of, idle, same

import rlmesh
from rlmesh import EnvironmentException, EnvServer, RemoteEnv, ServeOptions


class Echo(Clock):
    """Observes, and reports, whatever it is told to."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (2,))
    info = property(lambda self: {})

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, "f4"), options or {}

    def step(self, action):
        return action, 0, False, False, self.info


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_remote_env_is_a_gymnasium_env(serve):
    with RemoteEnv(serve(gym.make("CartPole-v1")).address) as env:
        check_env(env, skip_render_check=True, skip_close_check=True)
        wrapped = gym.wrappers.TimeLimit(env, 1)
        wrapped.reset(seed=0)
        assert wrapped.step(np.int64(0))[3]
        assert env.env_contract.to_dict()["id"] == "CartPole-v1"
        assert env.observation_space == gym.make("CartPole-v1").observation_space
        assert (env.metadata["render_fps"], env.render()) == (50, None)


async def test_a_handle_has_async_twins(serve):
    server = serve(Camera(render_mode="rgb_array"), allow_remote_shutdown=True)
    async with await RemoteEnv.connect_async(server.address) as env:
        await env.reset_async(seed=0)
        assert (await env.step_async([0]))[0]["t"] == 1
        assert same(await env.render_async(), np.full((4, 6, 3), 101, np.uint8))
        assert await env.shutdown_async()
    assert server.wait(10)


def test_addresses(tmp_path, serve):
    port = free_port()
    for where in (port, str(port), f"127.0.0.1:{port}", f"tcp://127.0.0.1:{port}"):
        with EnvServer(Clock(), where) as server:
            assert server.address == f"tcp://127.0.0.1:{port}"
    path = tmp_path / "s"
    assert serve(Clock(), f"unix://{path}").address == f"unix://{path}"
    with RemoteEnv(path=path) as env:
        assert env.reset()[1] == {"t": 0}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"address": "5555", "port": 1}, "cannot be combined"),
        ({"path": "/tmp/s", "host": "localhost"}, "cannot be combined"),
        ({"address": "https://localhost:1"}, "not an address"),
        ({"address": "localhost"}, "not an address"),
        ({"port": 70000}, "not an address"),
        ({"path": "/" + "x" * 200}, "103 bytes"),
        ({"host": "0.0.0.0"}, "token.*allow_anonymous"),
        ({"device": "cpu"}, r"device=\.\.\. requires"),
        ({"tags": TAGS}, "observation"),
        ({"options": ServeOptions(max_message_bytes=3)}, "4 bytes.*3.*max_message_bytes"),
    ],
)
def test_a_server_that_cannot_work_is_refused_at_once(keywords, message):
    with pytest.raises(ValueError, match=message):
        EnvServer(Clock(), **keywords)


@pytest.mark.parametrize("name", ["idle", "drain", "close"])
def test_timeouts_must_be_positive(name):
    with pytest.raises(ValueError, match="must be positive"):
        ServeOptions(**{f"{name}_timeout_seconds": 0})


@pytest.mark.parametrize("unix", [False, True])
def test_a_second_server_on_one_address_fails_and_says_why(serve, tmp_path, unix):
    first = serve(Clock(), f"unix://{tmp_path}/s" if unix else None)
    factory = factory_of(Clock)
    with pytest.raises(RuntimeError, match=r"server error: .*already in use"):
        EnvServer(factory, first.address)
    assert factory.made == []
    assert idle().run(first).total_steps == 3


def test_the_life_of_a_server():
    server = EnvServer(env := Clock())
    with pytest.raises(RuntimeError, match="before start"):
        server.wait()
    server.start()
    with pytest.raises(RuntimeError, match="already"):
        server.start()
    with pytest.raises(ValueError, match="timeout"):
        server.wait(float("nan"))
    with RemoteEnv(server.address) as handle:
        assert (handle.shutdown(), server.wait(0)) == (False, False)
    server.shutdown()
    server.shutdown()
    assert (server.wait(0), env.closes) == (True, 1)


@pytest.mark.parametrize("closes", [True, False])
def test_a_server_that_never_started_closes_its_env_on_the_callers_thread(closes):
    with EnvServer(env := Clock(), close_env_on_shutdown=closes):
        pass
    assert env.threads == ({threading.get_ident()} if closes else set())


def test_serve_calls_the_env_on_its_own_thread():
    server = EnvServer(env := Camera(), options=ServeOptions(allow_remote_shutdown=True))
    client = threading.Thread(target=lambda: idle().run(server.address, close_env=True))
    client.start()
    server.serve()
    client.join()
    assert (env.threads, len(env.actions), env.closes) == ({threading.get_ident()}, 3, 1)


def test_an_idle_server_stops_itself(serve):
    assert serve(Clock(), idle_timeout_seconds=0.05).wait(10)


def test_shutdown_lets_a_step_in_flight_finish(serve, gate):
    server, results = serve(Gated(gate)), []
    with RemoteEnv(server.address) as env:
        env.reset(seed=0)
        (stepper := threading.Thread(target=lambda: results.append(env.step([0])))).start()
        gate.entered.wait(10)
        (stopper := threading.Thread(target=server.shutdown)).start()
        assert not server.wait(0.05)
        gate.open()
        stepper.join()
        stopper.join()
    assert results[0][0] == 1


def test_clients_take_turns_on_an_env_object(serve):
    address = serve(Clock()).address
    with RemoteEnv(address) as first, RemoteEnv(address) as second:
        first.reset()
        with pytest.raises(ConnectionError, match="active Join session"):
            second.reset()
        first.step([0])
        first.close()
        with RemoteEnv(address) as new, pytest.raises(EnvironmentException, match="reset"):
            new.step([0])
        assert second.reset()[0] == 0
        with pytest.raises(ConnectionError, match="closed"):
            first.reset()


def test_a_factory_gives_each_client_a_fresh_env_up_to_a_limit(serve):
    factory = factory_of(Clock)
    server = serve(factory, max_sessions=2)
    first, second, third = (RemoteEnv(server.address) for _ in range(3))
    first.reset(seed=1)
    second.reset(seed=2)
    with pytest.raises(ConnectionError, match="max_sessions"):
        third.reset()
    first.close()
    third.reset(seed=3)
    server.shutdown()

    assert [env.resets for env in factory.made] == [[(seed, None)] for seed in (1, 2, 3)]
    assert {(env.closes, len(env.threads)) for env in factory.made} == {(1, 1)}


def test_an_env_that_raises_sends_its_traceback_and_the_next_reset_works(serve):
    with RemoteEnv(serve(Clock(flags=[True])).address) as env:
        env.reset()
        env.step([0])
        with pytest.raises(EnvironmentException, match=r"(?s)IndexError.*rigs\.py.*in step"):
            env.step([0])
        env.reset()
        assert env.step([0])[2]


def test_a_bad_action_is_refused_and_the_episode_goes_on(serve):
    with RemoteEnv(serve(served := Clock()).address) as env:
        env.reset()
        for action, message in (([np.nan], "action holds NaN"), ([[0]], r"shape \(1, 1\)")):
            with pytest.raises(ValueError, match=message):
                env.step(action)
        env.step([1])
    assert served.actions == [1]


def test_values_out_of_bounds_pass_and_are_reported_once_for_each_leaf(serve):
    model = rlmesh.Model(lambda observation: np.array([0, 2.5]))
    with pytest.warns(UserWarning, match="element 1 is 2.5") as caught:
        result = model.run(serve(Echo()), episodes=2, max_episode_steps=3)
    assert [str(warning.message) for warning in caught] == list(result.advisories)
    assert [advisory.split()[0] for advisory in result.advisories] == ["action", "observation"]


def test_the_validation_policy_can_reject_or_skip(serve, monkeypatch):
    model, address = rlmesh.Model(lambda observation: [0, 2]), serve(Echo()).address
    monkeypatch.setenv("RLMESH_VALIDATION_POLICY", "off")
    assert model.run(address, max_episode_steps=1).advisories == ()
    monkeypatch.setenv("RLMESH_VALIDATION_POLICY", "strict")
    with pytest.raises(ValueError, match="action is out of bounds"):
        model.run(address, max_episode_steps=1)


def test_options_and_infos_arrive_whole(serve):
    options = {"z": 2**70, 1: (np.float32(2), b"x"), "a": {"n": None, "m": np.eye(70)}}
    with RemoteEnv(serve(Echo()).address) as env:
        assert same(env.reset(options=options)[1], options)


def test_an_info_that_is_not_plain_data_warns_once_for_each_key_and_the_run_goes_on(serve):
    deep = []
    for _ in range(100):
        deep = [deep]

    class Odd(Echo):
        info = {"set": {1}, "deep": deep, "is_success": True}  # noqa: RUF012
        info["self"] = info

    with pytest.warns(UserWarning, match="plain data") as caught:
        result = rlmesh.run(rlmesh.RANDOM_SAMPLE, serve(Odd()), max_episode_steps=3)
    assert [str(w.message).split()[0] for w in caught] == [
        f"info[{k!r}]" for k in ("set", "deep", "self")
    ]
    assert result.success_rate == 1


def test_a_reply_over_the_limit_is_refused_and_the_server_lives(serve):
    class Chatty(Echo):
        info = property(lambda self: {"big": np.zeros(10_000)})

    for server, limit in (
        (serve(Chatty(), max_message_bytes=9000), 2**30),
        (serve(Chatty()), 9000),
    ):
        with RemoteEnv(server.address, max_message_bytes=limit) as env:
            env.reset()
            with pytest.raises((ValueError, EnvironmentException), match="max_message_bytes"):
                env.step([0, 0])
            env.reset()


def test_a_step_that_times_out_needs_a_reset(serve, gate):
    with RemoteEnv(serve(Gated(gate)).address, request_timeout_seconds=0.5) as env:
        env.reset(seed=0)
        with pytest.raises(TimeoutError, match="request_timeout_seconds"):
            env.step([0])
        gate.open()
        with pytest.raises(EnvironmentException, match="reset"):
            env.step([0])
        assert env.reset(seed=1)[0] == 0


def test_a_server_that_is_starting_is_waited_for_but_not_for_ever(serve):
    port = free_port()
    with pytest.raises(ConnectionError, match=f"127.0.0.1:{port}"):
        RemoteEnv(port, connect_timeout_seconds=0.2)
    threading.Timer(0.1, serve, [Clock(), port]).start()
    RemoteEnv(port).close()


def test_a_listener_that_never_answers_is_a_timeout():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(TimeoutError):
        RemoteEnv(mute.getsockname()[1], connect_timeout_seconds=0.2)


def test_a_killed_server_fails_the_step_and_reset_dials_again(spawn):
    server = spawn("CartPole-v1")
    port = server.address.rpartition(":")[2]
    with RemoteEnv(server.address) as env:
        first, _ = env.reset(seed=0)
        server.kill()
        server.wait()
        for _ in range(2):
            with pytest.raises(ConnectionError, match=server.address):
                env.step(0)
        server = spawn("CartPole-v1", port=port)
        assert same(env.reset(seed=0)[0], first)
        server.kill()
        server.wait()
        spawn("Acrobot-v1", port=port)
        with pytest.raises(ConnectionError):
            env.step(0)
        with pytest.raises(rlmesh.ProtocolException, match="another env"):
            env.reset()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_closes_the_env_and_sets_the_exit_status(spawn, write, number, status):
    server = spawn(
        write("""
            import rigs
            class Loud(rigs.Clock):
                def close(self):
                    print("closed")
            env = Loud()
        """)
    )
    with RemoteEnv(server.address) as env:
        env.reset()
        server.send_signal(number)
        assert server.wait(20) == status
    assert (server.stdout.read(), server.log.read_text().strip()) == ("closed\n", "")


def test_a_started_server_does_not_hold_up_exit_even_mid_step(python):
    done = python("""
        import threading, rigs, rlmesh
        gate = rigs.Gate()
        server = rlmesh.EnvServer(rigs.Gated(gate))
        server.start()
        threading.Thread(target=lambda: rigs.idle().run(server, seeds=[0]), daemon=True).start()
        gate.entered.wait()
    """)
    assert done.stderr == ""


def test_a_proxy_variable_does_not_capture_loopback(serve, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert idle().run(serve(Clock())).total_steps == 3


def test_a_token_is_required_once_set(serve, monkeypatch):
    server = serve(Clock(), token="sesame")
    for token in (None, "wrong"):
        with pytest.raises(ConnectionError, match="token"):
            RemoteEnv(server.address, token=token)
    monkeypatch.setenv("RLMESH_TOKEN", "sesame")
    assert idle().run(server.address).total_steps == 3


def test_each_run_on_a_handle_hears_its_own_advisories(serve):
    with RemoteEnv(serve(Echo()).address) as env:
        for _ in range(2):
            with pytest.warns(UserWarning, match="out of bounds"):
                assert rlmesh.Model(lambda obs: [0, 2]).run(env, max_episode_steps=1).advisories


@pytest.mark.parametrize("action", [([np.nan],), ([0, 0],), "junk", 5])
def test_the_items_of_a_sequence_are_checked_too(serve, action):
    served = Clock()
    served.action_space = gym.spaces.Sequence(gym.spaces.Box(-1, 1, (1,)))
    with RemoteEnv(serve(served).address) as env:
        env.reset()
        with pytest.raises(ValueError, match="action"):
            env.step(action)
        assert env.step(([0.5],))[0] == 1


def test_an_env_may_end_a_child_that_it_forked(spawn, write):
    server = spawn(
        write("""
            import multiprocessing, time, rigs
            class Forking(rigs.Clock):
                def reset(self, **keywords):
                    fork = multiprocessing.get_context("fork")
                    ready = fork.Event()
                    child = fork.Process(target=lambda: ready.set() or time.sleep(60))
                    child.start()
                    ready.wait()
                    child.terminate()
                    child.join()
                    return super().reset()
            env = Forking()
        """)
    )
    assert idle().run(server.address, episodes=20).num_episodes == 20
