"""Hopper's tactics for 8-bit activations."""

import math
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.decodings import decoder_of
from moe_gemm.backends.cutedsl.family import CuteTactic
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8QuantizeSpec
from moe_gemm.backends.sm90.a16_tactics import with_variants
from moe_gemm.backends.sm90.cost import a8_gemm_us
from moe_gemm.backends.sm90.kernels.a8_spec import Sm90A8Spec
from moe_gemm.formats.geometry import FP8_CHUNK_K, cdiv
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import N_TILES

MAX_ACCUMULATORS = {1: 192, 2: 32}
"""Per math thread, by CTAs per SM."""
MAX_HALF_SCALED_ACCUMULATORS = 144
"""The same with a scale for each half of a chunk, which takes more registers."""
SPARE_STAGES = 2
"""Beyond those that are held: one that is being decoded, and one that is being loaded."""
LONGEST_SUM_K = 2 * FP8_CHUNK_K
"""The tensor cores' error on sums that do not cancel grows with their length."""
WIDE_TOKEN_TILE = 192
WIDE_SUM_K = 4 * FP8_CHUNK_K
"""The wide tile has one unit for each warp, so it needs longer sums to hide their promotion."""


@dataclass(frozen=True)
class A8Tactic(CuteTactic):
    """Weight rows per tile and K per tensor-core sum, under a tiling."""

    n_tile: int
    sum_k: int
    token_tile: int
    ctas_per_sm: int
    scale_k: int
    splits_k: bool = False
    sends_rows: bool = False
    is_rescaled: bool = False
    multicasts: bool = False

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm90"

    def __str__(self) -> str:
        tiling = A8Tiling(self.token_tile, self.ctas_per_sm, self.scale_k, self.is_rescaled)
        variant = "_split" * self.splits_k + "_bulk" * self.sends_rows + "_pair" * self.multicasts
        return f"n{self.n_tile}_s{self.sum_k}_{tiling}{variant}"

    @override
    def kernel(self, problem: Problem, op: str) -> Sm90A8Spec:
        epilogue, dtype = (problem.activation.name, "e4m3") if op == "fc1" else problem.finalize
        return Sm90A8Spec(
            epilogue=epilogue,
            dtype=dtype,
            n_tile=self.n_tile,
            token_tile=self.token_tile,
            stage_k=FP8_CHUNK_K,
            ctas_per_sm=self.ctas_per_sm,
            biased=problem.biased,
            decoder=decoder_of(problem),
            splits_k=self.splits_k,
            sends_rows=self.sends_rows,
            multicasts=self.multicasts,
            scale_k=self.scale_k,
            is_rescaled=self.is_rescaled,
            sum_k=self.sum_k,
        )

    @override
    def rejection(self, problem: Problem, op: str) -> str | None:
        kernel, limit = self.kernel(problem, op), MAX_ACCUMULATORS[self.ctas_per_sm]
        if self.is_rescaled and problem.biased:
            return "a token's scale joins its routing weight, which would scale the bias too"
        if self.scale_k == HALF_K and not self.is_rescaled:
            limit = min(limit, MAX_HALF_SCALED_ACCUMULATORS)
        if problem.batch_invariant and (self.scale_k != FP8_CHUNK_K or self.is_rescaled):
            return f"batch invariance needs a scale for each {FP8_CHUNK_K} channels in every batch"
        if op == "fc1" and problem.hidden > A8QuantizeSpec.max_width:
            return f"quantises rows of {A8QuantizeSpec.max_width} values at most"
        if op == "fc1" and kernel.tile_channels < self.scale_k:
            return f"gives {kernel.tile_channels} channels, and {self.scale_k} share a scale"
        if kernel.accumulators > limit:
            return f"needs {kernel.accumulators} accumulator registers per thread, and {limit} fit"
        if kernel.stages < kernel.held_stages + SPARE_STAGES:
            return f"leaves shared memory for only {kernel.stages} stages"
        return None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        return a8_gemm_us(problem, op, self.kernel(problem, op), tokens, device)


@dataclass(frozen=True)
class A8Tiling(Tiling):
    """Like `Sm90Tiling`, with the channels of FC1's output that share a scale.

    A gated FC1 with N128 gives only 64 at a time, which costs FC2 twice the scaling. The scales are
    powers of two, so their number changes no value that is within 2^-12 of its neighbours. If it
    `is_rescaled`, a pass between the GEMMs leaves each token one scale, and FC2 almost no scaling.
    """

    token_tile: int
    ctas_per_sm: int
    scale_k: int
    is_rescaled: bool = False

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm90"

    def __str__(self) -> str:
        scales = f"g{self.scale_k}{'_rescaled' * self.is_rescaled}"
        return f"t{self.token_tile}_c{self.ctas_per_sm}_{scales}"

    @override
    def tactics(self, problem: Problem, op: str) -> list[A8Tactic]:
        n_tiles = N_TILES[:1] if self.token_tile == WIDE_TOKEN_TILE else N_TILES
        whole = [self._longest_sum(problem, op, n_tile) for n_tile in n_tiles]
        return with_variants(whole, problem, op)

    def _longest_sum(self, problem: Problem, op: str, n_tile: int) -> A8Tactic:
        """A sum ends where a scale changes, and FP8 weights fill the registers with a chunk."""
        has_scale_sets = op == "fc2" and not self.is_rescaled
        sum_k = self.scale_k if has_scale_sets else FP8_CHUNK_K
        tactic = A8Tactic(n_tile, sum_k, **asdict(self))
        if has_scale_sets or not decoder_of(problem).folding:
            return tactic
        chunks = cdiv(problem.matrix(op)[1], FP8_CHUNK_K)
        if self.token_tile == WIDE_TOKEN_TILE:
            return replace(tactic, sum_k=math.gcd(chunks * FP8_CHUNK_K, WIDE_SUM_K))
        longer = replace(tactic, sum_k=LONGEST_SUM_K)
        kernel = longer.kernel(problem, op)
        # Under batch invariance, the interval must not depend on the tile.
        is_deep = problem.batch_invariant or kernel.stages > kernel.pass_chunks + SPARE_STAGES
        return longer if chunks % kernel.pass_chunks == 0 and is_deep else tactic


def _tilings(scale_k: int, shared: tuple[int, ...], alone: tuple[int, ...]) -> list[A8Tiling]:
    sizes = [*((tile, 2) for tile in shared), *((tile, 1) for tile in alone)]
    return [A8Tiling(*size, scale_k) for size in sizes]


_TILINGS = (
    *_tilings(HALF_K, (8, 32), (8, 32, 64, 128)),
    *_tilings(FP8_CHUNK_K, (8,), (16, 32, 64, 96, 128)),
    A8Tiling(128, 1, FP8_CHUNK_K, is_rescaled=True),
)


def a8_tilings(problem: Problem) -> tuple[A8Tiling, ...]:
    """The wide tile saves decoding. FP8 needs none, and would only load L2 more with it."""
    wide = A8Tiling(WIDE_TOKEN_TILE, 1, HALF_K, is_rescaled=True)
    return (*_TILINGS, wide) if decoder_of(problem).folding else _TILINGS
