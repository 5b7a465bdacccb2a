"""LIBERO's assets: bad folders, and downloads from a stand-in for the Hub on loopback."""

import collections
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import probes
import pytest
from environments import call_meanwhile, start

pytestmark = pytest.mark.timeout(600)
FOLDERS = ["scenes", "textures"]
FOLDERS += [
    f"{kind}_objects" for kind in ("articulated", "stable_hope", "stable_scanned", "turbosquid")
]
FILES = {f"{folder}/one.xml": f"<{folder}/>" * 100 for folder in FOLDERS}
COMMIT, LAST = "c0" * 20, "turbosquid_objects/one.xml"


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        name = path.removeprefix(f"/datasets/lerobot/libero-assets/resolve/{COMMIT}/")
        hub.requests[self.command, name] += 1
        if name in FILES and name not in hub.lost:
            body = FILES[name]
        elif path.startswith("/api/datasets/lerobot/libero-assets/tree/"):
            entry = {"type": "file", "oid": COMMIT}
            body = json.dumps([entry | {"path": x, "size": len(FILES[x])} for x in FILES])
        elif path.startswith("/api/datasets/lerobot/libero-assets"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "lerobot/libero-assets", "sha": COMMIT, "siblings": siblings})
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body.encode()).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET" and name == LAST and not hub.may_finish.is_set():
            self.wfile.write(body[:10].encode())
            hub.is_stuck.set()
            hub.may_finish.wait()
        elif self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        hub.requests, hub.lost = collections.Counter(), set()
        hub.is_stuck, hub.may_finish = threading.Event(), threading.Event()
        hub.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "LIBERO_ASSETS": "",
        }
        threading.Thread(target=hub.serve_forever).start()
        yield hub
        hub.may_finish.set()
        hub.shutdown()


def fetch(hub, **variables):
    return call_meanwhile("libero", probes.downloaded_assets, variables=hub.variables | variables)


def test_eight_workers_download_each_file_once_and_then_need_no_network(hub):
    hub.may_finish.set()

    assert [one.result() for one in [fetch(hub) for _ in range(8)]] == [FILES] * 8
    assert [hub.requests["GET", name] for name in FILES] == [1] * len(FILES)
    hub.requests.clear()
    assert (fetch(hub).result(), hub.requests) == (FILES, {})


def test_a_killed_download_is_never_taken_for_whole_and_is_finished_later(hub, tmp_path):
    with start("libero", probes.downloaded_assets, folder=tmp_path, variables=hub.variables) as one:
        assert hub.is_stuck.wait(100)
        one.kill()
    hub.may_finish.set()

    assert "or set LIBERO_ASSETS to a copy" in fetch(hub, HF_HUB_OFFLINE="1").result()
    hub.lost.add(LAST)
    assert "cannot download LIBERO's assets" in fetch(hub).result()
    hub.lost.clear()
    assert fetch(hub).result() == FILES


def without_a_folder(folder):
    shutil.rmtree(folder / "scenes")


def without_a_mesh(folder):
    for file in folder.glob("stable_scanned_objects/plate/**/*.msh"):
        file.unlink()


def with_half_a_file(folder):
    (file := folder / "articulated_objects/flat_stove.xml").unlink()
    file.write_text("<mujoco><asset")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (shutil.rmtree, "there is no such folder"),
        (without_a_folder, "it lacks scenes"),
        (without_a_mesh, "plate"),
        (with_half_a_file, "unclosed token"),
    ],
)
def test_bad_assets_get_one_line_that_gives_the_fix(
    spoil, reason, assets, cli, tmp_path, monkeypatch
):
    spoil(copy := shutil.copytree(assets, tmp_path / "assets", copy_function=os.symlink))
    monkeypatch.setenv("LIBERO_ASSETS", str(copy))

    errors = cli("run", "random", "libero-spatial/0", "--episodes", 1, status=1).stderr

    assert f"cannot use LIBERO's assets in {copy}" in errors
    assert reason in errors
    assert "set LIBERO_ASSETS to a whole copy" in errors
    assert "Traceback" not in errors
