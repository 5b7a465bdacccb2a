"""The manual's Python examples run, its links lead somewhere, and its reference is whole."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import gymnasium as gym
import pytest
from films import Flipped, Set

import rlmesh

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
# Every example is run as it stands, but smaller, and without a GPU or a cluster.
SMALLER = {
    '"libero-spatial"': "Factory",
    r"range\(500?\)": "range(4)",
    r"workers=\d+": "workers=2",
    "episodes=5000": "episodes=4",
    "launcher=launcher": 'launcher="local"',
    r"\.serve\(": ".serve_briefly(",
}


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


class Policy(rlmesh.Model):
    def predict_chunk(self, observation):
        return [0] * 5


class Factory(rlmesh.EnvFactory):
    @classmethod
    def enumerate_variants(cls):
        return [rlmesh.Variant("door", {"task": "door"})]

    def make(self, task="pole"):
        return gym.make("CartPole-v1")


def serve_briefly(self, *arguments, **keywords):
    """`serve`, which is stopped as soon as it is ready."""
    with pytest.MonkeyPatch.context() as patch:
        serve = rlmesh._remote.server.server.Server._serve
        patch.setattr(
            rlmesh._remote.server.server.Server,
            "_serve",
            lambda s, _=None: serve(s, s._endpoint.stop),
        )
        self.serve(*(re.sub(r":\d+", ":0", one) for one in arguments), **keywords)


# tests/frameworks runs the page that needs torch.
WITH_EXAMPLES = [page for page in PAGES if examples_in(page) and page.stem != "frameworks"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_run(page, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests" / "fakes")
    for kind in (rlmesh.EnvFactory, rlmesh.Model, rlmesh.EnvServer):
        monkeypatch.setattr(kind, "serve_briefly", serve_briefly, raising=False)
    with rlmesh.ModelServer(Policy, protocol="openpi") as openpi:
        openpi.start()
        places = {
            "127.0.0.1:5555": serve(Factory).address.removeprefix("tcp://"),
            "127.0.0.1:5556": serve(Policy).address.removeprefix("tcp://"),
            "ws://gpu-box:8000": openpi.address,
        }
        names = {"rlmesh": rlmesh, "gym": gym, "Policy": Policy, "Factory": Factory, "spec": None}
        names |= {"model": Policy(), "env": Factory().make(), "policy": lambda observation: 0}
        names |= {"make_env": Factory().make} | (
            {"model": Flipped, "env": Set()} if page.stem == "watching" else {}
        )
        for source in examples_in(page):
            source = re.sub(r'(EnvServer\(.*)"127.0.0.1:5555"', r'\1"127.0.0.1:0"', source)
            for pattern, replacement in (SMALLER | places).items():
                source = re.sub(pattern, replacement, source)
            code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(running := eval(code, names)):
                asyncio.run(running)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("module", [rlmesh, rlmesh.bench, rlmesh.params])
def test_the_reference_has_every_public_name(module):
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")

    assert [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", reference)] == []


def test_any_public_name_may_be_the_first_to_be_used(python):
    python("""
        import os, sys, gymnasium, rlmesh
        assert not {"rlmesh._api", "rlmesh.adapters"} & sys.modules.keys()
        for name in rlmesh.__all__:
            if not (child := os.fork()):
                getattr(rlmesh, name)
                os._exit(bool({"grpc", "scipy", "torch", "jax", "ray", "av"} & sys.modules.keys()))
            assert not os.waitpid(child, 0)[1], name
    """)
