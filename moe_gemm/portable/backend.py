"""The Triton kernels, as a `tactics.Backend`."""

from collections.abc import Sequence

from autotune import Device
from moe_gemm import tactics
from moe_gemm.kernel_cache import Kernel
from moe_gemm.kernels.specs import KernelSpec
from moe_gemm.portable.pipeline import Pipeline, kernel_specs
from moe_gemm.portable.tactics import TOKEN_TILES, GemmTactic, Layout
from moe_gemm.problem import Problem
from moe_gemm.triton_kernels import toolchain
from moe_gemm.triton_kernels.specs import Fc1Spec, Fc2Spec
from moe_gemm.weights import PackedWeights, Weights


def layouts(device: Device, problem: Problem) -> Sequence[Layout]:
    """See `Backend`."""
    return [Layout(token_tile, device.arch) for token_tile in TOKEN_TILES]


def rejection(device: Device, problem: Problem) -> str | None:
    """See `Backend`."""
    if problem.w4a4:
        return "the Triton kernels do not quantise activations, as w4a4 needs"
    return toolchain.rejection(device.arch)


def _gemms(
    problem: Problem, fc1: tactics.GemmTactic, fc2: tactics.GemmTactic
) -> tuple[Fc1Spec, Fc2Spec]:
    assert isinstance(fc1, GemmTactic) and isinstance(fc2, GemmTactic)
    return fc1.fc1_kernel(problem), fc2.fc2_kernel(problem)


def kernels(problem: Problem, fc1: tactics.GemmTactic, fc2: tactics.GemmTactic) -> list[KernelSpec]:
    """See `Backend`."""
    return kernel_specs(problem, *_gemms(problem, fc1, fc2))


def launcher(
    problem: Problem,
    weights: Weights,
    tactics: tuple[tactics.GemmTactic, tactics.GemmTactic],
    kernels: Sequence[Kernel],
    sm_count: int,
) -> Pipeline:
    """See `Backend`."""
    assert isinstance(weights, PackedWeights)
    return Pipeline(problem, weights, _gemms(problem, *tactics), kernels)
