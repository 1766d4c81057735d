"""Our CuTeDSL kernels, as a `tactics.Backend`."""

from collections.abc import Sequence

from autotune import Device
from moe_gemm.backends.base import GemmTactic, Tiling, gemm_specs
from moe_gemm.backends.cutedsl.kernels.specs import SortSpec
from moe_gemm.backends.cutedsl.pipeline import CutePipeline, kernel_specs
from moe_gemm.backends.targets import TARGETS, target_for
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.cache import Kernel
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import Problem


def layouts(device: Device, problem: Problem) -> Sequence[Tiling]:
    """See `Backend`."""
    return target_for(device.arch, problem.precision).layouts


def rejection(device: Device, problem: Problem) -> str | None:
    """See `Backend`."""
    target = TARGETS.get(device.arch)
    if target is None:
        known = ", ".join(TARGETS)
        return f"it has kernels for Hopper and Blackwell ({known}), and the device is {device.arch}"
    if problem.precision not in target.precisions:
        return (
            f"its {device.arch} kernels are w4a4, which needs NVFP4 weights and input_scales, "
            f"and not {problem.precision}"
        )
    if problem.local_experts > SortSpec.max_experts:
        return f"it takes at most {SortSpec.max_experts} local experts, not {problem.local_experts}"
    return None


def kernels(problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> list[KernelSpec]:
    """See `Backend`."""
    return kernel_specs(problem, *gemm_specs(problem, fc1, fc2))


def launcher(
    problem: Problem,
    weights: Weights,
    tactics: tuple[GemmTactic, GemmTactic],
    kernels: Sequence[Kernel],
    sm_count: int,
) -> CutePipeline:
    """See `Backend`."""
    assert isinstance(weights, PackedWeights)
    return CutePipeline(problem, weights, gemm_specs(problem, *tactics), kernels, sm_count)
