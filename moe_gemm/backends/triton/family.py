"""The Triton kernels, as a `tactics.Backend`."""

from collections.abc import Sequence

from autotune import Device
from moe_gemm.backends import base as tactics
from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.backends.triton.kernels.specs import Fc1Spec, Fc2Spec
from moe_gemm.backends.triton.pipeline import TritonPipeline, kernel_specs
from moe_gemm.backends.triton.tactics import TOKEN_TILES, TritonTactic, TritonTiling
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.cache import Kernel
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import Problem


def layouts(device: Device, problem: Problem) -> Sequence[TritonTiling]:
    """See `Backend`."""
    return [TritonTiling(token_tile, device.arch) for token_tile in TOKEN_TILES]


def rejection(device: Device, problem: Problem) -> str | None:
    """See `Backend`."""
    if problem.w4a4:
        return "the Triton kernels do not quantise activations, as w4a4 needs"
    return toolchain.rejection(device.arch)


def _gemms(
    problem: Problem, fc1: tactics.GemmTactic, fc2: tactics.GemmTactic
) -> tuple[Fc1Spec, Fc2Spec]:
    assert isinstance(fc1, TritonTactic) and isinstance(fc2, TritonTactic)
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
) -> TritonPipeline:
    """See `Backend`."""
    assert isinstance(weights, PackedWeights)
    return TritonPipeline(problem, weights, _gemms(problem, *tactics), kernels)
