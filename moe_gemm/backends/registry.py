"""The layer's backends, and which of their layouts may compete."""

from collections.abc import Mapping
from functools import lru_cache

import torch

from autotune import Device
from moe_gemm.backends.base import Backend, GemmTactic, Launcher, Tiling
from moe_gemm.backends.cutedsl import family as cutedsl_backend
from moe_gemm.backends.targets import TARGETS, target_for
from moe_gemm.backends.torch import moe as torch_backend
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.backends.triton import family as triton_backend
from moe_gemm.formats.storage import Biases, Matrices, PackedWeights, RowMajorWeights, Weights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.moe import GEMMS, Problem

BACKENDS: Mapping[str, Backend] = {
    "cutedsl": cutedsl_backend,
    "triton": triton_backend,
    "torch": torch_backend,
}
"""In order of preference: the default tactic is of the first that is eligible."""
CHOICES = ("auto", "cutedsl", "triton", "torch")


@lru_cache(maxsize=256)
def verdicts(device: Device, problem: Problem, wanted: str) -> Mapping[Tiling, str | None]:
    """Every layout, with why it cannot run whatever the pins, or None."""
    found: dict[Tiling, str | None] = {}
    for name, backend in BACKENDS.items():
        reason = backend.rejection(device, problem)
        if wanted not in ("auto", name):
            reason = f"the layer was built with backend={wanted!r}"
        found |= dict.fromkeys(backend.layouts(device, problem), reason)
    others = (layout for layout, reason in found.items() if reason is None and layout != LOOP)
    if device.sm_count and any(_has_tactics(layout, problem) for layout in others):
        found[LOOP] = found[LOOP] or "it cannot be captured in a CUDA graph, and others can"
    return found


def _has_tactics(layout: Tiling, problem: Problem) -> bool:
    return all(
        any(tactic.rejection(problem, op) is None for tactic in layout.tactics(problem, op))
        for op in GEMMS
    )


def offered(device: Device, problem: Problem, wanted: str) -> list[Tiling]:
    """The layouts that can run, by backend. Raises `ValueError` if the wanted one has none."""
    layouts = [
        layout
        for layout, reason in verdicts(device, problem, wanted).items()
        if reason is None and _has_tactics(layout, problem)
    ]
    if not layouts:
        reason = BACKENDS[wanted].rejection(device, problem) or "none of its tactics fits"
        raise ValueError(f"backend {wanted!r} cannot run this layer: {reason}")
    return layouts


def fallback_notice(device: Device, problem: Problem) -> str | None:
    """Under `auto`, if a GPU runs a layer on less than its user would expect."""
    default = offered(device, problem, "auto")[0]
    reasons = {name: backend.rejection(device, problem) for name, backend in BACKENDS.items()}
    why = " ".join(f"The {n} backend is not eligible: {r}." for n, r in reasons.items() if r)
    if device.sm_count and default == LOOP:
        return f"the torch backend, which is slow and cannot be captured in a CUDA graph. {why}"
    # Elsewhere Triton is what this GPU is meant to run.
    has_ours = device.arch == "sm_90" or (device.arch in TARGETS and problem.precision != "bf16")
    if has_ours and default.backend != "cutedsl":
        return f"the {default.backend} backend, which is slower. {why}"
    return None


def place_weights(
    matrices: Matrices, biases: Biases, device: torch.device, problem: Problem, wanted: str
) -> Weights:
    """Copies the weights to a device, in the layout that the backends there read."""
    card = Device.of(device)
    if offered(card, problem, wanted) == [LOOP]:
        return RowMajorWeights(matrices, device, biases)
    return PackedWeights(matrices, device, target_for(card.arch, problem.precision).packing, biases)


def build_launcher(
    problem: Problem,
    weights: Weights,
    cache: KernelCache,
    sm_count: int,
    fc1: GemmTactic,
    fc2: GemmTactic,
) -> Launcher:
    """Compiles what is missing."""
    backend = BACKENDS[fc1.backend]
    kernels = cache.load(backend.kernels(problem, fc1, fc2))
    return backend.launcher(problem, weights, (fc1, fc2), kernels, sm_count)
