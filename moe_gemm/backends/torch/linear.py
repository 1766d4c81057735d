"""The dense product on torch's GEMM, and the NVFP4 operand that every backend reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch

from autotune import Device
from moe_gemm.formats import nvfp4_fragments as packing
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.jit.cache import Kernel
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands

_BYTES_PER_US, _FLOPS_PER_US, _START_US = 2.7e6, 7e8, 6.0
_DEQUANTIZING_SLOWDOWN = 20
"""It takes dozens of launches, and then a float32 GEMM."""


def pack(matrix: NVFP4Tensor) -> torch.Tensor:
    """`Operands.weight`."""
    return packing.pack(matrix.codes, matrix.block_scales.view(torch.uint8))


def unpack(operands: Operands, n: int, k: int) -> NVFP4Tensor:
    """The row-major matrix."""
    assert operands.global_scale is not None
    codes, scale_bytes = packing.unpack(operands.weight)
    scales = scale_bytes[:n, : k // BLOCK].contiguous().view(torch.float8_e4m3fn)
    return NVFP4Tensor(codes[:n, : k // 2].contiguous(), scales, operands.global_scale)


def in_float32(problem: LinearProblem, x: torch.Tensor, operands: Operands) -> torch.Tensor:
    """Any operands, unrounded. It is what the tuner checks against."""
    weight, scale, bias = operands
    values = weight if scale is None else unpack(operands, problem.n, problem.k).dequantize()
    out = torch.mm(x.float(), values.float().T)
    return out if bias is None else out.add_(bias)


def _multiply(problem: LinearProblem, x: torch.Tensor, operands: Operands) -> torch.Tensor:
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _multiply(problem, x, operands)
    weight, _, bias = operands
    if problem.weights == problem.dtype == problem.out_dtype:
        return torch.nn.functional.linear(x, weight, bias)
    if problem.weights == problem.dtype and x.is_cuda:
        out = torch.mm(x, weight.T, out_dtype=torch.float32)
        return out if bias is None else out.add_(bias)
    return in_float32(problem, x, operands).to(getattr(torch, problem.out_dtype))


@dataclass(frozen=True)
class TorchLinear:
    """cuBLAS on a GPU. NVFP4 weights are dequantised at every call. See `LinearTactic`."""

    n_tile: None = None

    backend: ClassVar[str] = "torch"

    def __str__(self) -> str:
        return "matmul"

    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        """It runs everything."""
        return None

    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        """See `LinearTactic`."""
        size = problem.n * problem.k
        gemm = _START_US + max(2 * size / _BYTES_PER_US, 2 * tokens * size / _FLOPS_PER_US)
        return gemm * (_DEQUANTIZING_SLOWDOWN if problem.weights == "nvfp4" else 1)

    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        """Nothing needs compiling."""
        return []

    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        """See `LinearTactic`."""
        return partial(_multiply, problem)
