"""The forms in which the persistent GEMM takes 16-bit activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.persistent.a16.spec import ExpandArgs, ExpandSpec
from moe_gemm.backends.cutedsl.kernels.specs import SortArgs
from moe_gemm.backends.cutedsl.placement import HiddenLayout, RowPlaces
from moe_gemm.backends.cutedsl.plans import PlannedLaunch
from moe_gemm.backends.cutedsl.prologue import Fc1Input, NVFP4Prologue, Sizes
from moe_gemm.backends.launch import Call
from moe_gemm.backends.scratch import bfloat16_hidden_bytes
from moe_gemm.formats.geometry import CHUNK_K, ROW_GROUP, cdiv
from moe_gemm.formats.nvfp4 import BLOCK
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


@dataclass(frozen=True)
class ExpandingPrologue(NVFP4Prologue):
    """For 16-bit tensor cores, one more launch expands the NVFP4 x to bfloat16."""

    converts_in_hardware: bool = False

    @override
    def specs(self) -> dict[str, KernelSpec]:
        return super().specs() | {"expand": ExpandSpec()}

    @override
    def x_bytes(self, tokens: int) -> tuple[int, int, int]:
        codes, blocks, _ = super().x_bytes(tokens)
        return codes, blocks, 2 * BLOCK * blocks

    @override
    def launches(
        self, call: Call, kernels: Mapping[str, Kernel], sizes: Sizes, base: int, sort: SortArgs
    ) -> tuple[list[PlannedLaunch], Fc1Input]:
        launches, quantized = super().launches(call, kernels, sizes, base, sort)
        expand = ExpandArgs(
            codes=quantized.values,
            block_scales=quantized.block_scales,
            values=base + sizes.scratch.x_values,
            blocks=call.x.shape[0] * self.row_blocks,
        )
        ctas, row_bytes = cdiv(expand.blocks, ExpandSpec.threads), 2 * BLOCK * self.row_blocks
        launches.append(PlannedLaunch("sort", kernels["expand"], [expand], ctas))
        return launches, Fc1Input(expand.values, row_bytes, row_bytes, 0, quantized.global_scale)


class CoreMatrices(HiddenLayout):
    """FC1's output in bfloat16: chunks of row groups, each with a channel's 8 rows together."""

    @override
    def size(self, problem: Problem, tokens: int) -> int:
        return bfloat16_hidden_bytes(problem, tokens)

    @override
    def read(self, buffer: torch.Tensor, places: RowPlaces, width: int) -> torch.Tensor:
        channel, chunks = torch.arange(width, device=buffer.device), cdiv(width, CHUNK_K)
        group, row = places.row // ROW_GROUP, places.row % ROW_GROUP
        starts = (places.first_row * chunks + group * ROW_GROUP) * CHUNK_K + row
        chunk_starts = channel // CHUNK_K * CHUNK_K * places.padded_rows[:, None]
        along = chunk_starts + channel % CHUNK_K * ROW_GROUP
        return buffer.view(torch.bfloat16)[starts[:, None] + along]
