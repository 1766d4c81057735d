"""The layer's Triton tactics."""

import math
from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import GemmTactic, Tiling
from moe_gemm.backends.triton.cost import gemm_us
from moe_gemm.backends.triton.kernels.decoders import DECODERS
from moe_gemm.backends.triton.kernels.specs import TritonLoop
from moe_gemm.backends.triton.tiles import plan_loop
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import N_TILES

TOKEN_TILES = (16, 32, 64, 128)
INVARIANT_TILE = (128, 32)
"""The N tile and the token tile under batch invariance. Every architecture has room for them."""


@dataclass(frozen=True)
class TritonTactic(GemmTactic):
    """Its stages follow from the architecture and the weights' format."""

    n_tile: int
    token_tile: int
    arch: str

    backend: ClassVar[str] = "triton"
    family: ClassVar[str] = "triton"

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}"

    def loop(self, problem: Problem) -> TritonLoop:
        """Plans the main loop, which is the same in FC1 and FC2."""
        decoder = DECODERS[problem.weights, problem.precision]
        return plan_loop(decoder, self.n_tile, self.token_tile, self.arch)

    def rejection(self, problem: Problem, op: str) -> str | None:
        """Every tile takes every shape, but Triton may order each one's sums in its own way."""
        if problem.batch_invariant and (self.n_tile, self.token_tile) != INVARIANT_TILE:
            return f"batch invariance needs one tile for every batch, {INVARIANT_TILE}"
        is_served = (problem.weights, problem.precision) in DECODERS
        return self.loop(problem).rejection() if is_served else None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        if (problem.weights, problem.precision) not in DECODERS:
            return math.inf
        return gemm_us(problem, op, self.loop(problem), tokens, device.sm_count, self.arch)


@dataclass(frozen=True)
class TritonTiling(Tiling):
    """The most rows in a tile, on one architecture."""

    token_tile: int
    arch: str

    backend: ClassVar[str] = "triton"
    family: ClassVar[str] = "triton"

    def __str__(self) -> str:
        return f"t{self.token_tile}"

    def tactics(self, problem: Problem, op: str) -> list[TritonTactic]:
        """There is one tactic for each N tile."""
        return [TritonTactic(n_tile, self.token_tile, self.arch) for n_tile in N_TILES]
