"""Served models. tests/models/test_model.py runs much of its suite through one too."""

import asyncio
import signal
import threading

import numpy as np
import pytest
from rigs import (
    Camera,
    Clock,
    Counter,
    Watcher,
    idle,
    model_with,
    same,
    spec_of,
)

import rlmesh
import rlmesh.adapters as adapt
from rlmesh import RemoteModel


def test_a_served_model_sees_and_returns_the_very_same_values(run, serve, place):
    seen = []
    model = rlmesh.Model(lambda obs: seen.append(obs) or np.array([0.1]), spec=rlmesh.NO_ADAPTER)
    result = run(RemoteModel(serve(model).address), place(Camera(1)), hooks=(watcher := Watcher()))
    assert same(seen, [watcher.steps[0].observation])
    assert same(watcher.steps[0].action, np.array([0.1]))
    assert {"endpoint.user", "request.bytes"} < {
        r.metric for r in result.telemetry if r.component == "model"
    }


def test_the_instruction_and_the_advisories_cross_the_wire(serve):
    seen = []
    blank = adapt.Image(adapt.IMAGE_WRIST, size=2, channels=3, optional=True)
    model = rlmesh.Model(
        lambda obs: seen.append(obs["text"]) or [0],
        spec=spec_of(text=adapt.Text(adapt.INSTRUCTION), wrist=blank),
    )
    with pytest.warns(UserWarning, match="running un-chunked"):
        local, served = (
            target.run(Camera(1), instruction="lift", execution_horizon=2)
            for target in (model, RemoteModel(serve(model).address))
        )
    assert seen == ["lift", "lift"]
    assert len(served.advisories) == 2
    assert served.advisories == local.advisories


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"spec": spec_of(p=adapt.State(adapt.EEF_POS))}, "no usable counterpart"),
        ({}, "has spec=None"),
        ({"spec": rlmesh.NO_ADAPTER, "native_chunk": 1}, "native_chunk=1"),
    ],
)
def test_a_model_that_does_not_fit_says_so_before_any_episode(serve, members, message):
    remote = RemoteModel(serve(model_with(predict_chunk=lambda self, obs: [], **members)).address)
    with pytest.raises(rlmesh.AdapterResolutionError, match=message):
        remote.run(env := Camera(), execution_horizon=2)
    assert env.resets == []


def test_a_model_that_raises_fails_that_run_and_the_server_lives(run, serve):
    remote = RemoteModel(
        serve(rlmesh.Model(lambda obs, context: [1 / context["episode_seed"]])).address
    )
    with pytest.raises(RuntimeError, match="model error: ZeroDivisionError") as caught:
        run(remote, Clock(), seeds=[1, 0])
    assert caught.value.partial_result.num_episodes == 1
    assert run(remote, Clock(), seeds=[2**64 - 1]).total_steps == 3


def test_an_action_of_the_wrong_shape_is_named(serve):
    with pytest.raises(RuntimeError, match=r"model error: action has shape \(2,\)"):
        RemoteModel(serve(rlmesh.Model(lambda obs: [0, 0])).address).run(Clock())


def test_every_episode_ends_once_even_if_its_client_vanishes(serve, python):
    ended, three = [], threading.Event()

    def on_episode_end(episode_id):
        ended.append(episode_id)
        if len(ended) == 3:
            three.set()

    server = serve(rlmesh.Model(lambda obs, context: obs, on_episode_end=on_episode_end))
    python(f"""
        import os, rigs, rlmesh
        session = rlmesh.RemoteModel("{server.address}").session(rigs.Clock())
        session.reset()
        session.predict(session.reset()[0])
        session.predict(session.reset()[0])
        os._exit(0)
    """)
    assert three.wait(20)
    server.shutdown()
    assert len(set(ended)) == len(ended) == 3


def test_one_clients_close_leaves_the_others_state_alone(serve):
    def count(observation, context):
        context["state"]["n"] = context["state"].get("n", 0) + 1
        return [context["state"]["n"]]

    remote = RemoteModel(serve(rlmesh.Model(count)).address)
    with remote.session(Clock()) as staying:
        observation, _ = staying.reset()
        staying.predict(observation)
        remote.run(Clock())
        assert staying.predict(observation) == [2]


async def gather_behind(gate, remote, runs):
    """Starts `runs` while the model is held, so that their first predictions queue up together."""
    sessions = [remote.session(env, **options) for env, options in runs]
    starts = [(await session.reset_async(seed=i))[0] for i, session in enumerate(sessions)]
    first = asyncio.create_task(sessions[0].predict_async(starts[0]))
    await gate.reached()
    rest = [
        asyncio.create_task(s.predict_async(o))
        for s, o in zip(sessions[1:], starts[1:], strict=True)
    ]
    while sum(len(one.in_flight) for one in remote.server._service.sessions) < len(sessions):  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    gate.open()
    results = await asyncio.gather(first, *rest, return_exceptions=True)
    for session in sessions:
        await session.close_async()
    return results


def held(serve, gate, answer, **members):
    async def predict_batch(self, batch):
        await asyncio.to_thread(gate.hold)
        return answer(batch)

    server = serve(model_with(predict_batch=predict_batch, **members))
    remote = RemoteModel(server.address)
    remote.server = server
    return remote


async def test_clients_share_batches_whatever_their_instructions(serve, gate):
    batches = []

    def answer(batch):
        batches.append((sorted(batch["pair"][0]), batch["pair"][1].shape))
        return [[len(text)] for text in batch["pair"][0]]

    spec = spec_of(pair=(adapt.Text(adapt.INSTRUCTION), adapt.State("x/time")))
    runs = [(Camera(), {"instruction": text}) for text in ("a", "bb", "ccc")]
    assert await gather_behind(gate, held(serve, gate, answer, spec=spec), runs) == [1, 2, 3]
    assert batches == [(["a"], (1, 1)), (["bb", "ccc"], (2, 1))]


async def test_one_clients_bad_row_does_not_fail_the_others(serve, gate):
    class Poisoned(Clock):
        def observe(self):
            return np.array([13], np.float32)

    def answer(batch):
        assert 13 not in batch
        return batch + 1

    runs = [(Clock(), {}), (Clock(), {}), (Poisoned(), {}), (Clock(), {})]
    *_, before, poisoned, after = await gather_behind(gate, held(serve, gate, answer), runs)
    assert (before, after, type(poisoned)) == (1, 1, RuntimeError)


async def test_episodes_of_different_clients_take_turns_on_a_stateful_model(serve):
    remote, envs = RemoteModel(serve(rlmesh.Model(Counter)).address), [Clock(5) for _ in range(3)]
    with pytest.warns(UserWarning, match="take turns"):
        await asyncio.gather(*(remote.run_async(env, episodes=4) for env in envs))
    assert [env.actions for env in envs] == [[1, 2, 3, 4, 5] * 4] * 3


async def test_many_sessions_share_one_server(serve):
    remote = RemoteModel(serve(model_with(predict_batch=lambda self, batch: batch)).address)
    envs = [Clock(3 + i % 3) for i in range(64)]
    await asyncio.gather(*(remote.run_async(env, episodes=2) for env in envs))
    assert [env.actions for env in envs] == [list(range(env.steps)) * 2 for env in envs]


def test_a_hung_prediction_times_out_and_the_next_reset_dials_again(serve, gate):
    model = rlmesh.Model(lambda obs: gate.hold() or obs)
    with RemoteModel(serve(model).address).session(Clock(), request_timeout_seconds=0.3) as session:
        observation, _ = session.reset()
        with pytest.raises(TimeoutError, match="predict"):
            session.predict(observation)
        gate.open()
        with pytest.raises((ConnectionError, TimeoutError)):
            session.predict(observation)
        assert session.predict(session.reset()[0]) == 0


def test_serve_predicts_on_its_own_thread_and_closes_the_model():
    log = []
    model = rlmesh.Model(
        lambda obs: log.append(threading.get_ident()) or obs, on_close=lambda: log.append("closed")
    )
    server = rlmesh.ModelServer(model, options=rlmesh.ServeOptions(allow_remote_shutdown=True))
    remote = RemoteModel(server.address)
    threading.Thread(target=lambda: remote.run(Clock(1)) and remote.shutdown()).start()
    server.serve()
    assert log == [threading.get_ident(), "closed"]


def test_the_wrong_kind_of_server_is_named(serve):
    with pytest.raises(rlmesh.ProtocolException, match="another kind of server"):
        RemoteModel(serve(Clock()).address).run(Clock())
    with pytest.raises(rlmesh.ProtocolException, match="another kind of server"):
        rlmesh.RemoteEnv(serve(idle()).address)


def test_both_sides_from_the_command_line(spawn, cli, write):
    policy = write(
        """
        import rlmesh
        class Policy(rlmesh.Model):
            def load(self, gain: float = 0.0):
                self.gain = gain
            def predict(self, obs):
                return int(obs[2] + self.gain * obs[3] > 0)
        """,
        "model.py",
    )
    model, env = (
        spawn(policy, "--kwargs-json", '{"gain": 0.5}'),
        spawn("CartPole-v1", "--num-envs", 2),
    )
    assert "3 (1500 steps)" in cli("run", model.address, env.address, "--seeds", "0..2").stdout
    model.send_signal(signal.SIGTERM)
    assert (model.wait(20), model.log.read_text()) == (0, "")


async def test_a_failed_batch_leaves_no_mark_on_the_other_clients_state(serve, gate):
    async def predict_batch(self, batch, context):
        await asyncio.to_thread(gate.hold)
        for row in context:
            row["state"].setdefault("calls", []).append(1)
        assert 2 not in [row["episode_seed"] for row in context]
        return [[len(row["state"]["calls"])] for row in context]

    remote = RemoteModel((server := serve(model_with(predict_batch=predict_batch))).address)
    remote.server = server
    _, before, poisoned, after = await gather_behind(
        gate, remote, [(Clock(), {}) for _ in range(4)]
    )
    assert (before, after, type(poisoned)) == ([1], [1], RuntimeError)


def test_a_finished_session_does_not_hold_a_served_models_turn(serve):
    remote = RemoteModel(serve(rlmesh.Model(Counter)).address, request_timeout_seconds=20)
    with remote.session(Clock(1)) as resting:
        resting.step(resting.predict(resting.reset()[0]))
        assert remote.run(Clock()).total_steps == 3


def test_any_kind_of_exception_fails_only_its_own_request(serve):
    def predict(observation, context):
        if context["episode_seed"]:
            raise asyncio.CancelledError
        return observation

    remote = RemoteModel(serve(rlmesh.Model(predict)).address)
    with pytest.raises(RuntimeError, match="model error: CancelledError"):
        remote.run(Clock(), seeds=[1])
    assert remote.run(Clock()).total_steps == 3
