"""Decides which of EGL's devices a worker draws on.

EGL numbers its devices in an order of its own, counts software renderers among them, and takes no
notice of CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Device:
    """A GPU or a software renderer, as EGL lists it."""

    index: int
    """Its place in EGL's list, which is what MUJOCO_EGL_DEVICE_ID means."""
    is_software: bool = False
    cuda: int | None = None
    """CUDA's number for it when every GPU is visible."""
    uuid: str | None = None
    """Its UUID, as 32 hexadecimal digits."""

    def is_named(self, name: str) -> bool:
        """Whether an entry of CUDA_VISIBLE_DEVICES, a number or the start of a UUID, means it."""
        if name.startswith("GPU-") and self.uuid:
            return self.uuid.startswith(name[4:].replace("-", "").lower())
        return name.isdecimal() and int(name) == self.cuda


def _visible(devices: Sequence[Device], names: str) -> list[Device]:
    """The GPUs that are named. As in CUDA, the list ends at an entry that names none."""
    found: list[Device] = []
    for name in names.split(","):
        if not (named := [device for device in devices if device.is_named(name.strip())]):
            break
        found.append(named[0])
    return found


def in_order_of_preference(
    devices: Sequence[Device], cuda_visible_devices: str | None, worker: int
) -> list[Device]:
    """The devices that a worker may use: its own GPU, then the other GPUs, then software."""
    if cuda_visible_devices is not None:
        groups = [_visible(devices, cuda_visible_devices)]
    else:
        # A group of their own keeps workers off a built-in GPU, and off Mesa's second entry for
        # each NVIDIA card.
        with_cuda = [device for device in devices if device.cuda is not None]
        others = [device for device in devices if device.cuda is None and not device.is_software]
        groups = [sorted(with_cuda, key=lambda device: device.cuda or 0), others]
    gpus = [group[(worker + i) % len(group)] for group in groups for i in range(len(group))]
    return gpus + [device for device in devices if device.is_software]
