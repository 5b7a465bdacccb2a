"""Encodes one MP4 file. This is the only module that imports `av`, so it is imported lazily."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from rlmesh._rlmesh import needs_extra
from rlmesh._watch.frames import RgbImage

with needs_extra("video", "recording video"):
    import av


class VideoWriter:
    """Writes one camera's video of one episode, under a temporary name until it is finished.

    Its methods run in order on an encoder's thread, so an error is kept in `failure` and not
    raised.
    """

    def __init__(self, camera: str, path: Path, fps: int, quality: int) -> None:
        self.camera, self.path, self.frames, self.width, self.height = camera, path, 0, 0, 0
        self.failure: Exception | None = None
        self._partial, self._fps, self._quality = path.with_suffix(".part"), fps, quality
        self._file: Any = None  # an av container, from the first frame on

    def _open(self, image: RgbImage) -> None:
        self.height, self.width = image.shape[:2]
        self._partial.parent.mkdir(parents=True, exist_ok=True)
        self._file = av.open(f"file:{self._partial}", "w", "mp4", options={"movflags": "faststart"})
        # No lookahead, as each lane's encoder would hold dozens of frames for it.
        settings = {
            "preset": "veryfast",
            "tune": "zerolatency",
            "crf": f"{51 - self._quality * 0.45}",
        }
        self._stream = self._file.add_stream("libx264", self._fps, options=settings)
        codec = self._stream.codec_context
        codec.height, codec.width, codec.pix_fmt = self.height, self.width, "yuv420p"
        codec.thread_count = 1
        codec.colorspace = 6  # BT.601, by which the frames are converted

    def raise_if_unwritten(self) -> None:
        """Raise for a full disk, which ends the run. A frame that cannot be encoded does not."""
        if isinstance(error := self.failure, OSError):
            why = f"{error.strerror}, so a video cannot be written"
            raise OSError(error.errno, why, str(self.path)) from error

    def add(self, image: RgbImage) -> None:
        if self.failure is not None:
            return
        try:
            if any(odd := [size % 2 for size in image.shape[:2]]):  # browsers need even sizes
                image = np.pad(image, [(0, odd[0]), (0, odd[1]), (0, 0)], mode="edge")
            if self._file is None:
                self._open(image)
            self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
            self.frames += 1
        except Exception as error:
            self.failure = error

    def close(self) -> None:
        """Flush the encoder and close the temporary file."""
        file, self._file = self._file, None
        try:
            if file is not None:
                with file:
                    if self.failure is None:
                        file.mux(self._stream.encode())
        except Exception as error:
            self.failure = self.failure or error
        self._stream = None

    def finish(self, keep: bool) -> bool:
        """Give the file its real name, or else delete it. Returns whether there is a video now."""
        self.close()
        try:
            if kept := keep and self.failure is None and self.frames > 0:
                self._partial.replace(self.path)
        except OSError as error:
            self.failure, kept = error, False
        with contextlib.suppress(OSError):
            self._partial.unlink(missing_ok=True)
            self._partial.parent.rmdir()  # unless another camera has used it
        return kept
