"""Finds LIBERO's meshes and textures, which its package lacks, or downloads them."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from rlmesh._rlmesh import TargetError

DATA_SET = "lerobot/libero-assets"
_VARIABLE = "LIBERO_ASSETS"
_FOLDERS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)
_TIMEOUT_SECONDS = 30


def find_assets() -> Path:
    """The folder that LIBERO_ASSETS names, or else the data set, which is downloaded once."""
    given = os.environ.get(_VARIABLE)
    folder = Path(given).expanduser().resolve() if given else _downloaded()
    if not folder.is_dir():
        raise unusable_assets(folder, "there is no such folder")
    if missing := [name for name in _FOLDERS if not (folder / name).is_dir()]:
        raise unusable_assets(folder, f"it lacks {', '.join(missing)}")
    return folder


def unusable_assets(folder: Path, reason: object) -> TargetError:
    """The error for assets that are missing or damaged."""
    fix = (
        f"set {_VARIABLE} to a whole copy of the Hugging Face data set {DATA_SET}, or unset it to "
        "have that downloaded"
        if os.environ.get(_VARIABLE)
        else "delete that folder to have them downloaded again"
    )
    return TargetError(f"cannot use LIBERO's assets in {folder}: {_one_line(reason)}; {fix}")


def _one_line(reason: object) -> str:
    return " ".join(str(reason).split()).rstrip(".")


def _downloaded() -> Path:
    """Download the data set, unless that has been done. Its folder exists only once it is whole."""
    from filelock import FileLock

    home = Path(import_module("huggingface_hub").cached_assets_path("rlmesh", "libero", "assets"))
    whole, partial = home / "whole", home / "partial"
    if not whole.exists():
        with FileLock(home / "lock"):
            if not whole.exists():
                _download_into(partial)
                partial.rename(whole)
    return whole


def _download_into(folder: Path) -> None:
    """Fetch the files that the folder lacks, so that a download that was killed goes on."""
    hub = import_module("huggingface_hub")
    try:
        # Without a network, `snapshot_download` returns whatever the folder holds. So the files
        # are listed first, and looked for afterwards.
        listing = hub.HfApi().dataset_info(DATA_SET, timeout=_TIMEOUT_SECONDS)
        hub.snapshot_download(DATA_SET, repo_type="dataset", revision=listing.sha, local_dir=folder)
        for file in listing.siblings:
            (folder / file.rfilename).stat()
    except Exception as error:  # their classes depend on the version's HTTP library
        raise TargetError(
            f"cannot download LIBERO's assets, the Hugging Face data set {DATA_SET}: "
            f"{_one_line(error)}; try again with a network, or set {_VARIABLE} to a copy of it"
        ) from None
