"""Triton's family."""

from collections.abc import Sequence
from types import MappingProxyType

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Family, LinearTactic
from moe_gemm.backends.triton.activations import FORMULAS
from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.backends.triton.kernels.specs import TritonSpec
from moe_gemm.backends.triton.linear import triton_linears
from moe_gemm.backends.triton.pipeline import TritonPipeline, kernel_specs, scratch_for
from moe_gemm.backends.triton.tactics import TOKEN_TILES, TritonTactic, TritonTiling
from moe_gemm.formats.packings.bf16_rows import BF16_ROWS
from moe_gemm.formats.packings.fp8_rows import FP8_ROWS
from moe_gemm.formats.packings.fp12_fragments import FP12_FRAGMENTS
from moe_gemm.formats.packings.int4_fragments import INT4_FRAGMENTS
from moe_gemm.formats.packings.mxfp4_fragments import MXFP4_FRAGMENTS
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


class TritonFamily(Family):
    """With 16-bit activations it reads Hopper's packings, so that it can compete there."""

    name = backend = "triton"
    toolchain = TritonSpec.toolchain
    build, linear_search = "portable-r1", 4
    packings = MappingProxyType(
        {
            ("nvfp4", "w4a16"): NVFP4_FRAGMENTS,
            ("mxfp4", "w4a16"): MXFP4_FRAGMENTS,
            **{(name, "w8a16"): packing for name, packing in FP8_ROWS.items()},
            **{(name, "w8a8"): packing for name, packing in FP8_ROWS.items()},
            **{(name, "w4a16"): packing for name, packing in INT4_FRAGMENTS.items()},
            ("fp12", "w12a16"): FP12_FRAGMENTS,
            ("bf16", "bf16"): BF16_ROWS,
        }
    )

    @override
    def runs_on(self, arch: str) -> bool:
        return toolchain.capability(arch) >= toolchain.OLDEST_CAPABILITY

    @override
    def serves(self, arch: str, problem: Problem) -> bool:
        has_hardware = toolchain.multiplies_fp8(arch) or not problem.inputs.is_quantized
        return has_hardware and super().serves(arch, problem)

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        return precision == "w8a8" and toolchain.multiplies_fp8(arch)

    @override
    def rejection(self, device: Device, problem: Problem) -> str | None:
        if (problem.weights, problem.precision) not in self.packings:
            if problem.inputs.is_quantized:
                return f"the Triton kernels quantise activations for w8a8, not {problem.precision}"
            return f"the Triton kernels do not read {problem.format.title} weights"
        if problem.activation.name not in FORMULAS:
            return f"it has no kernel for the activation {problem.activation}"
        return toolchain.rejection(device.arch, with_fp8=problem.inputs.is_quantized)

    @override
    def tilings(self, device: Device, problem: Problem) -> Sequence[TritonTiling]:
        return [TritonTiling(token_tile, device.arch) for token_tile in TOKEN_TILES]

    @override
    def kernels(self, problem: Problem, fc1: TritonTactic, fc2: TritonTactic) -> list[KernelSpec]:
        return list(kernel_specs(problem, fc1, fc2).values())

    @override
    def launcher(
        self,
        problem: Problem,
        weights: Weights,
        tactics: tuple[TritonTactic, TritonTactic],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> TritonPipeline:
        assert isinstance(weights, PackedWeights)
        return TritonPipeline(problem, weights, tactics, kernels)

    @override
    def scratch_bytes(self, arch: str, problem: Problem, tokens: int) -> int:
        return scratch_for(problem, tokens, arch).size

    @override
    def linear_tactics(self, device: Device) -> Sequence[LinearTactic]:
        return triton_linears(device)
