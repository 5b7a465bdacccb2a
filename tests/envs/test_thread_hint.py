"""An env object that is tied to its thread fails with a hint to pass a factory."""

import signal
import sqlite3
import threading

import pytest
from rigs import Clock, factory_of, idle

import rlmesh


class Tied(Clock):
    """Its second step needs the thread that made it."""

    def __init__(self, need="sqlite"):
        super().__init__()
        self.need, self.database, self.own = need, sqlite3.connect(":memory:"), threading.local()
        self.own.handler = signal.getsignal(signal.SIGUSR1)

    def step(self, action):
        if self.t and self.need == "sqlite":
            self.database.execute("select 1")
        elif self.t and self.need == "signal":
            signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        elif self.t and self.need == "local":
            return self.own.handler
        elif self.t:
            raise KeyError("a bug")
        return super().step(action)


def told(caught):
    return "pass an EnvFactory" in f"{caught.value} {getattr(caught.value, '__notes__', '')}"


@pytest.mark.parametrize("need", ["sqlite", "signal", "local", "nothing"])
async def test_only_an_env_that_needs_its_thread_gets_the_hint(place, need):
    with pytest.raises(Exception, match=r"thread|a bug") as caught:
        await rlmesh.run_async(idle(), place(Tied(need)))
    assert told(caught) == (need != "nothing")


async def test_a_factory_mends_it(place):
    assert (await rlmesh.run_async(idle(), place(factory_of(Tied)))).total_steps == 3


class Broken(Clock):
    def reset(self, *, seed=None, options=None):
        raise OSError("no device")


async def test_an_env_that_has_never_worked_on_its_new_thread_is_suspected():
    for env, moved in ((Broken(), True), (factory_of(Broken), False)):
        with pytest.raises(OSError, match="no device") as caught:
            await rlmesh.run_async(idle(), env)
        assert told(caught) == moved


def test_an_env_that_fails_on_its_own_thread_is_not():
    with pytest.raises(OSError, match="no device") as caught:
        rlmesh.run(idle(), Broken())
    assert not told(caught)
