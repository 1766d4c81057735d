"""The family of sm_120 and sm_121."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.a8_dataflow import A8Prologue, ScaledChunks
from moe_gemm.backends.cutedsl.a16_dataflow import CoreMatrices
from moe_gemm.backends.cutedsl.decodings import PACKINGS
from moe_gemm.backends.cutedsl.family import CuteFamily
from moe_gemm.backends.cutedsl.pipeline import Dataflow
from moe_gemm.backends.cutedsl.prologue import NVFP4Prologue, Prologue
from moe_gemm.backends.cutedsl.split_k import partials_bytes
from moe_gemm.backends.sm120.direct import WarpDirectTiling
from moe_gemm.backends.sm120.tactics import TOKEN_TILES, WarpTiling
from moe_gemm.backends.sm120.w4a4_dataflow import CodeChunks
from moe_gemm.formats.packings.nvfp4_operands import NVFP4_OPERANDS
from moe_gemm.formats.precisions import FP8Inputs
from moe_gemm.ops.moe import Problem


class Sm120Family(CuteFamily):
    """Each warp multiplies by itself, with `mma.sync`."""

    name, title = "sm120", "Blackwell"
    archs: tuple[str, ...] = ("sm_120", "sm_121")
    other_backends: tuple[str, ...] = ("warp_mma",)
    build = "sm120-r1"
    packings = MappingProxyType({**PACKINGS, ("nvfp4", "w4a4"): NVFP4_OPERANDS})
    # Wide, because its cost model has not been compared with such a GPU.
    search_within = 2.0
    tiling: ClassVar[type[WarpTiling]] = WarpTiling
    direct_tiling: ClassVar[type[WarpDirectTiling]] = WarpDirectTiling

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        return self.runs_on(arch) and precision in ("w4a4", "w4a8", "w8a8")

    @override
    def dataflow(self, problem: Problem) -> Dataflow:
        partials = partials_bytes(problem)
        if problem.w4a4:
            prologue = NVFP4Prologue(problem, not self.tiling.tactic.is_emulated)
            return Dataflow(prologue, CodeChunks(), partials)
        if isinstance(problem.inputs, FP8Inputs):
            return Dataflow(A8Prologue(problem), ScaledChunks(), partials)
        return Dataflow(Prologue(problem), CoreMatrices(), partials)

    @override
    def all_tilings(self, problem: Problem) -> Sequence[Tiling]:
        return [self.tiling(token_tile) for token_tile in TOKEN_TILES]

    @override
    def tilings(self, device: Device, problem: Problem) -> Sequence[Tiling]:
        sorting = super().tilings(device, problem)
        return [*sorting, *self.direct_tiling.offered(problem)] if sorting else ()
