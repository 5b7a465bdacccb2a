"""Seeded faults at random points. Each run gives a clean run's episodes, or a documented error
that holds some of them and no others. CHAOS_SCHEDULES says how many to try."""

import asyncio
import contextlib
import os
import random
import signal
import threading
import time

import pytest
from faults import Proxy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from rigs import Clock, Gate, Varied, factory_of, model_with, outcomes, remembering

import rlmesh

SCHEDULES = int(os.environ.get("CHAOS_SCHEDULES", 25))
SEEDS = range(3, 15)
DOCUMENTED = (ConnectionError, TimeoutError, rlmesh.Cancelled)
model = remembering(batched=True)


class Trigger(rlmesh.RunHooks):
    """Strikes from another thread, a little after some episode has started."""

    def __init__(self, episode, delay, strike):
        self.episode, self.timer = episode, threading.Timer(delay, strike)

    def on_episode_start(self, *, episode, seed):
        if episode == self.episode:
            self.timer.start()


@pytest.mark.timeout(60 + 3 * SCHEDULES)
def test_any_schedule_of_faults_gives_right_episodes_or_a_documented_error(spawn, monkeypatch):
    commands = {
        "env": ["rigs:Varied"],
        "lanes": ["rigs:Varied", "--num-envs", 3],
        "model": ["runner.test_chaos:model"],
    }
    servers, endings = {}, set()
    clean = {h: outcomes(model.run(Varied(), seeds=SEEDS, execution_horizon=h)) for h in (1, 3)}

    for schedule in range(SCHEDULES):
        dice = random.Random(schedule)
        for name in commands.keys() - servers.keys():
            servers[name] = spawn(*commands[name], RLMESH_SAME_HOST="on")
        used = [dice.choice(["env", "lanes"]), *["model"] * dice.randrange(2)]
        victim, horizon, token = dice.choice(used), dice.choice([1, 3]), rlmesh.CancelToken()
        fault = dice.choices(
            ["kill", "freeze", "pause", "cancel", "cut", "drop", "delay"], [1, 3, 3, 4, 5, 2, 3]
        )[0]
        addresses, piece = {name: servers[name].address for name in used}, dice.randrange(1, 120)

        def strike(fault=fault, server=servers[victim], token=token):
            if fault == "cancel":
                token.cancel()
            elif fault in ("kill", "freeze", "pause"):
                server.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            if fault == "pause":
                time.sleep(0.05)
                server.send_signal(signal.SIGCONT)

        with contextlib.ExitStack() as stack:
            on_the_wire = fault in ("cut", "drop", "delay")
            monkeypatch.setenv(
                "RLMESH_SAME_HOST", "off" if on_the_wire else dice.choice(["on", "off"])
            )
            if on_the_wire:
                harm = 0.05 if fault == "delay" else fault
                proxy = Proxy(
                    addresses[victim],
                    lambda sent, at=piece, harm=harm: harm if sent == at + 8 else None,
                )
                addresses[victim] = stack.enter_context(contextlib.closing(proxy)).address
            trigger = Trigger(dice.randrange(len(SEEDS) // 2), dice.random() / 500, strike)
            options = {
                "seeds": SEEDS,
                "execution_horizon": horizon,
                "cancel": token,
                "hooks": trigger,
            }
            # Short only where something is meant to hang, so that a busy machine fails nothing.
            options["request_timeout_seconds"] = 0.4 if fault in ("freeze", "drop") else 60
            policy = rlmesh.RemoteModel(addresses["model"]) if "model" in used else model
            try:
                if dice.randrange(2):
                    result = asyncio.run(policy.run_async(addresses[used[0]], **options))
                else:
                    result = policy.run(addresses[used[0]], **options)
            except DOCUMENTED as error:
                kept, ending = outcomes(error.partial_result), type(error)
                assert fault not in ("pause", "delay"), (schedule, error)  # noqa: PT017
                assert kept == [clean[horizon][index] for index, *_ in kept], schedule
            else:
                ending = None
                assert outcomes(result) == clean[horizon], schedule
            endings.add(ending)
            if trigger.timer.ident:
                trigger.timer.join()
        if fault == "kill":
            servers.pop(victim).kill()
        else:
            servers[victim].send_signal(signal.SIGCONT)

    assert len(endings) >= 3


class SessionLife(RuleBasedStateMachine):
    """Any order of sync calls, async calls, cancellations and closes, against a plain model."""

    @initialize(served_env=st.booleans(), served_model=st.booleans())
    def open(self, served_env, served_model):
        self.gate, self.ended, self.closes, self.servers = Gate(), [], [], []
        self.factory = factory_of(self.make_env)
        policy = model_with(
            predict=lambda _, observation, context: [context["predict_index"]],
            on_episode_end=lambda _, episode_id: self.ended.append(episode_id),
        )
        env = self.factory
        if served_env:
            self.servers.append(env := rlmesh.EnvServer(env))
        if served_model:
            self.servers.append(rlmesh.ModelServer(policy))
            policy = rlmesh.RemoteModel(self.servers[-1].address)
        for server in self.servers:
            server.start()
        self.session = rlmesh.session(policy, env)
        self.t, self.predictions, self.episodes, self.refusal = None, 0, 0, None

    def make_env(self):
        life = self

        class Env(Clock):
            def step(self, action):
                if action[0] < 0:
                    life.gate.hold()
                return super().step(action)

        return Env()

    def call(self, name, twin, *arguments, **options):
        method = getattr(self.session, name + "_async" * twin)
        with pytest.raises(self.refusal) if self.refusal else contextlib.nullcontext():
            return (
                asyncio.run(method(*arguments, **options))
                if twin
                else method(*arguments, **options)
            )

    @rule(twin=st.booleans())
    def reset(self, twin):
        if started := self.call("reset", twin):
            assert started[0] == 0
            self.t, self.predictions, self.episodes = 0, 0, self.episodes + 1

    @rule(twin=st.booleans())
    def predict(self, twin):
        if self.t is not None and (action := self.call("predict", twin, [0])):
            assert action == [self.predictions]
            self.predictions += 1

    @rule(twin=st.booleans())
    def step(self, twin):
        if self.t in (None, 3) and not self.refusal:
            with pytest.raises(RuntimeError, match="reset"):
                self.call("step", twin, [0])
        elif stepped := self.call("step", twin, [0]):
            self.t += 1
            assert (stepped[0], self.session.done) == (self.t, self.t == 3)

    @rule(twin=st.booleans())
    def run(self, twin):
        if result := self.call("run", twin, episodes=2):
            assert result.total_steps == 6
            self.t, self.episodes = None, self.episodes + 2

    @rule()
    def cancel_a_step_in_flight(self):
        async def cancel():
            task = asyncio.create_task(self.session.step_async([-1]))
            await self.gate.reached()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

        if self.t not in (None, 3) and not self.refusal:
            asyncio.run(cancel())
            self.gate.open()
            self.gate, self.t = Gate(), None

    @rule(chance=st.integers(0, 5), twin=st.booleans(), by_token=st.booleans())
    def stop_for_good(self, chance, twin, by_token):
        if chance == 5 and by_token:
            self.session.cancel_handle().cancel()
            self.refusal = self.refusal or rlmesh.Cancelled
        elif chance == 5:
            self.refusal = None
            self.call("close", twin)
            self.refusal = RuntimeError

    @invariant()
    def no_episode_ends_twice(self):
        assert len(set(self.ended)) == len(self.ended) <= self.episodes

    def teardown(self):
        if hasattr(self, "session"):
            self.session.close()
            for server in self.servers:
                server.shutdown()
            assert len(self.ended) == self.episodes
            assert {env.closes for env in self.factory.made} <= {1}


SessionLife.TestCase.settings = settings(max_examples=3 * SCHEDULES, stateful_step_count=20)
TestSessionLife = SessionLife.TestCase
