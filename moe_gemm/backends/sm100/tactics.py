"""Blackwell's tactics. All fit shared and tensor memory, and handle any tail."""

from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.family import CuteTactic
from moe_gemm.backends.cutedsl.split_k import split_tactics
from moe_gemm.backends.sm100.cost import gemm_us
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import MMA_ROWS
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import N_TILES

SPLIT_TOKEN_TILE = 16
"""Only the smallest batches have too few tiles, and their sums are few."""


@dataclass(frozen=True)
class Sm100Tactic(CuteTactic):
    """Its fields are those of `Sm100Spec`."""

    n_tile: int
    token_tile: int
    cluster_n: int = 1
    splits_k: bool = False

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm100"

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}_x{self.cluster_n}" + "_split" * self.splits_k

    @override
    def kernel(self, problem: Problem, op: str) -> Sm100Spec:
        epilogue, dtype = (problem.activation.name, "nvfp4") if op == "fc1" else problem.finalize
        tile = self.n_tile, self.token_tile, self.cluster_n
        return Sm100Spec(epilogue, dtype, *tile, problem.biased, self.splits_k)

    def rejection(self, problem: Problem, op: str) -> str | None:
        """A cluster would run, but with idle CTAs in every tile."""
        rows = problem.matrix(op)[0]
        if rows <= (self.cluster_n - 1) * self.n_tile:
            return f"{rows} weight rows leave nothing for the second tile of a cluster"
        return None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        return gemm_us(problem, op, self.kernel(problem, op), tokens, device.sm_count)


@dataclass(frozen=True)
class Sm100Tiling(Tiling):
    """The token tile, which decides how FC1's output is cut into images."""

    token_tile: int

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm100"

    def __str__(self) -> str:
        return f"t{self.token_tile}"

    def tactics(self, problem: Problem, op: str) -> list[Sm100Tactic]:
        """FC1 has no clusters beyond the pair, since a gather cannot be multicast."""
        if self.token_tile < MMA_ROWS:
            whole = [Sm100Tactic(MMA_ROWS, self.token_tile)]
            can_split = self.token_tile == SPLIT_TOKEN_TILE
            return whole + split_tactics(whole, problem, op) if can_split else whole
        clusters = (1, 2) if op == "fc2" else (1,)
        return [Sm100Tactic(n, self.token_tile, cluster) for n in N_TILES for cluster in clusters]


TILINGS = tuple(Sm100Tiling(token_tile) for token_tile in (16, 64, 128, 256))
