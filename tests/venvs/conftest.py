import pytest
from wheels import Index, use_only


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only index that uv knows. It has `sim` 1.0 and 2.0."""
    index = Index(tmp_path / "index")
    index.add("sim", "1.0")
    index.add("sim", "2.0")
    use_only(index, tmp_path, monkeypatch)
    return index


@pytest.fixture
def builds(tmp_path):
    """Gives the folders of the builds in the cache, finished or not, but for rlmesh's own."""
    found = (tmp_path / "cache/environments").glob
    return lambda: [one for one in found("*/*") if not one.parent.name.startswith("rlmesh-")]
