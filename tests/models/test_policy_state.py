import asyncio
import functools
import itertools
import queue
import threading
from collections import deque

import numpy as np
import pytest
from habits import Counting, Drift, Drifts, Late, Queue, Stateless, lanes, plain_loop, played
from rigs import Clock, Watcher

import rlmesh
from rlmesh._models.changes import ChangeDetector

SEEDS = range(7)
pytestmark = pytest.mark.filterwarnings("ignore:episodes take turns")


def overlapped(model, env, **keywords):
    rlmesh.run(model, env, seeds=SEEDS, hooks=(watcher := Watcher()), **keywords)
    return [line.split()[0] for line in watcher.log[1:]].index("end") > watcher.log.index(
        "start 1 1"
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda policy: rlmesh.Model(policy, on_episode_end=lambda: None),
        lambda policy: rlmesh.Model(policy.predict),
        lambda policy: rlmesh.Model(functools.partial(policy.predict)),
    ],
)
def test_a_used_policy_is_reset_before_each_episode_however_it_is_wrapped(wrap, host, run):
    (policy := Queue()).predict(np.array([0.0, 9.0]))
    result = run(host(wrap(policy)), Drift(), seeds=SEEDS)
    assert played(result) == plain_loop(Queue(), Drift(), SEEDS)


def test_every_episode_end_hook_is_called():
    heard = []

    class Policy(Stateless):
        def on_episode_end(self):
            heard.append("policy")

    model = rlmesh.Model(Policy(), on_episode_end=lambda: heard.append("keyword"))
    rlmesh.run(model, Drift(), episodes=2)
    assert heard == ["keyword", "policy"] * 2


def test_a_bound_method_is_the_only_way_to_predict_that_is_used():
    class Policy(Stateless):
        def act(self, observation):
            return np.zeros(1)

    expected = rlmesh.run(rlmesh.Model(lambda _: np.zeros(1)), Drift(), seeds=SEEDS)
    assert played(rlmesh.run(rlmesh.Model(Policy().act), Drift(), seeds=SEEDS)) == played(expected)


def test_an_object_that_does_not_change_overlaps(host):
    assert overlapped(host(rlmesh.Model(Stateless())), lanes())


@pytest.mark.parametrize("policy", [Queue, Counting])
def test_a_policy_with_state_takes_turns_and_the_result_says_so(policy, host):
    env = lanes()
    with pytest.warns(UserWarning, match="take turns"):
        result = rlmesh.run(host(rlmesh.Model(policy())), env, seeds=SEEDS)
    assert any("stateless=True" in note for note in result.advisories)
    assert not overlapped(host(rlmesh.Model(policy())), lanes())


def test_a_policy_may_say_whether_it_is_stateless():
    class Declared(Queue):
        stateless = True

    assert overlapped(rlmesh.Model(Declared()), lanes())
    assert overlapped(rlmesh.Model(Queue(), stateless=True), lanes())
    assert not overlapped(rlmesh.Model(lambda _: np.zeros(1), stateless=False), lanes())


def test_a_policy_with_its_own_generator_plays_its_episodes_in_order(host):
    class Policy:
        def __init__(self):
            self.generator = np.random.default_rng(3)

        def predict(self, observation):
            return self.generator.random(1)

    result = rlmesh.run(host(rlmesh.Model(Policy())), lanes(), seeds=SEEDS)
    assert played(result) == plain_loop(Policy(), Drift(), SEEDS)


def test_episodes_that_a_late_change_spoils_are_played_again_at_no_cost_in_attempts(host):
    result = rlmesh.run(host(rlmesh.Model(Late())), Drifts, seeds=SEEDS, workers=2)
    assert played(result) == plain_loop(Late(), Drift(), SEEDS)
    assert {episode.attempts for episode in result.episodes} == {1}


def test_an_async_policy_that_changes_itself_is_seen_to(run):
    class Policy(Late):
        async def predict(self, observation):
            return super().predict(observation)

    result = run(rlmesh.Model(Policy()), lanes(), seeds=SEEDS)
    assert played(result) == plain_loop(Late(), Drift(), SEEDS)


def test_weights_that_a_hook_changes_are_not_taken_for_the_policys_state():
    policy = Stateless()

    class Trainer(rlmesh.RunHooks):
        def on_step(self, event):
            policy.updates = getattr(policy, "updates", 0) + 1

    result = rlmesh.run(rlmesh.Model(policy), lanes(), seeds=SEEDS, hooks=Trainer())
    assert not result.advisories


class Holder:
    __slots__ = ("__dict__", "slot")


def closure():
    count = 0

    def advance():
        nonlocal count
        count += 1

    return advance


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (deque, lambda held: held.append(1)),
        (lambda: {"a": [{"b": set()}]}, lambda held: held["a"][0]["b"].add(1)),
        (lambda: np.zeros(300), lambda held: held.__setitem__(7, 1)),
        (lambda: np.zeros((600, 600)), lambda held: held.__setitem__(slice(3), 1)),
        (lambda: [np.zeros(3)], lambda held: held.__setitem__(0, np.ones(3))),
        (Holder, lambda held: setattr(held, "slot", 1)),
        (np.random.default_rng, lambda held: held.random()),
        (itertools.count, next),
        (lambda: iter([1, 2]), next),
        (lambda: (step for step in range(5)), next),
        (closure, lambda held: held()),
        (queue.Queue, lambda held: held.put(1)),
        (lambda: type("Shared", (Holder,), {"n": 0})(), lambda held: setattr(type(held), "n", 1)),
    ],
)
def test_a_change_is_seen_wherever_the_state_is_kept(make, change):
    (owner := Holder()).held = make()
    (detector := ChangeDetector([owner])).refresh()
    assert not detector.changed()
    change(owner.held)
    assert detector.changed()


def test_replicas_are_copies_of_the_policy_as_it_stands(run, serve):
    class Policy(Queue):
        gain = 0.0

        def predict(self, observation):
            return self.gain * super().predict(observation)

    (policy := Policy()).gain = 2.0
    expected = plain_loop(policy, Drift(), SEEDS)
    assert played(run(rlmesh.Model(policy.predict), lanes(), seeds=SEEDS, replicas=3)) == expected
    served = rlmesh.RemoteModel(serve(rlmesh.Model(policy), replicas=2).address)
    assert played(run(served, serve([Drift(), Drift()]), seeds=SEEDS)) == expected


def test_a_model_that_cannot_be_copied_says_why():
    (locked := Stateless()).lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be copied.*lock"):
        rlmesh.run(rlmesh.Model(locked), lanes(), replicas=2)
    planner = Queue()
    model = rlmesh.Model(planner, on_episode_end=lambda: planner.reset())
    with pytest.raises(ValueError, match="refers to the original"):
        rlmesh.run(model, lanes(), replicas=2)


@pytest.mark.parametrize("size", [1, 100_000])
def test_only_the_guilty_episode_of_a_failed_batch_has_an_error(size, host):
    class Policy(rlmesh.Model):
        def predict_batch(self, observations, context):
            for row in context:
                row["state"].setdefault("memory", np.zeros(size))[0] += 1
            if any((row["episode_seed"], row["predict_index"]) == (4, 2) for row in context):
                raise KeyError("no plan")
            return np.array([row["state"]["memory"][:1] for row in context])

    options = {"seeds": SEEDS, "on_error": "record"}
    result = rlmesh.run(host(Policy()), lanes(), **options)
    assert [episode.index for episode in result.episodes if episode.error] == [4]
    assert played(result) == played(rlmesh.run(Policy(), Drift(), **options))


def test_a_model_may_have_a_horizon_of_its_own(host, tmp_path):
    class Policy(rlmesh.Model):
        execution_horizon = 3

        def predict_chunk(self, observation):
            return observation[1] / np.array([[2.0], [3.0], [4.0]])

    model, same = host(Policy()), {"seeds": SEEDS}
    own = rlmesh.run(model, Drift(), out=tmp_path, **same)
    assert played(own) == played(rlmesh.run(model, Drift(), execution_horizon=3, **same))
    single = rlmesh.run(model, Drift(), execution_horizon=1, **same)
    assert played(single) != played(own)
    assert (single.execution_horizon, rlmesh.RunResult.load(tmp_path).execution_horizon) == (1, 3)


@pytest.mark.parametrize("protocol", ["rlmesh", "openpi"])
async def test_two_vector_envs_share_a_server_whose_state_shows_late(protocol):
    with rlmesh.ModelServer(rlmesh.Model(Late()), protocol=protocol) as server:
        server.start()
        model = rlmesh.RemoteModel(server.address)
        runs = (rlmesh.run_async(model, lanes(), seeds=SEEDS) for _ in range(2))
        for result in await asyncio.gather(*runs):
            assert played(result) == plain_loop(Late(), Drift(), SEEDS)


def test_the_command_line_builds_each_replica_from_its_class(cli, write, spawn):
    policy = write(
        """
        import threading, rlmesh
        class Policy(rlmesh.Model):
            def load(self): self.lock = threading.Lock()
            def predict(self, observation): return observation[:1]
    """,
        "policy.py",
    )
    same = "habits:Drifts", "--episodes", "4"
    served = cli("run", spawn(policy, "--replicas", 2).address, *same).stdout
    assert cli("run", policy, *same, "--replicas", 2).stdout == served


class Latch:
    """It holds from an observation of 1 on. That prediction waits at the gate before it latches."""

    def __init__(self, gate):
        self.gate, self.holding = gate.hold, False

    def predict(self, observation, context):
        self.holding &= context["predict_index"] > 0
        if observation[0] == 1:
            self.gate()
            self.holding = True
        return np.float32([self.holding])


class Signal(Clock):
    """Its observation is 1 at the second step of seed 1, and else 0. The reward is the action."""

    def observe(self):
        return np.float32([(self.seed, self.t) == (1, 1)])

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


async def test_a_change_in_flight_as_a_second_run_begins_is_not_missed(gate):
    class Opening(rlmesh.RunHooks):
        def on_episode_start(self, *, episode, seed):
            gate.open()

    model = rlmesh.Model(Latch(gate))
    first = asyncio.create_task(rlmesh.run_async(model, Signal(5), seeds=[1]))
    await gate.reached()
    second = await rlmesh.run_async(model, Signal(5), seeds=[2], hooks=Opening())

    assert ((await first).mean_reward, second.mean_reward) == (4, 0)
