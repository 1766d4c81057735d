"""The card that `--device` or `--arch` names, which need not be in this machine."""

import re

import torch

from autotune import Device
from moe_gemm._checks import alternatives

KNOWN_DEVICES = (
    Device("sm_90", "NVIDIA H100 80GB HBM3", 132),
    Device("sm_90", "NVIDIA H100 PCIe", 114),
    Device("sm_90", "NVIDIA H100 NVL", 132),
    Device("sm_90", "NVIDIA H200", 132),
    Device("sm_90", "NVIDIA H20", 78),
    Device("sm_90", "NVIDIA GH200 480GB", 132),
    Device("sm_100", "NVIDIA B200", 148),
    Device("sm_100", "NVIDIA GB200", 152),
    Device("sm_103", "NVIDIA B300 SXM6 AC", 148),
    Device("sm_80", "NVIDIA A100-SXM4-80GB", 108),
    Device("sm_80", "NVIDIA A100-SXM4-40GB", 108),
    Device("sm_80", "NVIDIA A100 80GB PCIe", 108),
    Device("sm_86", "NVIDIA A40", 84),
    Device("sm_86", "NVIDIA A10", 72),
    Device("sm_86", "NVIDIA GeForce RTX 3090", 82),
    Device("sm_87", "Orin", 16),
    Device("sm_89", "NVIDIA L40S", 142),
    Device("sm_89", "NVIDIA L4", 58),
    Device("sm_89", "NVIDIA GeForce RTX 4090", 128),
    Device("sm_110", "NVIDIA Thor", 20),
    Device("sm_120", "NVIDIA GeForce RTX 5090", 170),
    Device("sm_121", "NVIDIA GB10", 48),
)
"""For machines with no GPU. The first of an architecture stands for it."""


def present_devices() -> list[Device]:
    """The visible GPUs."""
    return [Device.of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _arch_name(text: str) -> str:
    """Reads `sm_90` as nvcc and torch spell it too: sm_90a, sm90, 90 or 9.0."""
    match = re.fullmatch(r"(?:sm[_-]?)?(\d+)\.?(\d)[af]?", text.strip().lower())
    return f"sm_{match[1]}{match[2]}" if match else text


def find_device(arch: str | None, name: str | None) -> Device:
    """The first card of an architecture, or with all of a name's words. This machine's go first."""
    cards = (*present_devices(), *KNOWN_DEVICES)
    if name is not None:
        if (words := _words(name)) and (found := [c for c in cards if words <= _words(c.name)]):
            return found[0]
        names = dict.fromkeys(repr(card.name) for card in cards)
        raise ValueError(f"--device must name {alternatives(names)}, got {name!r}")
    if found := [card for card in cards if arch is None or card.arch == _arch_name(arch)]:
        return found[0]
    archs = dict.fromkeys(card.arch for card in cards)
    raise ValueError(f"--arch must be {alternatives(archs)}, got {arch!r}")
