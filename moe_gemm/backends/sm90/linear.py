"""Hopper's tactics for the dense product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from typing_extensions import override

from autotune import Device
from moe_gemm.backends import launch
from moe_gemm.backends.base import LinearTactic
from moe_gemm.backends.cutedsl.decodings import DECODINGS
from moe_gemm.backends.cutedsl.stages import longest_stage
from moe_gemm.backends.sm90.cost import linear_us
from moe_gemm.backends.sm90.kernels.a16_spec import Sm90LinearSpec
from moe_gemm.formats.geometry import CHUNK_K, PANEL_ROWS, cdiv
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands

TILES = ((128, 8, 2), (128, 16, 2), *((128, t, 1) for t in (16, 32, 64, 128)), (256, 128, 1))
"""Weight rows, tokens, and CTAs per SM."""
SPLITS = (1, 2, 4, 8, 16)
PORTABLE_CLUSTER_SMS = 8


@dataclass(frozen=True)
class Sm90Linear(LinearTactic):
    """A cluster of `splits` CTAs shares out a tile's K."""

    n_tile: int
    token_tile: int
    ctas_per_sm: int
    splits: int

    backend: ClassVar[str] = "cutedsl"

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}_c{self.ctas_per_sm}_s{self.splits}"

    def _spec(self, problem: LinearProblem) -> Sm90LinearSpec:
        def with_stage(stage_k: int) -> Sm90LinearSpec:
            key = (problem.weights, problem.precision) if problem.format else ("bf16", "bf16")
            tile = self.n_tile, self.token_tile, stage_k, self.ctas_per_sm
            return Sm90LinearSpec("linear", problem.dtype, *tile, decoder=DECODINGS[key].decoder)

        return with_stage(longest_stage(problem.k, with_stage))

    @override
    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        if device.arch != "sm_90":
            return f"it has a dense kernel for Hopper (sm_90), and the device is {device.arch}"
        if problem.dtype == "float32":
            return "it takes x in bfloat16 or float16, not float32"
        if problem.out_dtype not in (problem.dtype, "float32"):
            return f"it takes {problem.weights} weights only with x in {problem.dtype}"
        if problem.format and problem.precision not in ("w4a16", "w12a16"):
            return f"its dense kernel does not read {problem.format.title} weights"
        if not problem.format and not problem.weights == problem.dtype == "bfloat16":
            return "it takes plain weights, and then x, in bfloat16"
        if problem.n % 4 or problem.k % 8:
            return "it needs N to be a multiple of 4, and K of 8"
        if self.splits > cdiv(problem.k, self._spec(problem).stage_k):
            return "K is too short for so many splits"
        return None

    @override
    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        return linear_us(problem.n, problem.k, self._spec(problem), self.splits, tokens, sm_count)

    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        """One kernel serves every number of splits."""
        return [self._spec(problem)]

    @override
    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        (kernel,), n, k, token_tile = kernels, problem.n, problem.k, self.token_tile
        out_dtype = getattr(torch, problem.out_dtype)
        shape = n, k, cdiv(n, PANEL_ROWS), cdiv(k, CHUNK_K), self.splits, out_dtype.itemsize
        ctas_per_tile = cdiv(n, self.n_tile) * self.splits

        def multiply(x: torch.Tensor, operands: Operands) -> torch.Tensor:
            tokens, (weight, scale, bias) = x.shape[0], operands
            out = x.new_empty((tokens, n), dtype=out_dtype)
            arguments = (
                weight.data_ptr(),
                0 if scale is None else scale.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                x.data_ptr(),
                out.data_ptr(),
                2 * x.stride()[0],
                tokens,
                *shape,
            )
            grid = ctas_per_tile * cdiv(tokens, token_tile)
            kernel(arguments, grid, launch.current_stream(x.get_device()))
            return out

        return multiply


def sm90_linears() -> list[Sm90Linear]:
    """Lists every tactic, eligible or not."""
    return [
        Sm90Linear(n_tile, token_tile, ctas_per_sm, splits)
        for n_tile, token_tile, ctas_per_sm in TILES
        for splits in SPLITS
        if splits <= PORTABLE_CLUSTER_SMS * ctas_per_sm
    ]
