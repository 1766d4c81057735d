"""An intake is the launches before FC1: the sort, and whatever brings x into FC1's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.specs import QuantizeSpec, SortSpec
from moe_gemm.backends.launch import Call, Step, dense_copy, is_dense
from moe_gemm.backends.scratch import ScratchMap
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.geometry import CHUNK_K, cdiv
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem

Fc1Input = tuple[int, int, int, int, int]
"""The addresses of x's values, block scales and global scale; its stride and its row, in bytes."""


class Sizes(NamedTuple):
    """All that follows from the token count."""

    scratch: ScratchMap
    max_tiles: int
    sort_ctas: int
    combine_ctas: int
    clear_bytes: int
    slab_blocks: int
    sm_count: int


@dataclass(frozen=True)
class Intake:
    """This base only sorts: FC1 gathers x as it is."""

    problem: Problem

    def specs(self) -> dict[str, KernelSpec]:
        """Its kernels beside the sort, by the names under which `steps` gets them."""
        return {}

    def x_bytes(self, tokens: int) -> tuple[int, int, int]:
        """The scratch that it needs for codes, scales and decoded values."""
        return 0, 0, 0

    def accept(self, x: QuantizedTensor) -> Matrix:
        """A quantised x, in the form that `steps` takes."""
        return x.dequantize().bfloat16()

    def steps(
        self,
        call: Call,
        kernels: Mapping[str, Kernel],
        sizes: Sizes,
        base: int,
        sort: tuple[int, ...],
    ) -> tuple[list[Step], Fc1Input]:
        """The launches, and what they leave for FC1. `base` is the scratch's aligned address."""
        x = call.x
        assert isinstance(x, torch.Tensor)
        fc1_input = x.data_ptr(), 0, 0, 2 * x.stride()[0], 2 * self.problem.hidden
        return [("sort", kernels["sort"], (sort, sizes.sort_ctas))], fc1_input


@dataclass(frozen=True)
class NVFP4Intake(Intake):
    """Further CTAs of the sort quantise x to NVFP4, unless it comes that way."""

    converts_in_hardware: bool = True

    @property
    def row_blocks(self) -> int:
        """The scale blocks in a row that is padded to whole chunks."""
        return cdiv(self.problem.hidden, CHUNK_K) * CHUNK_K // BLOCK

    @override
    def specs(self) -> dict[str, KernelSpec]:
        return {"quantize": QuantizeSpec(self.problem.dtype, self.converts_in_hardware)}

    @override
    def x_bytes(self, tokens: int) -> tuple[int, int, int]:
        blocks = tokens * self.row_blocks
        return blocks * BLOCK // 2, blocks, 0

    @override
    def accept(self, x: QuantizedTensor) -> Matrix:
        return in_whole_chunks(x) if isinstance(x, NVFP4Tensor) else super().accept(x)

    @override
    def steps(
        self,
        call: Call,
        kernels: Mapping[str, Kernel],
        sizes: Sizes,
        base: int,
        sort: tuple[int, ...],
    ) -> tuple[list[Step], Fc1Input]:
        x, scales, at, sort_ctas = call.x, call.scales, sizes.scratch, sizes.sort_ctas
        tokens, row_blocks = x.shape[0], self.row_blocks
        if isinstance(x, NVFP4Tensor):
            parts, global_scale = (x.codes.data_ptr(), x.block_scales.data_ptr()), x.global_scale
            step: Step = "sort", kernels["sort"], (sort, sort_ctas)
        else:
            assert isinstance(x, torch.Tensor) and scales is not None
            parts, global_scale = (base + at.x_codes, base + at.x_scales), scales.values
            shape = tokens, 2 * x.stride()[0], self.problem.hidden // BLOCK, row_blocks
            quantize = x.data_ptr(), *parts, *shape, sort_ctas, global_scale.data_ptr()
            ctas = sort_ctas + min(cdiv(tokens * row_blocks, SortSpec.threads), sizes.sm_count)
            step = "sort", kernels["quantize"], (sort, quantize, ctas)
        row_bytes = row_blocks * BLOCK // 2
        return [step], (*parts, global_scale.data_ptr(), row_bytes, row_bytes)


def in_whole_chunks(x: NVFP4Tensor) -> NVFP4Tensor:
    """Pads the rows to whole chunks, and aligns them. It copies only what it must."""
    blocks = -x.shape[1] % CHUNK_K // BLOCK

    def dense(part: torch.Tensor, padding: int) -> torch.Tensor:
        part = pad(part, (0, padding)) if padding else part
        return part if is_dense(part) else dense_copy(part)

    scales = dense(x.block_scales.view(torch.uint8), blocks).view(torch.float8_e4m3fn)
    return NVFP4Tensor(dense(x.codes, blocks * BLOCK // 2), scales, x.global_scale)
