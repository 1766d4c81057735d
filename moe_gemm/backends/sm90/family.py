"""Hopper's family."""

from collections.abc import Sequence

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import LinearTactic, Tiling
from moe_gemm.backends.cutedsl.a8_dataflow import A8Prologue, ScaledChunks
from moe_gemm.backends.cutedsl.a16_dataflow import CoreMatrices, ExpandingPrologue
from moe_gemm.backends.cutedsl.decodings import PACKINGS
from moe_gemm.backends.cutedsl.family import CuteFamily
from moe_gemm.backends.cutedsl.pipeline import Dataflow
from moe_gemm.backends.cutedsl.prologue import Prologue
from moe_gemm.backends.cutedsl.split_k import partials_bytes
from moe_gemm.backends.sm90.a8_tactics import a8_tilings
from moe_gemm.backends.sm90.a16_tactics import TILINGS
from moe_gemm.backends.sm90.direct import Sm90DirectTiling
from moe_gemm.backends.sm90.linear import sm90_linears
from moe_gemm.formats.precisions import FP8Inputs
from moe_gemm.ops.moe import Problem


class Sm90Family(CuteFamily):
    """Weights are decoded in registers, and multiplied by wgmma."""

    name, title, archs = "sm90", "Hopper", ("sm_90",)
    build, linear_search = "sm90-r3", 5
    packings = PACKINGS

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        return self.runs_on(arch) and precision in ("w4a8", "w8a8")

    @override
    def dataflow(self, problem: Problem) -> Dataflow:
        if isinstance(problem.inputs, FP8Inputs):
            return Dataflow(A8Prologue(problem), ScaledChunks(), partials_bytes(problem))
        prologue = (ExpandingPrologue if problem.w4a4 else Prologue)(problem)
        return Dataflow(prologue, CoreMatrices(), partials_bytes(problem))

    @override
    def all_tilings(self, problem: Problem) -> Sequence[Tiling]:
        return a8_tilings(problem) if isinstance(problem.inputs, FP8Inputs) else TILINGS

    @override
    def tilings(self, device: Device, problem: Problem) -> Sequence[Tiling]:
        sorting = super().tilings(device, problem)
        return [*sorting, *Sm90DirectTiling.offered(problem)] if sorting else ()

    @override
    def linear_tactics(self, device: Device) -> Sequence[LinearTactic]:
        return sm90_linears()
