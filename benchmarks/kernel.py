"""Times whole adapter steps beside the fastest other tool for the same job.

    pip install opencv-python-headless cykooz.resizer
    python benchmarks/kernel.py [GROUP ...]

Exits 0 only if no row is slower than its rival. With RLMESH_SIMD=off the portable loops are
timed, beside Pillow alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import statistics
import sys
import time
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces
from kernel_rivals import CONVOLUTIONS, CROP, OPENCV, Job, Step, rivals

import rlmesh.adapters as adapt
from rlmesh._core.canvas import instruction_set

MODES = (*OPENCV, *CONVOLUTIONS)
RESIZES = (
    ((64, 64), (48, 48)),
    ((64, 64), (224, 224)),
    ((128, 128), (64, 64)),
    ((210, 160), (84, 84)),
    ((256, 256), (224, 224)),
    ((448, 448), (224, 224)),
    ((480, 640), (168, 224)),
    ((720, 1280), (216, 384)),
    ((1080, 1920), (64, 64)),
    ((1080, 1920), (224, 224)),
    ((1080, 1920), (540, 960)),
    ((1080, 1920), (720, 1280)),
)
SOME_RESIZES = RESIZES[0], RESIZES[4], RESIZES[6], RESIZES[9]
COPIES = tuple((size, size) for size in ((64, 64), (256, 256), (1080, 1920)))
DTYPES = ("uint8", "int32", "float16", "float32", "float64")
ROUNDS, ROUND_SECONDS = 5, 0.004


def groups() -> dict[str, list[Job]]:
    product = itertools.product
    return {
        "resample": [Job(*sizes, mode) for mode, sizes in product(MODES, RESIZES)],
        "crop": [
            Job(*sizes, mode, crop)
            for crop, mode, sizes in product(("zoom", "slice"), MODES, SOME_RESIZES)
        ],
        "dtype": [
            Job(*sizes, dtype=dtype, source_layout=given, layout=wanted)
            for dtype, given, wanted, sizes in product(
                DTYPES, ("hwc", "chw"), ("hwc", "chw"), SOME_RESIZES
            )
        ],
        "channels": [
            Job(*sizes, mode, channels=channels)
            for channels, mode, sizes in product((1, 4), MODES, SOME_RESIZES)
        ],
        "unresized": [
            Job(*sizes, dtype=dtype, source_layout=given, layout=wanted, turn=turn)
            for dtype, (given, wanted, turn), sizes in product(
                ("uint8", "float32"),
                (("hwc", "hwc", True), ("hwc", "chw", False), ("chw", "hwc", False)),
                COPIES,
            )
        ],
    }


def ours(job: Job, shape: tuple[int, ...]) -> Step:
    action = adapt.Action(adapt.Actuator(adapt.ACTION_GRIPPER, 1))
    image = adapt.Image(
        adapt.IMAGE_PRIMARY,
        *job.target,
        layout=job.layout,
        dtype=job.dtype,
        normalize=job.dtype.startswith("float"),
        upside_down=job.turn,
        resample=job.resample,
        allow_upscale=True,
        fit="stretch",
        crop=CROP if job.crop_mode else None,
        crop_mode=job.crop_mode or "zoom",
    )
    return adapt.resolve(
        adapt.EnvTags(adapt.ImageTag(adapt.IMAGE_PRIMARY, job.source_layout), action),
        spaces.Box(0, 255, shape, np.uint8),
        spaces.Box(-1, 1, (1,)),
        adapt.ModelSpec(image, action),
    ).transform_obs


def microseconds(step: Step, frames: Iterator[np.ndarray]) -> float:
    step(next(frames))
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        step(next(frames))
        calls += 1
    return elapsed / calls * 1e6


def race(job: Job, only: str) -> tuple[float, str, float]:
    """Our time, then the name and time of the fastest rival."""
    size = job.source
    shape = (job.channels, *size) if job.source_layout == "chw" else (*size, job.channels)
    # Mid-range noise never overshoots, so the order of a rival's passes does not show.
    frames = np.random.default_rng(0).integers(80, 176, (3, *shape), np.uint8)
    steps = {name: step for name, step in rivals(job).items() if name.startswith(only)}
    steps["ours"] = ours(job, shape)
    want = steps["ours"](frames[0]).astype(float).ravel()
    level = 1 / 255 if job.dtype.startswith("float") else 1
    for name, step in steps.items():
        slices_instead = job.crop_mode == "zoom" and job.resample in OPENCV
        if not slices_instead and np.abs(step(frames[0]).ravel() - want).max() > 2.5 * level:
            raise SystemExit(f"{name} does another job than {job}")
    turns = itertools.cycle(frames)
    rounds = [[microseconds(step, turns) for step in steps.values()] for _ in range(ROUNDS)]
    times = dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    mine = times.pop("ours")
    return mine, min(times, key=times.get), min(times.values())


def keep_freed_memory() -> None:
    """Spares the rivals a page fault for every page of every large array (glibc only)."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def main(chosen: list[str]) -> int:
    keep_freed_memory()
    only = "Pillow" if instruction_set() == "portable" else ""
    every, slower = groups(), 0
    if not set(chosen) <= set(every):
        raise SystemExit(f"choose among {list(every)}")
    for group in chosen or every:
        ratios = []
        for job in every[group]:
            if any(name.startswith(only) for name in rivals(job)):
                mine, rival, theirs = race(job, only)
                ratios.append(theirs / mine)
                print(f"{job!s:58}{mine:8.1f} us {theirs:9.1f} us {ratios[-1]:6.2f}x  {rival}")
        if ratios:
            middle = statistics.median(ratios)
            print(f"{group}: {len(ratios)} rows, least {min(ratios):.2f}x, median {middle:.2f}x\n")
        slower += sum(ratio < 1 for ratio in ratios)
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
