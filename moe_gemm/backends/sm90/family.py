"""Hopper's family."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Launcher, LinearTactic, Tiling
from moe_gemm.backends.cutedsl.family import CuteFamily
from moe_gemm.backends.cutedsl.intake import Intake
from moe_gemm.backends.cutedsl.pipeline import Dataflow
from moe_gemm.backends.cutedsl.splitting import parts_bytes
from moe_gemm.backends.sm90.a8_dataflow import A8Intake, ScaledChunks
from moe_gemm.backends.sm90.a8_tactics import A8_TILINGS
from moe_gemm.backends.sm90.dataflow import CoreMatrices, ExpandingIntake
from moe_gemm.backends.sm90.direct import DirectLauncher, DirectTactic, direct_tilings
from moe_gemm.backends.sm90.linear import sm90_linears
from moe_gemm.backends.sm90.tactics import TILINGS
from moe_gemm.formats.packings.bf16_rows import BF16_ROWS
from moe_gemm.formats.packings.folded_fragments import FOLDED_MXFP4, FOLDED_NVFP4
from moe_gemm.formats.packings.fp8_fragments import (
    FP8_BLOCK_FRAGMENTS,
    FP8_CHANNEL_FRAGMENTS,
    FP8_TENSOR_FRAGMENTS,
)
from moe_gemm.formats.packings.mxfp4_fragments import MXFP4_FRAGMENTS
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.precisions import FP8Inputs
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


class Sm90Family(CuteFamily):
    """Weights are decoded in registers, and multiplied by wgmma."""

    name, title, archs = "sm90", "Hopper", ("sm_90",)
    build, has_run, linear_search = "sm90-r2", True, 5
    packings = MappingProxyType(
        {
            ("nvfp4", "w4a16"): NVFP4_FRAGMENTS,
            ("nvfp4", "w4a4"): NVFP4_FRAGMENTS,
            ("nvfp4", "w4a8"): FOLDED_NVFP4,
            ("mxfp4", "w4a16"): MXFP4_FRAGMENTS,
            ("mxfp4", "w4a8"): FOLDED_MXFP4,
            ("fp8", "w8a8"): FP8_BLOCK_FRAGMENTS,
            ("fp8_channel", "w8a8"): FP8_CHANNEL_FRAGMENTS,
            ("fp8_tensor", "w8a8"): FP8_TENSOR_FRAGMENTS,
            ("bf16", "bf16"): BF16_ROWS,
        }
    )

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        return self.runs_on(arch) and precision in ("w4a8", "w8a8")

    @override
    def dataflow(self, problem: Problem) -> Dataflow:
        if isinstance(problem.inputs, FP8Inputs):
            return Dataflow(A8Intake(problem), ScaledChunks(), parts_bytes(problem))
        intake = (ExpandingIntake if problem.w4a4 else Intake)(problem)
        return Dataflow(intake, CoreMatrices(), parts_bytes(problem))

    @override
    def all_tilings(self, problem: Problem) -> Sequence[Tiling]:
        return A8_TILINGS if isinstance(problem.inputs, FP8Inputs) else TILINGS

    @override
    def tilings(self, device: Device, problem: Problem) -> Sequence[Tiling]:
        sorting = super().tilings(device, problem)
        return [*sorting, *direct_tilings(problem)] if sorting else ()

    @override
    def kernels(self, problem: Problem, fc1: Any, fc2: Any) -> list[KernelSpec]:
        if isinstance(fc1, DirectTactic):
            return [fc1.kernel(problem, "fc1"), fc2.kernel(problem, "fc2")]
        return super().kernels(problem, fc1, fc2)

    @override
    def launcher(
        self,
        problem: Problem,
        weights: Weights,
        tactics: tuple[Any, Any],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> Launcher:
        if isinstance(tactics[0], DirectTactic):
            assert isinstance(weights, PackedWeights)
            return DirectLauncher(problem, weights, kernels, sm_count)
        return super().launcher(problem, weights, tactics, kernels, sm_count)

    @override
    def linear_tactics(self, device: Device) -> Sequence[LinearTactic]:
        return sm90_linears()
