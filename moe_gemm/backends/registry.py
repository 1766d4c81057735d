"""The kernel families, and which of their tilings may compete."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from autotune import Device
from moe_gemm.backends.base import Family, GemmTactic, Launcher, RouteTactic, Tiling
from moe_gemm.backends.sm90.family import Sm90Family
from moe_gemm.backends.sm100.family import Sm100Family
from moe_gemm.backends.sm120.family import Sm120Family
from moe_gemm.backends.sm120.guest import GuestFamily
from moe_gemm.backends.torch.family import TorchFamily
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.backends.triton.family import TritonFamily
from moe_gemm.formats.base import Biases, Matrices, WeightFormat
from moe_gemm.formats.packings.base import Packing
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.storage import PackedWeights, RowMajorWeights, Weights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.ops.route import RouteProblem

_KINDS = Sm90Family, Sm100Family, Sm120Family, TritonFamily, TorchFamily, GuestFamily
FAMILIES: dict[str, Family] = {kind.name: kind() for kind in _KINDS}
"""In order of preference: the default tactic is of the first that is eligible."""
BACKENDS = tuple(dict.fromkeys(family.backend for family in FAMILIES.values()))
CHOICES = ("auto", *BACKENDS)
TOOLCHAINS = tuple(dict.fromkeys(f.toolchain for f in FAMILIES.values() if f.toolchain))


def _considered(wanted: str) -> list[Family]:
    """A family that only runs on request comes first if it is asked for, and is else left out."""
    asked = (f for f in FAMILIES.values() if not f.is_automatic and f.answers_to(wanted))
    return [*asked, *(family for family in FAMILIES.values() if family.is_automatic)]


def home_family(arch: str, problem: Problem, wanted: str = "auto") -> Family:
    """The first family that serves a layer on an architecture."""
    return next(family for family in _considered(wanted) if family.serves(arch, problem))


def family_on(arch: str, backend: str) -> Family | None:
    """The first of a backend's families that has kernels for an architecture, if any has."""
    own = (family for family in FAMILIES.values() if family.answers_to(backend))
    return next((family for family in own if family.runs_on(arch)), None)


def rejection(backend: str, device: Device, problem: Problem) -> str | None:
    """Why none of a backend's families can run a layer, or None."""
    own = [family for family in FAMILIES.values() if family.answers_to(backend)]
    present = [family for family in own if family.runs_on(device.arch)] or own
    reasons = [family.rejection(device, problem) for family in present]
    return "; ".join(filter(None, reasons)) if all(reasons) else None


def auto_precision(weights: WeightFormat, arch: str, *, has_input_scales: bool) -> str:
    """The precision that `auto` stands for."""
    *faster, plain = weights.auto_precisions
    for name in faster:
        is_possible = has_input_scales or not PRECISIONS[name].inputs.is_calibrated
        if is_possible and any(family.is_made_for(arch, name) for family in FAMILIES.values()):
            return name
    return plain


@lru_cache(maxsize=256)
def verdicts(device: Device, problem: Problem, wanted: str) -> Mapping[Tiling, str | None]:
    """Every tiling, with why it cannot run whatever the pins, or None."""
    found: dict[Tiling, str | None] = {}
    first_packing = None
    for family in _considered(wanted):
        reason = family.rejection(device, problem)
        if not family.answers_to(wanted):
            reason = f"the layer was built with backend={wanted!r}"
        if reason is None and (
            packing := family.packings.get((problem.weights, problem.precision))
        ):
            first_packing = first_packing or packing
            if packing is not first_packing:
                reason = f"it reads another packing, which takes backend={family.backend!r}"
        if reason is None and problem.batch_invariant and _any_runs(found, problem):
            reason = "batch invariance needs one family of kernels for every batch"
        found |= dict.fromkeys(family.tilings(device, problem), reason)
    others = {tiling: reason for tiling, reason in found.items() if tiling != LOOP}
    if device.sm_count and _any_runs(others, problem):
        found[LOOP] = found[LOOP] or "it cannot be captured in a CUDA graph, and others can"
    return found


def _any_runs(found: Mapping[Tiling, str | None], problem: Problem) -> bool:
    return any(why is None and _has_tactics(tiling, problem) for tiling, why in found.items())


def _has_tactics(tiling: Tiling, problem: Problem) -> bool:
    return all(
        any(tactic.rejection(problem, op) is None for tactic in tiling.tactics(problem, op))
        for op in GEMMS
    )


@lru_cache(maxsize=256)
def offered(device: Device, problem: Problem, wanted: str) -> list[Tiling]:
    """The tilings that can run, by backend. Raises `ValueError` if the wanted one has none."""
    tilings = [
        tiling
        for tiling, reason in verdicts(device, problem, wanted).items()
        if reason is None and _has_tactics(tiling, problem)
    ]
    if not tilings:
        reason = rejection(wanted, device, problem) or "none of its tactics fits"
        raise ValueError(f"backend {wanted!r} cannot run this layer: {reason}")
    return tilings


def fallback_notice(device: Device, problem: Problem) -> str | None:
    """Under `auto`, what a GPU runs a layer on and why, if that is less than a user expects."""
    default = offered(device, problem, "auto")[0]
    backends = dict.fromkeys(family.backend for family in _considered("auto"))
    reasons = {backend: rejection(backend, device, problem) for backend in backends}
    why = " ".join(f"The {n} backend is not eligible: {r}." for n, r in reasons.items() if r)
    if device.sm_count and default == LOOP:
        return f"the torch backend, which is slow and cannot be captured in a CUDA graph. {why}"
    # Where the first backend has nothing for such weights, the GPU is meant to run the next.
    first = family_on(device.arch, BACKENDS[0])
    has_format = first and any(weights == problem.weights for weights, _ in first.packings)
    if has_format and default.backend != BACKENDS[0]:
        return f"the {default.backend} backend, which is slower. {why}"
    return None


def packing_for(device: Device, problem: Problem, wanted: str) -> Packing[Any] | None:
    """That of the first family which can run a layer; None if only the torch loop can."""
    tilings = (tiling for tiling in offered(device, problem, wanted) if tiling != LOOP)
    family = next((FAMILIES[tiling.family] for tiling in tilings), None)
    return family.packings[problem.weights, problem.precision] if family else None


def place_weights(
    matrices: Matrices, biases: Biases, device: torch.device, problem: Problem, wanted: str
) -> Weights:
    """Copies the weights to a device, in the packing that the families there read."""
    packing = packing_for(Device.of(device), problem, wanted)
    if packing is None:
        return RowMajorWeights(matrices, device, biases)
    return PackedWeights(matrices, device, packing, biases)


def scratch_bytes(device: Device, problem: Problem, wanted: str, tokens: int) -> int:
    """The most that any family which may run a call needs."""
    families = {FAMILIES[tiling.family] for tiling in offered(device, problem, wanted)}
    sizes = (family.scratch_bytes(device.arch, problem, tokens) for family in families)
    return max(sizes) if tokens else 0


def layer_kernels(problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> list[KernelSpec]:
    """The kernels that a call with two tactics may launch."""
    return FAMILIES[fc1.family].kernels(problem, fc1, fc2)


def build_launcher(
    problem: Problem,
    weights: Weights,
    cache: KernelCache,
    sm_count: int,
    fc1: GemmTactic,
    fc2: GemmTactic,
) -> Launcher:
    """Binds two tactics to the weights, and compiles what is missing."""
    kernels = cache.load(layer_kernels(problem, fc1, fc2))
    return FAMILIES[fc1.family].launcher(problem, weights, (fc1, fc2), kernels, sm_count)


def route_verdicts(arch: str, problem: RouteProblem) -> dict[str, tuple[RouteTactic, str | None]]:
    """By backend, its way to route and why that cannot run, or None."""
    found: dict[str, tuple[RouteTactic, str | None]] = {}
    for family in FAMILIES.values():
        if tactic := family.route_tactic():
            absent = None if family_on(arch, family.backend) else f"it has no kernels for {arch}"
            found[family.backend] = tactic, absent or tactic.rejection(problem)
    return found
