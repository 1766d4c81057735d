"""Hopper's tactics, and which of them its registers and shared memory allow."""

from dataclasses import dataclass
from typing import ClassVar

from moe_gemm.kernels.sm90.spec import GemmSpec
from moe_gemm.kernels.specs import CHUNK_K
from moe_gemm.problem import Problem

MAX_ACCUMULATORS = 160
"""Per math thread. With more, ptxas runs out of registers and serialises the wgmmas."""
MAX_SHARING_ACCUMULATORS = 16
"""The same when two CTAs share an SM's registers."""
MIN_STAGES = 4


@dataclass(frozen=True)
class Layout:
    """The layer's tactic: what FC1 and FC2 must agree on.

    Attributes:
        token_tile: The most rows in a tile.
        ctas_per_sm: With 2, each kernel takes half an SM, so FC2 starts up while FC1 runs.
    """

    token_tile: int
    ctas_per_sm: int = 1

    backend: ClassVar[str] = "cutedsl"

    def __str__(self) -> str:
        return f"t{self.token_tile}_c{self.ctas_per_sm}"


LAYOUTS = (
    *(Layout(token_tile, 2) for token_tile in (8, 16, 32)),
    *(Layout(token_tile) for token_tile in (8, 16, 32, 64, 96, 160, 256)),
)


@dataclass(frozen=True)
class GemmTactic:
    """FC1's or FC2's tactic: weight rows per tile and K per stage, under a layout."""

    n_tile: int
    stage_k: int
    token_tile: int
    ctas_per_sm: int

    backend: ClassVar[str] = "cutedsl"

    def __str__(self) -> str:
        return f"n{self.n_tile}_k{self.stage_k}_t{self.token_tile}_c{self.ctas_per_sm}"


def gemm_tactic(problem: Problem, op: str, layout: Layout, n_tile: int) -> GemmTactic:
    """Takes the longest stage that divides K and leaves the pipeline deep enough."""
    chunks = -(-problem.matrix(op)[1] // CHUNK_K)
    for stage_chunks in (4, 2, 1):
        tactic = GemmTactic(n_tile, stage_chunks * CHUNK_K, layout.token_tile, layout.ctas_per_sm)
        if chunks % stage_chunks == 0 and gemm_spec(problem, op, tactic).stages >= MIN_STAGES:
            break
    return tactic


def gemm_spec(problem: Problem, op: str, tactic: GemmTactic) -> GemmSpec:
    """The kernel that runs a tactic."""
    if op == "fc1":
        epilogue, dtype = problem.activation.name, problem.dtype
    else:
        epilogue, dtype = ("ordered", "bfloat16") if problem.ordered else ("atomic", problem.dtype)
    return GemmSpec(
        epilogue, dtype, tactic.n_tile, tactic.token_tile, tactic.stage_k, tactic.ctas_per_sm
    )


def hardware_rejection(spec: GemmSpec) -> str | None:
    """Why the kernel does not fit an SM, or None."""
    limit = MAX_ACCUMULATORS if spec.ctas_per_sm == 1 else MAX_SHARING_ACCUMULATORS
    if spec.accumulators > limit:
        return f"needs {spec.accumulators} accumulator registers per thread, and {limit} fit"
    return None
