"""The prologue is the launches before FC1: the sort, and whatever brings x into FC1's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.specs import QuantizeArgs, QuantizeSpec, SortArgs, SortSpec
from moe_gemm.backends.cutedsl.plans import PlannedLaunch, Slot
from moe_gemm.backends.launch import Call, dense_copy, is_dense
from moe_gemm.backends.scratch import ScratchMap
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.geometry import CHUNK_K, cdiv
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


class Fc1Input(NamedTuple):
    """Where FC1 finds its tokens: the addresses of values and scales, and sizes in bytes."""

    values: int
    stride_bytes: int
    row_bytes: int
    block_scales: int = 0
    global_scale: int = 0


class Sizes(NamedTuple):
    """The sizes and grids that follow from the token count."""

    scratch: ScratchMap
    max_tiles: int
    sort_ctas: int
    slab_blocks: int
    sm_count: int


@dataclass(frozen=True)
class Prologue:
    """This base class only sorts: FC1 gathers x as it is."""

    problem: Problem

    def specs(self) -> dict[str, KernelSpec]:
        """Its kernels beside the sort, by the names under which `launches` gets them."""
        return {}

    def x_bytes(self, tokens: int) -> tuple[int, int, int]:
        """The scratch that it needs for codes, scales and decoded values."""
        return 0, 0, 0

    def accept(self, x: QuantizedTensor) -> Matrix:
        """A quantised x, in the form that `launches` takes."""
        return x.dequantize().bfloat16()

    def launches(
        self, call: Call, kernels: Mapping[str, Kernel], sizes: Sizes, base: int, sort: SortArgs
    ) -> tuple[list[PlannedLaunch], Fc1Input]:
        """The launches, and what they leave for FC1. `base` is the scratch's aligned address."""
        assert isinstance(call.x, torch.Tensor)
        fc1_input = Fc1Input(Slot.X, 2 * call.x.stride(0), 2 * self.problem.hidden)
        return [PlannedLaunch("sort", kernels["sort"], [sort], sizes.sort_ctas)], fc1_input


@dataclass(frozen=True)
class NVFP4Prologue(Prologue):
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
    def launches(
        self, call: Call, kernels: Mapping[str, Kernel], sizes: Sizes, base: int, sort: SortArgs
    ) -> tuple[list[PlannedLaunch], Fc1Input]:
        x, row_bytes = call.x, self.row_blocks * BLOCK // 2
        if isinstance(x, NVFP4Tensor):
            given = Fc1Input(Slot.X, row_bytes, row_bytes, Slot.X_SCALES, Slot.X_GLOBAL_SCALE)
            return [PlannedLaunch("sort", kernels["sort"], [sort], sizes.sort_ctas)], given
        assert isinstance(x, torch.Tensor) and call.scales is not None
        quantize = QuantizeArgs(
            x=Slot.X,
            codes=base + sizes.scratch.x_codes,
            block_scales=base + sizes.scratch.x_scales,
            tokens=len(x),
            x_stride_bytes=2 * x.stride(0),
            blocks=self.problem.hidden // BLOCK,
            row_blocks=self.row_blocks,
            sort_ctas=sizes.sort_ctas,
            input_scales=call.scales.values.data_ptr(),
        )
        ctas = min(cdiv(len(x) * self.row_blocks, SortSpec.threads), sizes.sm_count)
        launch = PlannedLaunch(
            "sort", kernels["quantize"], [sort, quantize], sizes.sort_ctas + ctas
        )
        scales = quantize.block_scales, quantize.input_scales
        return [launch], Fc1Input(quantize.codes, row_bytes, row_bytes, *scales)


def in_whole_chunks(x: NVFP4Tensor) -> NVFP4Tensor:
    """Pads the rows to whole chunks, and aligns them. It copies only what it must."""
    blocks = -x.shape[1] % CHUNK_K // BLOCK

    def dense(part: torch.Tensor, padding: int) -> torch.Tensor:
        part = pad(part, (0, padding)) if padding else part
        return part if is_dense(part) else dense_copy(part)

    scales = dense(x.block_scales.view(torch.uint8), blocks).view(torch.float8_e4m3fn)
    return NVFP4Tensor(dense(x.codes, blocks * BLOCK // 2), scales, x.global_scale)
