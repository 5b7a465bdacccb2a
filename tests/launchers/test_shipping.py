"""A worker builds the env that one process would, from the user's modules as they stand."""

import importlib
import sys
import textwrap

import pytest

import rlmesh

IDLE = rlmesh.Model(lambda observation: 0)
ENV = """
import gymnasium as gym, rlmesh
class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, float(self.pay()), True, False, {}
    def pay(self):
        return pay()
class Factory(rlmesh.EnvFactory):
    def make(self, **keywords):
        vars(env := Env()).update(keywords)
        return env
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes `mine.py`, which has a Factory of envs that pay `pay()`, and other files."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source, **others):
        for name, text in (others | {"mine": ENV + textwrap.dedent(source)}).items():
            path = tmp_path / f"{name.replace('_dot_', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield write
    for name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {})
        if str(tmp_path) in f"{members.get('__file__')}{members.get('__path__')}":
            del sys.modules[name]


def paid(env):
    return rlmesh.run(IDLE, env, seeds=[1], workers=2).mean_reward


def test_every_kind_of_variable_arrives_as_the_script_left_it(project):
    mine = project("""
        import dataclasses, enum, functools, logging, threading, numpy as np
        class Mode(enum.Enum):
            EASY, HARD = 1, 2
        @dataclasses.dataclass
        class Settings:
            mode: Mode = Mode.EASY
            lock: object = dataclasses.field(default_factory=threading.Lock)
        class Table:
            rows = []
            class Inner:
                depth = 0
        def counter():
            count = 0
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        def memo(key, seen={}):
            return seen.setdefault(key, len(seen))
        @functools.cache
        def shared():
            return {}
        @functools.lru_cache(8)
        def scaled(x, *, by):
            return [x * by]
        def patched():
            return 0
        SETTINGS, GRID, UNSET, GONE = Settings(), np.zeros(3), object(), 1
        ALIAS, LOG, LOCAL = Table.rows, logging.getLogger("mine"), threading.local()
        add, count = counter()
        def is_unset(value=UNSET):
            return value is UNSET
        def pay():
            add(), ALIAS.append(2), LOG.debug("paying")
            with SETTINGS.lock:
                found = [
                    SETTINGS.mode is Mode.HARD, isinstance(SETTINGS, Settings), GRID[1] == 5,
                    Table.rows == [1, 2], Table.Inner.depth == 3, count() == 2, memo("b") == 1,
                    shared() == {"a": 1}, scaled(2, by=3) == [6, 7], patched() == 9, is_unset(),
                    "GONE" not in globals(), LOCAL.x == 1, patched.note == 4,
                ]
            assert all(found), found
            return 1
    """)
    mine.SETTINGS.mode, mine.GRID[1], mine.Table.Inner.depth = mine.Mode.HARD, 5, 3
    mine.Table.rows.append(1), mine.add(), mine.memo("a"), mine.scaled(2, by=3).append(7)
    mine.shared()["a"], mine.patched, mine.LOCAL.x = 1, lambda: 9, 1
    mine.patched.note = 4
    del mine.GONE

    assert paid(mine.Factory) == mine.pay() == 1


def test_packages_and_lazy_imports_keep_their_state_and_register_once(project):
    mine = project(
        """
        import importlib
        def pay():
            from kit.parts import wall
            from kit import config
            late = importlib.import_module("la" + "te")
            return len(config.PARTS) + wall.HEIGHT + late.SIZES["x"] + (late.PARTS is config.PARTS)
        """,
        kit_dot___init__="",
        kit_dot_config="PARTS = []",
        kit_dot_parts_dot_wall="from ..config import PARTS\nPARTS.append('wall')\nHEIGHT = 0",
        late="from kit.config import PARTS\nSIZES = {'x': 0}",
    )
    importlib.import_module("kit.parts.wall").HEIGHT = 10
    importlib.import_module("late").SIZES["x"] = 100

    assert paid(mine.Factory) == mine.pay() == 112


def test_the_module_of_an_entry_point_keeps_its_state(project, monkeypatch):
    import gymnasium as gym

    project("PAY = [0]\ndef pay(): return PAY[0]").PAY[0] = 7
    spec = gym.envs.registration.EnvSpec("Paying-v0", "mine:Env")
    monkeypatch.setitem(gym.registry, spec.id, spec)

    assert paid("Paying-v0") == 7


def test_a_parameter_is_the_same_object_as_the_variable_that_it_came_from(project):
    mine = project("CONFIG = {}\nEnv.pay = lambda self: self.config is CONFIG")
    tasks = {name: rlmesh.Task(mine.Factory, {"config": mine.CONFIG}) for name in "abc"}

    suite = rlmesh.run_suite(IDLE, tasks, workers=2)

    assert [suite[name].mean_reward for name in "abc"] == [1, 1, 1]


def test_a_config_that_forwards_its_attributes_arrives(project):
    mine = project("""
        import types
        class Config:
            def __init__(self):
                self.values = types.SimpleNamespace(pay=0)
            def __getattr__(self, name):
                return getattr(self.values, name)
        CONFIG = Config()
        def pay():
            return CONFIG.pay
    """)
    mine.CONFIG.values.pay = 6
    assert paid(mine.Factory) == 6


def test_a_file_that_was_edited_after_its_import_runs_as_it_was_imported(project):
    mine = project("BASE = [1]\ndef pay(): return BASE[0] + 10")
    project("BASE = [2000]\ndef pay(): return BASE[0] + 20")
    assert paid(mine.Factory) == 11


def test_global_generators_arrive_as_the_workers_own(project):
    mine = project("""
        import random as stdlib, numpy as np
        from random import random, gauss
        from numpy.random import uniform
        HELD = {"numpy": np.random.mtrand._rand, "python": stdlib._inst}
        def pay():
            draws = [random, gauss.__self__.random, uniform, HELD["numpy"].rand, *HELD["later"]]
            def drawn(draw):
                stdlib.seed(1), np.random.seed(1)
                return draw()
            return all(drawn(one) == drawn(one) for one in [*draws, HELD["python"].random])
    """)
    mine.HELD["later"] = [mine.np.random.normal, mine.stdlib.random, mine.np.random.random]
    assert paid(mine.Factory) == 1


@pytest.mark.parametrize(
    "held", ["(n for n in range(9))", "{'db': __import__('sqlite3').connect(':memory:')}"]
)
def test_what_cannot_be_sent_is_an_error_that_names_it_if_it_is_used(project, held):
    mine = project(f"HELD = {held}\ndef pay(): return 1\ndef other(): return len([*HELD])")
    assert paid(mine.Factory) == 1

    mine.pay = mine.other
    with pytest.raises(TypeError, match=r"mine\.HELD cannot be sent.*(generator|Connection)"):
        paid(mine.Factory)

    mine.pay = eval("lambda: [*map(bool, eval('[HELD.get(\"db\")]'))]", vars(mine))
    with pytest.raises(rlmesh.EnvironmentException, match=r"mine\.HELD cannot be sent"):
        paid(mine.Factory)


def test_tools_that_cannot_be_pickled_are_the_workers_own(project):
    mine = project("""
        import concurrent.futures, ctypes, functools, os, sqlite3
        TOOLS = {"c": ctypes.CDLL(None), "log": open(os.devnull, "w"), "pay": -1}
        POOL = concurrent.futures.ThreadPoolExecutor(1)
        @functools.cache
        def database():
            return sqlite3.connect(":memory:")
        def pay():
            print(database().execute("select 1").fetchone(), file=TOOLS["log"])
            return POOL.submit(TOOLS["c"].abs, TOOLS["pay"]).result()
    """)
    mine.TOOLS["pay"] = -4
    with mine.POOL, mine.TOOLS["log"]:
        assert mine.pay() == paid(mine.Factory) == 4
    mine.database().close()


def test_a_project_keeps_an_unpicklable_object_only_while_it_is_as_imported(project, tmp_path):
    (tmp_path / "pyproject.toml").touch()
    engine = """
        class Engine:
            power = 2
            def __reduce__(self):
                raise TypeError("no")
        ENGINE = Engine()
    """
    mine = project("import big\ndef pay(): return big.ENGINE.power", big_dot___init__=engine)
    assert paid(mine.Factory) == 2

    mine.big.ENGINE.power = 3
    with pytest.raises(rlmesh.EnvironmentException, match=r"big\.ENGINE cannot be sent"):
        paid(mine.Factory)


def test_large_data_travels_only_if_the_env_uses_it(project):
    from rlmesh.launchers._shipping.packing import pack

    mine = project("import numpy as np\nWEIGHTS = None\ndef pay(): return 1")
    mine.WEIGHTS = mine.np.ones(2_000_000)
    assert max(len(one.data) for one in pack([mine.Factory], shares_files=True).values) < 9e6

    mine.pay = eval("lambda: WEIGHTS.sum()", vars(mine))
    assert paid(mine.Factory) == 2_000_000


def test_a_script_has_one_copy_of_its_variables(python):
    done = python(
        ENV
        + textwrap.dedent("""
        import threading, xml.dom.minidom
        LOCK, BONUS, unused = threading.Lock(), 0, (n for n in "abc")
        def pay():
            with LOCK:
                return BONUS + globals()["HID" + "DEN"] + bool(xml.dom.minidom.Node)
        def make_env():
            global BONUS
            BONUS = 10
            return gym.make("Script-v%d" % len(""))
        HIDDEN = 100
        for entry_point in (Env, "__main__:Env"):
            gym.registry.pop("Script-v0", None)
            gym.register("Script-v0", entry_point)
            print(rlmesh.run(rlmesh.Model(lambda o: 0), make_env, workers=2).mean_reward)
        """)
    )
    assert done.stdout.split() == ["111.0", "111.0"]


def test_a_module_that_runs_as_it_is_imported_is_not_imported_again(project):
    source = (
        "def pay(): return 3\nRESULT = rlmesh.run(rlmesh.Model(lambda o: 0), Factory, workers=2)"
    )
    assert project(source).RESULT.mean_reward == 3
