"""The viewer as a page on 127.0.0.1.

Another site's page can neither read nor drive it: the Host must be ours, which defeats DNS
rebinding, and so must the Origin; keys need a header that no form or plain fetch can send.
"""

from __future__ import annotations

import base64
import contextlib
import io
import json
import math
import re
import socket
import socketserver
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files

from PIL import Image

from rlmesh._watch.display import ViewerState
from rlmesh._watch.frames import RgbImage

_POLL_SECONDS = 1.0
_FILES = {
    "/": ("viewer.html", "text/html"),
    "/viewer.js": ("viewer.js", "text/javascript"),
    "/viewer.css": ("viewer.css", "text/css"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")  # on any port, for an SSH tunnel


class _Handler(BaseHTTPRequestHandler):
    """Serves the page's files and its state, and takes its keys."""

    server: WebDisplay
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 5, True
    wbufsize = 1 << 20  # one write for a reply, as each costs the run a turn of the GIL

    def log_message(self, *arguments: object) -> None:
        pass

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _is_ours(self) -> bool:
        """Whether the request is addressed to this machine, and comes from no other site's page."""
        host = self.headers.get("Host", "")
        return bool(_OUR_HOST.fullmatch(host)) and self.headers.get("Origin") in (
            None,
            f"http://{host}",
        )

    def do_GET(self) -> None:
        path, _, after = self.path.partition("?after=")
        foreign = self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        self.close_connection |= self.server.viewer.off  # the next run's viewer may have the port
        if not self._is_ours() or (foreign and path != "/"):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif path in _FILES:
            name, kind = _FILES[path]
            self._send(files("rlmesh._watch").joinpath(name).read_bytes(), kind)
        elif path == "/state":
            self._send(json.dumps(self.server.state_after(after)).encode(), "application/json")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        key = self.headers.get("X-Key", "")
        if not (self._is_ours() and self.path == "/key" and 0 < len(key) < 20):
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        self.server.viewer.press(key)
        self._send(b"", "text/plain")


class WebDisplay(socketserver.ThreadingTCPServer):
    """The HTTP server of the viewer's page, which long-polls it for each new snapshot."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, viewer: ViewerState) -> None:
        self.viewer, self._last_poll, self._broken = viewer, -math.inf, False
        try:
            super().__init__(("127.0.0.1", viewer.view.port), _Handler)
        except OSError as error:
            raise OSError(f'port {viewer.view.port}: {error.strerror}; try view="http:0"') from None
        threading.Thread(target=self._accept, name="rlmesh-viewer", daemon=True).start()
        print(f"Watch at http://127.0.0.1:{self.server_address[1]}/", file=sys.stderr, flush=True)

    def _accept(self) -> None:
        with self:
            self.serve_forever(_POLL_SECONDS)

    @property
    def watched(self) -> bool:
        return time.monotonic() - self._last_poll < 2 * _POLL_SECONDS

    def _encoded(self, image: RgbImage) -> str:
        view, data = self.viewer.view, io.BytesIO()
        Image.fromarray(image).save(data, view.format, quality=view.quality, compress_level=1)
        return f"data:image/{view.format};base64,{base64.b64encode(data.getbuffer()).decode()}"

    def state_after(self, version: str) -> dict[str, object]:
        """Return the page's state once it differs from that version, or after a short wait."""
        viewer = self.viewer
        if not self.watched:
            viewer.wake()
        self._last_poll = time.monotonic()
        with viewer.changed:
            viewer.changed.wait_for(lambda: str(viewer.version) != version, _POLL_SECONDS)
        state: dict[str, object] = {"version": viewer.version, "ended": viewer.off or self._broken}
        if (snapshot := viewer.latest) is None or self._broken or str(state["version"]) == version:
            return state
        try:
            images = [(caption, self._encoded(one)) for caption, one in viewer.images(snapshot)]
        except Exception as error:
            self._broken = True
            viewer.fail("the http viewer", error)
            return state | {"ended": True}
        return state | {
            "title": snapshot.title,
            "figures": snapshot.figures,
            "sources": snapshot.reader.labels,
            "source": viewer.source_in(snapshot.reader),
            "model": viewer.with_model if snapshot.reader.model_images else None,
            "pictures": images,
        }

    def handle_error(self, request: object, client_address: object) -> None:
        """Ignore it, as a browser hangs up whenever it likes."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which wakes the loop, to be stopped at once
        self.shutdown()
        self.server_close()
