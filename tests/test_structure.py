"""Rules about the source as a whole, which no linter of ours checks."""

import ast
import dataclasses
import graphlib
import inspect
from pathlib import Path

import pytest

import rlmesh
from rlmesh._api import keywords
from rlmesh._options import PlayOptions, RunOptions, SessionOptions
from rlmesh._remote.client.handles import ConnectKeywords
from rlmesh._remote.options import ConnectOptions

PACKAGE = Path(rlmesh.__file__).parent


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


@pytest.fixture
def modules():
    return {module_name(file): ast.parse(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}


def imports_of(tree, modules):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in modules else node.module


def test_no_files_import_each_other_even_lazily(modules):
    graph = {
        name: set(imports_of(tree, modules)) & modules.keys() - {name}
        for name, tree in modules.items()
    }

    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules.keys()


def test_every_module_and_class_has_a_docstring(modules):
    bare = [
        f"{name}.{getattr(node, 'name', '')}"
        for name, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]

    assert bare == []


@pytest.mark.parametrize(
    ("typed", "options"),
    [
        (keywords.SessionKeywords, SessionOptions),
        (keywords.PlayKeywords, PlayOptions),
        (keywords.RunKeywords, RunOptions),
        (ConnectKeywords, ConnectOptions),
    ],
)
def test_type_checkers_are_told_of_every_keyword_and_its_type(typed, options):
    told = {name: hint.__forward_arg__ for name, hint in typed.__annotations__.items()}

    assert told == {field.name: field.type for field in dataclasses.fields(options)}


def test_help_shows_the_keywords_with_their_defaults():
    parameters = inspect.signature(rlmesh.run).parameters

    assert (list(parameters)[:2], parameters["workers"].default) == (["model", "env"], 1)
