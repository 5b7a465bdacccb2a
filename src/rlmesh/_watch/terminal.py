"""Shows the live viewer in a terminal: two pixels to a character, on the alternate screen."""

from __future__ import annotations

import contextlib
import os
import re
import select
import sys
import termios
import threading
import tty

import numpy as np
from PIL import Image

from rlmesh._watch.display import ViewerState
from rlmesh._watch.frames import RgbImage, StepSnapshot
from rlmesh.results.text import printable

_ENTER, _LEAVE = b"\x1b[?1049h\x1b[?25l\x1b[?7l", b"\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_CELL = np.frombuffer("\x1b[38;2;000;000;000;48;2;000;000;000m\u2580".encode(), np.uint8)
_DIGITS = np.flatnonzero(ord("0") == _CELL)
_DECIMAL = np.array([list(b"%03d" % level) for level in range(256)], np.uint8)
_KEYS = {"\t": "Tab", "\x1b": "Escape", "\x1b[C": "ArrowRight", "\x1b[D": "ArrowLeft"}
_KEYS |= {"\x1bOC": "ArrowRight", "\x1bOD": "ArrowLeft"}
_KEYSTROKE = re.compile(r"\x1b(?:\[[0-9;]*.|O.|[^\x1b])?|.", re.DOTALL)
_TEXT_ROWS = 3


def _half_blocks(image: RgbImage, columns: int, rows: int) -> tuple[int, list[bytes]]:
    """Draw an image as large as fits, and return its width in characters and its lines."""
    height, width = image.shape[:2]
    scale = min(columns / width, 2 * rows / height)
    width, rows = max(int(width * scale), 1), max(int(height * scale / 2), 1)
    small = np.asarray(Image.fromarray(image).resize((width, 2 * rows), Image.Resampling.BOX))
    cells = np.tile(_CELL, (rows, width, 1))
    cells[..., _DIGITS] = _DECIMAL[np.dstack([small[::2], small[1::2]])].reshape(rows, width, -1)
    return width, [line.tobytes() + b"\x1b[0m" for line in cells]


class TerminalDisplay:
    """Draws on standard error and reads keys from standard input, on a thread of its own."""

    watched = True

    def __init__(self, viewer: ViewerState) -> None:
        self._viewer, self._out = viewer, sys.stderr.fileno()
        if not os.isatty(self._out):
            raise OSError('standard error is not a terminal; try view="http"')
        self._modes = None
        # A job in the background would be stopped for touching the keyboard.
        if os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp():
            self._modes = termios.tcgetattr(0)
            tty.setcbreak(0)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rlmesh-viewer", daemon=True)
        self._thread.start()

    def _write(self, data: bytes) -> None:
        while data := data[os.write(self._out, data) :]:
            pass

    def _run(self) -> None:
        viewer, drawn = self._viewer, -1
        try:
            self._write(_ENTER)
            while not self._closing.is_set():
                with viewer.changed:
                    viewer.changed.wait_for(lambda: viewer.version != drawn, 0.05)  # noqa: B023
                if self._modes and select.select([0], [], [], 0)[0]:
                    for key in _KEYSTROKE.findall(os.read(0, 256).decode(errors="ignore")):
                        viewer.press(_KEYS.get(key, key))
                if viewer.version != drawn:
                    drawn = viewer.version
                    if (snapshot := viewer.latest) is not None and not viewer.off:
                        self._write(self._draw(snapshot))
        except Exception as error:
            self.watched = False
            viewer.fail("the terminal viewer", error)
        finally:
            with contextlib.suppress(OSError):
                self._write(_LEAVE)

    def _draw(self, snapshot: StepSnapshot) -> bytes:
        columns, rows = os.get_terminal_size(self._out)
        columns, rows = columns or 80, (rows or 24) - _TEXT_ROWS
        images, source = self._viewer.images(snapshot), self._viewer.source_in(snapshot.reader)
        share = (columns + 1) // max(len(images), 1) - 1
        drawn = [_half_blocks(image, share, rows) for _, image in images]
        lines = [
            b" ".join(own[row] if row < len(own) else b" " * width for width, own in drawn)
            for row in range(max((len(own) for _, own in drawn), default=0))
        ]
        widths = [width for width, _ in drawn[:-1]] + [columns] * bool(drawn)
        captions = (
            printable(name)[:n].ljust(n) for (name, _), n in zip(images, widths, strict=True)
        )
        figures = "  ".join(f"{name} {value}" for name, value in snapshot.figures.items())
        sources = " ".join(
            f"[{number} {label}]" if label == source else f"{number} {label}"
            for number, label in enumerate(snapshot.reader.labels, 1)
        )
        texts = [
            " ".join(captions),
            f"{snapshot.title}  {figures}",
            f"{sources}  m model  n next  q quit",
        ]
        first, *rest = (printable(text)[:columns].rstrip().encode() for text in texts)
        return b"\x1b[H" + b"\x1b[K\r\n".join([first, *lines, *rest]) + b"\x1b[J"

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)
        if self._modes is not None:
            termios.tcsetattr(0, termios.TCSANOW, self._modes)
