"""The layer's Triton tactics."""

from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import override

from moe_gemm.backends.base import GemmTactic, Tiling
from moe_gemm.backends.triton.cost import gemm_us
from moe_gemm.backends.triton.kernels.specs import Fc1Spec, Fc2Spec, Tile
from moe_gemm.backends.triton.kernels.toolchain import lacks_atomics
from moe_gemm.backends.triton.tiles import plan_tile
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import N_TILES

TOKEN_TILES = (16, 32, 64, 128)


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

    def _main_loop(self, problem: Problem) -> tuple[Tile, bool]:
        packed = problem.weights != "bf16"
        return plan_tile(self.n_tile, self.token_tile, packed, self.arch), packed

    def fc1_kernel(self, problem: Problem) -> Fc1Spec:
        """The one that runs it as FC1."""
        gated = problem.activation.gated
        return Fc1Spec(*self._main_loop(problem), problem.fc1_dtype, "bfloat16", gated)

    def fc2_kernel(self, problem: Problem) -> Fc2Spec:
        """The one that runs it as FC2."""
        ordered = problem.ordered or lacks_atomics(self.arch)
        rows = "bfloat16" if ordered else problem.dtype
        return Fc2Spec(*self._main_loop(problem), "bfloat16", rows, ordered)

    def rejection(self, problem: Problem, op: str) -> str | None:
        """Every tile fits, and takes every shape."""
        return None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, sm_count: int) -> float:
        spec = self.fc1_kernel(problem) if op == "fc1" else self.fc2_kernel(problem)
        return gemm_us(problem, op, spec, tokens, sm_count, self.arch)


@dataclass(frozen=True)
class TritonTiling(Tiling):
    """The most rows in a tile, on one architecture."""

    token_tile: int
    arch: str

    backend: ClassVar[str] = "triton"

    def __str__(self) -> str:
        return f"t{self.token_tile}"

    def tactics(self, problem: Problem, op: str) -> list[TritonTactic]:
        """One per N tile."""
        return [TritonTactic(n_tile, self.token_tile, self.arch) for n_tile in N_TILES]
