"""How a word finds its loader: a shipped one, a new module, or another package's."""

import json
import os
import textwrap

import pytest

import rlmesh
from rlmesh._discovery import public_modules
from rlmesh.policies import Loader
from rlmesh.policies._registry import load_model

CONSTANT = """
    def accepts(word):
        return word.startswith("constant://")

    def load(word, keywords):
        action = int(word.removeprefix("constant://")) + keywords.get("plus", 0)
        return lambda observation: action
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package with one loader, for the commands that a test then runs."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{site}")

    def install_loader(name, source):
        (site / f"{name}_loader.py").write_text(textwrap.dedent(source))
        (info := site / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rlmesh.policies]\n{name} = {name}_loader\n")

    return install_loader


def test_every_public_module_is_a_loader():
    modules = public_modules("rlmesh.policies")

    assert len(modules) >= 4
    assert [module for module in modules if not isinstance(module, Loader)] == []


@pytest.mark.parametrize(
    ("word", "address"),
    [("5556", "tcp://127.0.0.1:5556"), ("ws://127.0.0.1:8000", "ws://127.0.0.1:8000")],
)
def test_an_address_gives_a_remote_model(word, address):
    assert load_model(word, {}).address == address


def test_a_class_is_built_with_its_keywords_now_or_later(write):
    source = """
        import rlmesh
        class Scaled(rlmesh.Model):
            def load(self, gain=1): self.gain = gain
            def predict(self, observation): return self.gain * observation
    """
    word = str(write(source, "scaled_policy.py"))
    builder = load_model(word, {"gain": 3}, lazily=True)

    assert not isinstance(builder, rlmesh.Model)
    assert (load_model(word, {"gain": 2}).predict(1), builder().predict(1)) == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ('random --model-kwargs {"a":1}', "only a Model subclass takes keywords"),
        ('127.0.0.1:1 --model-kwargs {"a":1}', "only a Model subclass takes keywords"),
        ('ws://127.0.0.1:1 --model-kwargs {"a":1}', "only a Model subclass takes keywords"),
        ("constant://1", "is not an address"),
        ("policy", "write file.py, file.py:name or module:name"),
    ],
)
def test_a_word_that_cannot_be_loaded_is_a_usage_error(cli, arguments, message):
    assert message in cli("run", *arguments.split(), "CartPole-v1", status=2).stderr


def test_a_third_party_adds_a_loader_from_its_own_package(cli, install):
    install("constant", CONSTANT)
    keywords = "--model-kwargs", '{"plus": 1}'

    done = cli(
        "run", "constant://0", "CartPole-v1", *keywords, "--seeds", 3, "--out", "a", "--json"
    )

    expected = rlmesh.run(rlmesh.Model(lambda observation: 1), "CartPole-v1", seeds=[3])
    assert json.loads(done.stdout)["mean_reward"] == expected.mean_reward
    assert "reproduced" in cli("replay", "a", "--episode", 0).stdout
    checked = cli("check", "CartPole-v1", "--model", "constant://0", *keywords)
    assert "PASS  adapter" in checked.stdout


@pytest.mark.parametrize("source", ["import a_missing_library", "def accepts(word): return True"])
def test_a_broken_loader_is_skipped_with_a_warning(cli, install, source):
    install("broken", source)

    said = cli("run", "rigs:still", "rigs:Clock").stderr

    assert said.count("warning: the policy loader 'broken' (broken_loader) is skipped") == 1


def test_a_new_module_is_a_loader_and_finding_it_imports_no_library(python, write, tmp_path):
    (tmp_path / "more").mkdir()
    write(CONSTANT, "more/constant.py")

    python(f"""
        import sys, rlmesh.policies
        rlmesh.policies.__path__.append({str(tmp_path / "more")!r})
        from rlmesh.policies._registry import load_model
        assert load_model("constant://7", {{}}).predict(None) == 7
        assert not {{"click", "grpc", "msgpack", "torch", "websockets"}} & sys.modules.keys()
    """)
