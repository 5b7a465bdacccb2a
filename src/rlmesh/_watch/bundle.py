"""Writes result.json and its media as a folder or a zip, and never over somebody else's files."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from rlmesh.results.files import write_whole

SCHEMA, _DOCUMENT = "rlmesh.result.v1", "result.json"


def write_zip(path: Path, document: str, media: Mapping[str, Path]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".rlmesh-") as staging:
        with zipfile.ZipFile(draft := Path(staging, "bundle"), "w") as archive:
            archive.writestr(_DOCUMENT, document, zipfile.ZIP_DEFLATED)
            for name, source in media.items():
                archive.write(source, name)
        draft.replace(path)


def _is_bundle(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return bool(json.loads((folder / _DOCUMENT).read_bytes())["schema"] == SCHEMA)
    return False


def write_folder(path: Path, document: str, media: Mapping[str, Path]) -> None:
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is not a directory")
    for name in ("media", _DOCUMENT):
        if (path / name).exists() and not _is_bundle(path):
            raise FileExistsError(f"{path} is not an rlmesh bundle, but has its own {name}")
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path, prefix=".rlmesh-") as staging:
        for name, source in media.items():
            (copy := Path(staging, name)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        write_whole(path / _DOCUMENT, document)
        if (path / "media").exists():
            (path / "media").rename(Path(staging, "stale"))
        if media:
            Path(staging, "media").rename(path / "media")
