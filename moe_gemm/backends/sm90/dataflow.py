"""The forms in which Hopper's 16-bit GEMMs take their activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from typing_extensions import override

from moe_gemm.backends.cutedsl.intake import Fc1Input, NVFP4Intake, Sizes
from moe_gemm.backends.cutedsl.placement import HiddenLayout, RowPlaces
from moe_gemm.backends.launch import Call, Step
from moe_gemm.backends.scratch import bfloat16_hidden_bytes
from moe_gemm.backends.sm90.kernels.spec import ExpandSpec
from moe_gemm.formats.geometry import CHUNK_K, ROW_GROUP, cdiv
from moe_gemm.formats.nvfp4 import BLOCK
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


@dataclass(frozen=True)
class ExpandingIntake(NVFP4Intake):
    """Hopper has no FP4 tensor cores, so one more launch expands the NVFP4 x to bfloat16."""

    converts_in_hardware: bool = False

    @override
    def specs(self) -> dict[str, KernelSpec]:
        return super().specs() | {"expand": ExpandSpec()}

    @override
    def x_bytes(self, tokens: int) -> tuple[int, int, int]:
        codes, blocks, _ = super().x_bytes(tokens)
        return codes, blocks, 2 * BLOCK * blocks

    @override
    def steps(
        self,
        call: Call,
        kernels: Mapping[str, Kernel],
        sizes: Sizes,
        base: int,
        sort: tuple[int, ...],
    ) -> tuple[list[Step], Fc1Input]:
        steps, (codes, scales, global_scale, *_) = super().steps(call, kernels, sizes, base, sort)
        values, blocks = base + sizes.scratch.x_values, call.x.shape[0] * self.row_blocks
        expand = codes, scales, values, blocks
        steps.append(("sort", kernels["expand"], (expand, cdiv(blocks, ExpandSpec.threads))))
        row_bytes = 2 * BLOCK * self.row_blocks
        return steps, (values, 0, global_scale, row_bytes, row_bytes)


class CoreMatrices(HiddenLayout):
    """In bfloat16. A tile is chunks of row groups, each with a channel's 8 rows together."""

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
