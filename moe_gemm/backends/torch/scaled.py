"""The dense product on cuBLAS's scaled FP8 GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from packaging.version import Version
from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import LinearTactic
from moe_gemm.formats import e4m3
from moe_gemm.formats.fp8 import BLOCK, FP8_BLOCK
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands

ROW_SCALE_ARCHS, BLOCK_SCALE_ARCHS = ("sm_89", "sm_90", "sm_100", "sm_120"), ("sm_90",)
OLDEST_CUDA_FOR_BLOCKS = Version("12.9")
SIZE_MULTIPLE = 16
SCALE_RUN = 4
"""cuBLAS reads block scales in fours: those of x by token, and those of the weight along K."""
_BYTES_PER_US, _FLOPS_PER_US, _LAUNCHES_US = 2.7e6, 1.3e9, 14.0


def _quantize(x: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes with room for so many rows, and a scale for each token. It keeps no float32 copy."""
    largest = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True, dtype=torch.float32)
    scales, codes = e4m3.scale_for(largest), x.new_empty((rows, x.shape[1]), dtype=e4m3.DTYPE)
    torch.mul(x, scales.reciprocal(), out=codes[: len(x)])
    return codes, scales


def _multiply(problem: LinearProblem, x: torch.Tensor, operands: Operands) -> torch.Tensor:
    (weight, scales, bias), tokens = operands, len(x)
    assert scales is not None
    if problem.format == FP8_BLOCK:
        codes, token_scales = _quantize(x, tokens + -tokens % SCALE_RUN)
        x_scales, weight_scales = scales.new_empty((scales.shape[2], len(codes))).T, scales[0].T
        x_scales[:tokens] = token_scales
    else:
        codes, x_scales = _quantize(x, tokens)
        weight_scales = scales.view(1, -1).expand(1, problem.n).contiguous()
    operand = weight.view(e4m3.DTYPE).T
    out = torch._scaled_mm(codes, operand, x_scales, weight_scales, out_dtype=torch.bfloat16)
    return out[:tokens] if bias is None else out[:tokens].add_(bias)


@dataclass(frozen=True)
class ScaledLinear(LinearTactic):
    """torch's own operators round x, in a few launches."""

    n_tile: None = None

    backend: ClassVar[str] = "torch"

    def __str__(self) -> str:
        return "scaled_mm"

    @override
    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        if problem.precision != "w8a8" or problem.out_dtype != "bfloat16":
            return "it takes FP8 weights as w8a8, and gives bfloat16"
        by_block = problem.format == FP8_BLOCK
        archs = BLOCK_SCALE_ARCHS if by_block else ROW_SCALE_ARCHS
        if device.arch not in archs:
            return f"it takes such scales on {', '.join(archs)}, and the device is {device.arch}"
        n, k = (BLOCK, SCALE_RUN * BLOCK) if by_block else (SIZE_MULTIPLE, SIZE_MULTIPLE)
        if problem.n % n or problem.k % k:
            return f"it needs N to be a multiple of {n}, and K of {k}"
        if by_block and torch.version.cuda and Version(torch.version.cuda) < OLDEST_CUDA_FOR_BLOCKS:
            return f"block scales need a torch for CUDA {OLDEST_CUDA_FOR_BLOCKS} or later"
        return None

    @override
    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        size = problem.n * problem.k
        gemm = max(size / _BYTES_PER_US, 2 * tokens * size / _FLOPS_PER_US)
        return _LAUNCHES_US + 5 * tokens * problem.k / _BYTES_PER_US + gemm

    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        """Nothing needs compiling."""
        return []

    @override
    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        return partial(_multiply, problem)
