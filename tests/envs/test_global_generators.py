import asyncio
import copy
import random

import numpy as np
import pytest
from habits import Drift, Drifts, Noisy, Stateless, lanes, plain_loop, played

import rlmesh
from rlmesh._core.streams import Stream


def draws():
    return np.random.normal(), random.gauss(0, 1), random.getrandbits(70), np.random.randint(99)


def seed_all(seed):
    np.random.seed(seed)
    random.seed(seed)


def test_the_callers_streams_go_on_as_if_there_had_been_no_run(run):
    class Factory(rlmesh.EnvFactory):
        def make(self):
            seed_all(1)
            return Drift("numpy")

    class Policy(Noisy, rlmesh.Model):
        def load(self):
            self.weights = np.random.random(3)

    class Draws(rlmesh.RunHooks):
        def on_episode_end(self, result):
            seen.append(draws())

    seed_all(8)
    expected = [draws() for _ in range(5)]
    seed_all(8)
    seen = [draws()]
    run(Policy, Factory, seeds=range(3), hooks=Draws())
    assert [*seen, draws()] == expected


async def test_an_app_that_draws_during_a_run_and_the_run_do_not_disturb_each_other():
    expected = plain_loop(Noisy(), Drift("random"), range(30))
    seed_all(2)
    seen, model = [], rlmesh.Model(Noisy())
    task = asyncio.create_task(rlmesh.run_async(model, Drift("random"), seeds=range(30)))
    while not task.done():
        seen.append(draws())
        await asyncio.sleep(0)
    assert played(task.result()) == expected
    seed_all(2)
    assert seen == [draws() for _ in seen]


def test_an_env_that_seeds_the_generators_itself_keeps_its_own_stream(place):
    class Benchmark(Drift):
        def reset(self, *, seed=None, options=None):
            np.random.seed(7)
            np.random.random(seed)
            return super().reset(seed=seed)

    result = rlmesh.run(rlmesh.Model(Noisy()), place(Benchmark("numpy")), seeds=range(4))
    assert played(result) == plain_loop(Noisy(), Benchmark("numpy"), range(4))


def test_seeds_of_any_size_have_streams_of_their_own():
    seeds = [0, 2**32, 2**63, 2**64 - 1]
    result = rlmesh.run(rlmesh.Model(Stateless()), Drift("numpy"), seeds=seeds)
    assert len(set(played(result))) == 4


def test_what_an_env_draws_as_it_is_built_is_the_same_on_every_worker():
    def make():
        (env := Drift()).offset = np.random.random()
        env.draw = lambda: env.offset * env.np_random.random()
        return env

    alone = rlmesh.run_suite(rlmesh.Model(Stateless()), {"a": make}, episodes=8)
    spread = rlmesh.run_suite(rlmesh.Model(Stateless()), {"a": make}, episodes=8, workers=2)
    assert played(alone["a"]) == played(spread["a"])


def test_a_copy_of_a_global_generator_is_an_ordinary_one():
    rlmesh.run(rlmesh.Model(Noisy()), Drift(), seeds=[0])
    for draw in (np.random.random, random.uniform):
        clone = getattr(copy.deepcopy(getattr(draw, "__self__", None)), draw.__name__)
        arguments = (0, 1) * (draw is random.uniform)
        assert clone(*arguments) == draw(*arguments)


def test_a_batch_that_draws_from_each_rows_seed_stays_whole():
    sizes = []

    class Policy(rlmesh.Model):
        def predict_batch(self, observations, context):
            sizes.append(len(context))
            return np.array(
                [np.random.default_rng(row["predict_seed"]).random(1) for row in context]
            )

    rlmesh.run(Policy, lanes(), seeds=range(6))
    assert sizes[:3] == [3, 3, 3]


@pytest.mark.parametrize("options", [{}, {"workers": 2}])
def test_a_run_that_builds_its_env_has_base_seed_zero(options):
    model = rlmesh.Model(Stateless())
    expected = rlmesh.run(model, Drift(), episodes=4, base_seed=0)
    result = rlmesh.run(model, Drifts, episodes=4, **options)
    assert played(result) == played(expected)
    assert result.episodes[1].seed == expected.episodes[1].seed


def test_a_borrowed_env_is_seeded_by_default_only_if_the_run_is_saved(tmp_path):
    model = rlmesh.Model(Stateless())
    assert rlmesh.run(model, Drift()).episodes[0].seed is None
    assert rlmesh.run(model, Drift(), out=tmp_path).identity["seeds"] == "from base 0"


def test_the_hooked_functions_keep_their_hashes_and_work_in_hot_loops(python):
    python("""
        import random, numpy as np, rlmesh
        from random import getrandbits, random as uniform
        from habits import Drift
        table = {uniform: 1, getrandbits: 2}  # as numba keeps one
        def policy(observation):
            return np.array([sum(getrandbits(8) + uniform() for _ in range(500))])
        policy(None)
        one, other = (rlmesh.run(rlmesh.Model(policy), Drift(), seeds=[1]) for _ in range(2))
        assert one.mean_reward == other.mean_reward
        assert (table[random.random], table[random.getrandbits]) == (1, 2)
        assert type(np.random.get_bit_generator().jumped()) is np.random.MT19937
    """)


def test_setting_numpys_state_keeps_each_streams_spare_normal_deviate():
    def after_one_draw(seed):
        (generator := np.random.RandomState(seed)).randn()
        return generator

    one, other = Stream(1), Stream(2)
    one.call(np.random.randn)

    other.call(lambda: np.random.set_state(after_one_draw(3).get_state()))

    assert other.call(np.random.randn) == after_one_draw(3).randn()
    assert one.call(np.random.randn) == after_one_draw(1).randn()
