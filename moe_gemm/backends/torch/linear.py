"""The dense product on torch's GEMM."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import LinearTactic
from moe_gemm.formats.base import values_of
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands, unpack_operands

_BYTES_PER_US, _FLOPS_PER_US, _START_US = 2.7e6, 7e8, 6.0
_DEQUANTIZING_SLOWDOWN = 20
"""It takes dozens of launches, and then a float32 GEMM."""


def in_float32(problem: LinearProblem, x: torch.Tensor, operands: Operands) -> torch.Tensor:
    """Any operands, with x rounded as the precision says. It is what the tuner checks against."""
    weight, _, bias = operands
    shape = problem.n, problem.k
    matrix = unpack_operands(problem.weights, operands, *shape) if problem.format else weight
    out = torch.mm(problem.inputs.round_x(x.float(), None), values_of(matrix).T)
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
class TorchLinear(LinearTactic):
    """cuBLAS on a GPU. Quantised weights are dequantised at every call."""

    n_tile: None = None

    backend: ClassVar[str] = "torch"

    def __str__(self) -> str:
        return "matmul"

    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        """It runs everything."""
        return None

    @override
    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        size = problem.n * problem.k
        gemm = _START_US + max(2 * size / _BYTES_PER_US, 2 * tokens * size / _FLOPS_PER_US)
        return gemm * (_DEQUANTIZING_SLOWDOWN if problem.format else 1)

    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        """Nothing needs compiling."""
        return []

    @override
    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        return partial(_multiply, problem)
