"""Requirements: how they are written and checked, and how a file declares them."""

import json
import pickle
import platform
import zipfile

import numpy
import pytest
from wheels import wheel

from rlmesh._rlmesh import TargetError
from rlmesh._venvs.environment import Environment
from rlmesh._venvs.requirements import Requirements, inline_requirements

BLOCK = (
    '# /// script\n# requires-python = ">=3.10"\n# dependencies = [\n#   "sim==1.0",\n# ]\n# ///\n'
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package count as installed in this interpreter."""

    def unpack(*description):
        with zipfile.ZipFile(wheel(tmp_path, *description)) as archive:
            archive.extractall(tmp_path / "site")
        monkeypatch.syspath_prepend(tmp_path / "site")

    return unpack


def test_requirements_can_be_hashed_and_pickled():
    environment = Environment(Requirements(["sim==1"], python=">=3.10", exclude=["torch"]))

    assert {pickle.loads(pickle.dumps(environment))} == {environment}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"packages": "sim"}, "must be a list"),
        ({"packages": ["sim=1.0"]}, "written like 'mujoco==3.2.3'"),
        ({"packages": ["-e ."]}, "written like"),
        ({"packages": ["sim==1\n--index-url=x"]}, "written like"),
        ({"exclude": ["torch>=2"]}, "written like 'torch'"),
        ({"python": "3.12"}, r"'==3.12.\*'"),
        ({"python": 3.12}, "a range"),
    ],
)
def test_bad_requirements_are_refused_as_they_are_made(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Requirements(**keywords)


def test_each_unmet_requirement_gets_a_sentence():
    requirements = Requirements(["NumPy==1.0", "pytest", "no-such-sim>=2"], python="<3.9")

    assert requirements.unmet() == [
        f"Python <3.9 is needed, but this is {platform.python_version()}",
        f"NumPy==1.0 is needed, but {numpy.__version__} is installed",
        "no-such-sim>=2 is needed, but it is not installed",
    ]
    assert not Environment(requirements).is_current()


def test_rlmesh_and_what_a_marker_rules_out_are_always_met():
    requirements = Requirements(["RLMesh[video]==99", "no-such-sim; python_version < '3'"])

    assert Environment(requirements).is_current()


def test_an_extra_needs_its_packages_unless_they_are_excluded(install):
    install("sim", "1.0rc1", "training", "viewer; extra == 'show'", "sim[show]; extra == 'all'")

    assert Requirements(["sim>0.9"]).unmet() == []
    assert Requirements(["sim[all]"]).unmet() == ["viewer is needed, but it is not installed"]
    assert Requirements(["sim[all]"], exclude=["Viewer"]).unmet() == []


def test_a_package_from_a_repository_is_met_only_by_that_revision(install, tmp_path):
    install("sim", "1.0")
    url = "https://example.com/sim.git"
    wanted, other = (Requirements([f"sim @ git+{url}@{tag}"]) for tag in ("v1", "v2"))
    assert "another copy is installed" in wanted.unmet()[0]

    origin = {"url": url, "vcs_info": {"requested_revision": "v1", "commit_id": "abc"}}
    (tmp_path / "site/sim-1.0.dist-info/direct_url.json").write_text(json.dumps(origin))

    assert (len(wanted.unmet()), len(other.unmet())) == (0, 1)


def test_a_blocks_overrides_and_constraints_bind_what_is_installed(install, write):
    install("sim", "1.0")
    install("physics", "1.0")
    file = write("""
        # /// script
        # dependencies = ["sim==2.0"]
        # [tool.uv]
        # override-dependencies = ["sim==1.0"]
        # constraint-dependencies = ["physics>1", "absent>1"]
        # ///
    """)

    assert inline_requirements(file).unmet() == ["physics>1 is needed, but 1.0 is installed"]


@pytest.mark.parametrize(
    "source",
    [
        BLOCK.encode(),
        BLOCK.encode("utf-8-sig"),
        BLOCK.replace("\n", "\r\n").encode(),
        BLOCK.replace("\n", "\r").encode(),
        BLOCK.replace("\n", " \n").encode(),
        BLOCK.replace("# ", "#\t").encode(),
        BLOCK.replace("# ", "#").rstrip().encode(),
        f"# José wrote this\n{BLOCK}".encode("latin-1"),
        f'"""Like this:\n\n{BLOCK}"""\n{BLOCK}raise SystemExit('.encode(),
    ],
)
def test_a_block_is_read_however_the_file_was_saved(source, tmp_path):
    (file := tmp_path / "env.py").write_bytes(source)

    assert inline_requirements(file) == Requirements(["sim==1.0"], python=">=3.10")


@pytest.mark.parametrize("source", ["", "# /// other\n# ///", f'EXAMPLE = """\n{BLOCK}"""'])
def test_a_file_may_have_no_block(source, write):
    assert inline_requirements(write(source)) is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{BLOCK}\n{BLOCK}", "one at line 1 and another at line 8"),
        (BLOCK.removesuffix("# ///\n"), "opens at line 1, but line 6 is no comment"),
        (BLOCK.replace("# ]", "\n# ]"), "line 5 is no comment"),
        (BLOCK.replace('"sim==1.0"', "sim"), "not valid TOML.*line 4"),
        (BLOCK.replace("dependencies", "dependences"), "did you mean 'dependencies'"),
        (BLOCK.replace('">=3.10"', "3.10"), "requires-python: Expected `str`"),
        (BLOCK.replace("==1.0", "==one"), "'sim==one' is not written as for pip"),
        (BLOCK.replace("# ]", "# ]\n# tool.uv.no-binary = true"), "'no-binary' is no setting"),
        (BLOCK.replace("# ]", "# ]\n# tool.uv.exclude-dependencies = ['sim']"), "both asked for"),
    ],
)
def test_a_bad_block_is_an_error_that_names_the_file(source, message, write):
    with pytest.raises(TargetError, match=rf"env\.py is wrong: .*{message}"):
        inline_requirements(write(source))


def test_an_env_without_requirements_imports_nothing_slow(python):
    done = python("""
        import pathlib, sys
        from rlmesh._venvs.environment import Environment
        from rlmesh._venvs.requirements import Requirements, inline_requirements
        Requirements(["sim==1.0"], python=">=3.10")
        assert Environment(inline_requirements(pathlib.Path(__file__))).is_current()
        print({"packaging", "msgspec", "filelock", "uv"} & sys.modules.keys())
    """)

    assert done.stdout == "set()\n"
