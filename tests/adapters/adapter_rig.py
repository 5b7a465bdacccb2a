"""Small envs on paper for the adapter tests, and the image steps restated in float64 NumPy."""

import math

import numpy as np
from gymnasium import spaces

import rlmesh.adapters as adapt

GRIP = adapt.Action(adapt.Actuator(adapt.ACTION_GRIPPER, 1))


def box(*shape, low=-np.inf, high=np.inf, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


def pixels(*shape):
    return box(*shape, low=0, high=255, dtype=np.uint8)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def observing(tags, space, inputs, output=GRIP, **options):
    spec = adapt.ModelSpec(inputs, output)
    return adapt.resolve(adapt.EnvTags(tags, output), space, box(output.dim), spec, **options)


def viewing(shape, tag=None, space=None, **image):
    """An adapter from a bare camera to a bare image."""
    camera = adapt.ImageTag(adapt.IMAGE_PRIMARY, **(tag or {}))
    return observing(camera, space or pixels(*shape), adapt.Image(adapt.IMAGE_PRIMARY, **image))


def acting(env, model, space=None):
    """An adapter between two actions, each an Action or one Actuator."""
    env, model = (a if isinstance(a, adapt.Action) else adapt.Action(a) for a in (env, model))
    spec = adapt.ModelSpec({}, model)
    return adapt.resolve(adapt.EnvTags({}, env), spaces.Dict(), space or box(env.dim), spec)


def half_up(value):
    return math.floor(value + 0.5)


def weights(n, m, zoom, resample):
    scale = n * zoom / m
    centre = (n * (1 - zoom) / 2 + (np.arange(m) + 0.5) * scale)[:, None]
    t = np.arange(n)[None]
    x = np.abs(t + 0.5 - centre) / max(scale, 1)
    w = {
        "bilinear": lambda: np.maximum(0, 1 - np.abs(t - np.clip(centre - 0.5, 0, n - 1))),
        "bilinear_aa": lambda: np.maximum(0, 1 - x),
        "bicubic_aa": lambda: np.select(
            [x < 1, x < 2], [1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2]
        ),
        "lanczos3_aa": lambda: np.sinc(x) * np.sinc(x / 3) * (x < 3),
        "area": lambda: np.maximum(
            0, np.minimum(t + 1, centre + scale / 2) - np.maximum(t, centre - scale / 2)
        ),
    }[resample]()
    return w / w.sum(axis=1, keepdims=True)


def exact_resize(frame, h, w, resample="bilinear", fit="stretch", crop=1.0, crop_mode="zoom"):
    """An HWC frame's levels before the last rounding."""
    height, width = frame.shape[:2]
    keeps = [min(max(half_up(n * crop), 1), n) for n in (height, width)]
    if keeps[0] * w == keeps[1] * h:
        fit = "stretch"
    if crop_mode == "slice":
        top, left = (height - keeps[0]) // 2, (width - keeps[1]) // 2
        frame, crop = frame[top : top + keeps[0], left : left + keeps[1]], 1.0
        height, width = keeps
    bh, bw, rh, rw = height * crop, width * crop, h, w
    if fit == "crop":
        scale = max(h / bh, w / bw)
        rh, rw = max(h, half_up(bh * scale)), max(w, half_up(bw * scale))
    elif fit == "pad":
        scale = min(h / bh, w / bw)
        rh, rw = min(max(half_up(bh * scale), 1), h), min(max(half_up(bw * scale), 1), w)
    planes = frame.astype(float).transpose(2, 0, 1)
    planes = np.clip(planes @ weights(width, rw, crop, resample).T, 0, 255)
    out = np.clip(weights(height, rh, crop, resample) @ planes, 0, 255).transpose(1, 2, 0)
    if fit == "crop":
        return out[(rh - h) // 2 :, (rw - w) // 2 :][:h, :w]
    padded = np.zeros((h, w, frame.shape[2]))
    padded[(h - rh) // 2 :, (w - rw) // 2 :][:rh, :rw] = out
    return padded


def levels_apart(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).max()
