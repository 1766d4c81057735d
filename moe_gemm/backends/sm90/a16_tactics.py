"""Hopper's tactics for 16-bit activations, and which of them fit an SM."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.decodings import decoder_of
from moe_gemm.backends.cutedsl.family import CuteTactic
from moe_gemm.backends.cutedsl.split_k import split_tactics
from moe_gemm.backends.cutedsl.stages import MIN_STAGES, longest_stage
from moe_gemm.backends.sm90.cost import gemm_us
from moe_gemm.backends.sm90.kernels.a16_spec import Sm90Spec
from moe_gemm.formats.geometry import ROW_GROUP
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import N_TILES

MAX_ACCUMULATORS = 160
"""Per math thread. With more, ptxas runs out of registers and serialises the wgmmas."""
MAX_ROUNDING_ACCUMULATORS = 128
"""The same for W4A4's FC1, which would spill."""
MAX_SHARING_ACCUMULATORS = 16
"""The same when two CTAs share an SM's registers."""
LEAST_BULK_TILE = 64
PAIR_TILES = range(128, MAX_ACCUMULATORS + 1)
"""The widest token tiles of N256. With narrower ones, few experts have two tiles."""


def with_variants(plain: list[Any], problem: Problem, op: str) -> list[Any]:
    """Adds to one tiling's tactics, which go from the narrowest N tile to the widest.

    Only the smallest batches have too few tiles, so only they split K. Only a large tile of FC2
    has an epilogue that is worth handing to bulk copies, and its ring must stay deep enough. Only
    weights of a byte or more load L2 enough for a pair to gain by sharing them.
    """
    widest = plain[-1]
    if widest.token_tile == ROW_GROUP:
        return plain + split_tactics(plain, problem, op)
    variants = []
    if op == "fc2" and widest.token_tile >= LEAST_BULK_TILE:
        variants.append(replace(widest, sends_rows=True))
    if widest.token_tile in PAIR_TILES and problem.format.bytes_per_weight >= 1:
        variants.append(replace(widest, multicasts=True))
    return plain + [each for each in variants if each.kernel(problem, op).stages >= MIN_STAGES]


@dataclass(frozen=True)
class Sm90Tactic(CuteTactic):
    """Weight rows per tile and K per stage, under a tiling."""

    n_tile: int
    stage_k: int
    token_tile: int
    ctas_per_sm: int
    splits_k: bool = False
    sends_rows: bool = False
    multicasts: bool = False

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm90"

    def __str__(self) -> str:
        tile = f"n{self.n_tile}_k{self.stage_k}_t{self.token_tile}_c{self.ctas_per_sm}"
        variant = "_split" * self.splits_k + "_bulk" * self.sends_rows + "_pair" * self.multicasts
        return tile + variant

    def kernel(self, problem: Problem, op: str) -> Sm90Spec:
        """W4A4's tokens reach FC1 in bfloat16, and FC2 is the same for both precisions."""
        rounds = op == "fc1" and problem.w4a4
        if op == "fc1":
            epilogue, dtype = problem.activation.name, problem.fc1_dtype
        else:
            epilogue, dtype = problem.finalize
        return Sm90Spec(
            epilogue=epilogue,
            dtype=dtype,
            n_tile=self.n_tile,
            token_tile=self.token_tile,
            stage_k=self.stage_k,
            ctas_per_sm=self.ctas_per_sm,
            decoder=decoder_of(problem),
            biased=problem.biased,
            splits_k=self.splits_k,
            sends_rows=self.sends_rows,
            multicasts=self.multicasts,
            w4a4=rounds,
        )

    def rejection(self, problem: Problem, op: str) -> str | None:
        """Whether the kernel fits an SM."""
        kernel = self.kernel(problem, op)
        alone = MAX_ROUNDING_ACCUMULATORS if kernel.w4a4 else MAX_ACCUMULATORS
        needed = kernel.accumulators
        limit = alone if self.ctas_per_sm == 1 else MAX_SHARING_ACCUMULATORS
        if needed > limit:
            return f"needs {needed} accumulator registers per thread, and {limit} fit"
        return None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        return gemm_us(problem, op, self.kernel(problem, op), tokens, device)


@dataclass(frozen=True)
class Sm90Tiling(Tiling):
    """What FC1 and FC2 agree on.

    Attributes:
        token_tile: The most rows in a tile.
        ctas_per_sm: With 2, each kernel takes half an SM, so FC2 starts up while FC1 runs.
    """

    token_tile: int
    ctas_per_sm: int = 1

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm90"

    def __str__(self) -> str:
        return f"t{self.token_tile}_c{self.ctas_per_sm}"

    def tactics(self, problem: Problem, op: str) -> list[Sm90Tactic]:
        """One per N tile, and the variants of those."""
        whole = [self._longest_stage(problem, op, n_tile) for n_tile in N_TILES]
        return with_variants(whole, problem, op)

    def _longest_stage(self, problem: Problem, op: str, n_tile: int) -> Sm90Tactic:
        def with_stage(stage_k: int) -> Sm90Tactic:
            return Sm90Tactic(n_tile, stage_k, self.token_tile, self.ctas_per_sm)

        k = problem.matrix(op)[1]
        return with_stage(longest_stage(k, lambda each: with_stage(each).kernel(problem, op)))


TILINGS = (
    *(Sm90Tiling(token_tile, 2) for token_tile in (8, 32)),
    *(Sm90Tiling(token_tile) for token_tile in (8, 16, 32, 64, 96, 160, 256)),
)
