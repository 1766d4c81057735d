"""The dense product's Triton tactics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from typing_extensions import override

from autotune import Device
from moe_gemm.backends import launch
from moe_gemm.backends.base import LinearTactic
from moe_gemm.backends.triton.cost import linear_us
from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.backends.triton.kernels.decoders import DECODERS, PLAIN
from moe_gemm.backends.triton.kernels.specs import (
    REDUCE_BLOCK,
    TritonLoop,
    linear_spec,
    quantize_tokens_spec,
    reduce_spec,
)
from moe_gemm.backends.triton.tiles import plan_loop
from moe_gemm.formats.geometry import cdiv
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands

TILES = ((64, 16), (64, 32), (64, 64), (128, 64), (128, 128), (256, 128))
"""Weight rows and tokens."""
SPLITS = (1, 2, 4, 8, 16, 32)
MIN_SPLIT_K = 128
DTYPES = ("bfloat16", "float16")


@dataclass(frozen=True)
class TritonLinear(LinearTactic):
    """Splits of K are stored in float32, and a second launch adds them up."""

    n_tile: int
    token_tile: int
    splits: int
    arch: str

    backend: ClassVar[str] = "triton"

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}_split{self.splits}"

    @override
    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        if reason := toolchain.rejection(device.arch, with_fp8=problem.inputs.is_quantized):
            return reason
        if problem.dtype not in DTYPES or not (problem.format or problem.weights == problem.dtype):
            return "it needs a 16-bit x, and weights that are quantised or in x's dtype"
        if problem.format and (problem.weights, problem.precision) not in DECODERS:
            return f"the Triton kernels do not read {problem.format.title} weights"
        if self.splits > 1 and problem.k < self.splits * MIN_SPLIT_K:
            return f"K is too short for {self.splits} splits"
        return self.loop(problem).rejection()

    def loop(self, problem: LinearProblem) -> TritonLoop:
        """Plans the main loop for a problem."""
        decoder = DECODERS[problem.weights, problem.precision] if problem.format else PLAIN
        return plan_loop(decoder, self.n_tile, self.token_tile, self.arch)

    @override
    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        return linear_us(problem, self.loop(problem), self.splits, tokens, sm_count, self.arch)

    @override
    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        out_dtype = "float32" if self.splits > 1 else problem.out_dtype
        gemm = linear_spec(self.loop(problem), problem.dtype, out_dtype, problem.n, problem.k)
        before = [quantize_tokens_spec(problem.dtype, problem.k)] * problem.inputs.is_quantized
        return [*before, gemm, *[reduce_spec(problem.out_dtype)] * (self.splits > 1)]

    @override
    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        return _Multiply(problem, self.loop(problem), self.splits, kernels)


class _Multiply:
    def __init__(
        self, problem: LinearProblem, loop: TritonLoop, splits: int, kernels: Sequence[Kernel]
    ) -> None:
        self._shape, self._dtype = (problem.n, problem.k), getattr(torch, problem.out_dtype)
        given = iter(kernels)
        self._quantize = next(given) if problem.inputs.is_quantized else None
        self._gemm, self._reduce = next(given), next(given, None)
        self._token_tile, self._blocks = loop.token_tile, cdiv(problem.n, loop.n_tile)
        stages = cdiv(problem.k, loop.stage_k)
        self._split_stages = cdiv(stages, splits)
        # Rounding up may leave the last splits with nothing to do.
        self._splits = cdiv(stages, self._split_stages)

    def __call__(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        (n, k), (weight, scale, bias) = self._shape, operands
        tokens, device, splits = x.shape[0], x.get_device(), self._splits
        out = x.new_empty((tokens, n), dtype=self._dtype)
        sums = x.new_empty((splits, tokens, n), dtype=torch.float32) if self._reduce else out
        biases = (0, 0) if bias is None else (bias.data_ptr(), 1)
        matrix = weight.data_ptr(), 0 if scale is None else scale.data_ptr(), *biases, n, k
        stream, rounded, stride = launch.current_stream(device), (x.data_ptr(), 0), x.stride()[0]
        if self._quantize:
            codes = x.new_empty((tokens, k), dtype=torch.uint8)
            scales = x.new_empty(tokens, dtype=torch.float32)
            rounded = codes.data_ptr(), scales.data_ptr()
            quantize = x.data_ptr(), *rounded, 0, 0, tokens, stride, k
            self._quantize(quantize, tokens, device, stream)
            stride = k
        rows = *rounded, sums.data_ptr(), stride, tokens, self._split_stages
        ctas = splits * self._blocks * cdiv(tokens, self._token_tile)
        self._gemm((*matrix, *rows), ctas, device, stream)
        if self._reduce:
            reduce = sums.data_ptr(), out.data_ptr(), tokens * n, splits
            self._reduce(reduce, cdiv(tokens * n, REDUCE_BLOCK), device, stream)
        return out


def triton_linears(device: Device) -> list[TritonLinear]:
    """The candidates, eligible or not."""
    return [TritonLinear(*tile, splits, device.arch) for tile in TILES for splits in SPLITS]
