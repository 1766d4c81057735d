"""The family's tactics, and which of them fit an SM."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.decodings import decoder_of
from moe_gemm.backends.cutedsl.family import CuteTactic
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8QuantizeSpec
from moe_gemm.backends.cutedsl.split_k import split_tactics
from moe_gemm.backends.cutedsl.stages import MIN_STAGES, longest_stage
from moe_gemm.backends.sm120.cost import RTX_5090, Rates, gemm_us
from moe_gemm.backends.sm120.kernels.spec import (
    NVFP4_CODES,
    WarpA8Spec,
    WarpA16Spec,
    WarpSpec,
    WarpW4A4Spec,
)
from moe_gemm.formats.geometry import FP8_CHUNK_K, ROW_GROUP
from moe_gemm.formats.precisions import FP8Inputs
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import N_TILES

TOKEN_TILES = (8, 32, 64, 128)
LEAST_STAGES = 2
"""With one, nothing would be loaded while a stage is multiplied."""
W4A4_STAGES = 3
"""A chunk takes W4A4 so few MMAs that longer stages are worth a shallower ring."""


@dataclass(frozen=True)
class WarpTactic(CuteTactic):
    """Weight rows per tile and K per stage, under a tiling."""

    n_tile: int
    stage_k: int
    token_tile: int
    splits_k: bool = False

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm120"
    rates: ClassVar[Rates] = RTX_5090
    is_emulated: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"n{self.n_tile}_k{self.stage_k}_t{self.token_tile}_warp" + "_split" * self.splits_k

    @override
    def kernel(self, problem: Problem, op: str) -> WarpSpec:
        make: Any
        if problem.w4a4:
            make = partial(WarpW4A4Spec, w4a4=True, is_emulated=self.is_emulated)
            x_dtype, decoder = "nvfp4", NVFP4_CODES
        elif isinstance(problem.inputs, FP8Inputs):
            # A gated tile of N128 has 64 channels, and their scale cannot wait for another tile.
            make = partial(WarpA8Spec, scale_k=HALF_K)
            x_dtype, decoder = "e4m3", decoder_of(problem)
        else:
            make, x_dtype, decoder = WarpA16Spec, problem.fc1_dtype, decoder_of(problem)
        epilogue, dtype = (problem.activation.name, x_dtype) if op == "fc1" else problem.finalize
        spec: WarpSpec = make(
            epilogue=epilogue,
            dtype=dtype,
            n_tile=self.n_tile,
            token_tile=self.token_tile,
            stage_k=self.stage_k,
            ctas_per_sm=1,
            decoder=decoder,
            biased=problem.biased,
            splits_k=self.splits_k,
        )
        return spec

    @override
    def rejection(self, problem: Problem, op: str) -> str | None:
        kernel, widest = self.kernel(problem, op), A8QuantizeSpec.max_width
        if op == "fc1" and isinstance(kernel, WarpA8Spec) and problem.hidden > widest:
            return f"quantises rows of {widest} values at most"
        if kernel.stages < LEAST_STAGES:
            return f"leaves shared memory for fewer than {LEAST_STAGES} stages"
        return None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        return gemm_us(self.rates, problem, op, self.kernel(problem, op), tokens, device.sm_count)


@dataclass(frozen=True)
class WarpTiling(Tiling):
    """The most rows in a tile, on which FC1 and FC2 agree."""

    token_tile: int

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm120"
    tactic: ClassVar[type[WarpTactic]] = WarpTactic

    def __str__(self) -> str:
        return f"t{self.token_tile}_warp"

    @override
    def tactics(self, problem: Problem, op: str) -> list[WarpTactic]:
        """Each N tile has one. Only the smallest batches have so few tiles that they split K."""
        whole = [self._longest_stage(problem, op, n_tile) for n_tile in N_TILES]
        can_split = self.token_tile == ROW_GROUP
        return whole + split_tactics(whole[:1], problem, op) if can_split else whole

    def _longest_stage(self, problem: Problem, op: str, n_tile: int) -> WarpTactic:
        def with_stage(stage_k: int) -> WarpTactic:
            return self.tactic(n_tile, stage_k, self.token_tile)

        if isinstance(problem.inputs, FP8Inputs):
            return with_stage(FP8_CHUNK_K)
        k, stages = problem.matrix(op)[1], W4A4_STAGES if problem.w4a4 else MIN_STAGES
        return with_stage(longest_stage(k, lambda n: with_stage(n).kernel(problem, op), stages))
