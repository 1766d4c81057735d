"""FP8 weights whose rows stay as they are, which Triton and cuBLAS read."""

from collections.abc import Sequence

import torch
from typing_extensions import override

from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.fp8 import FP8_FORMATS, FP8Tensor, scale_grid
from moe_gemm.formats.packings.base import Packed, Packing


class FP8Rows(Packing[FP8Tensor]):
    """Only gate and up are interleaved. The scales are each matrix's own, one after the other."""

    def __init__(self, granularity: str) -> None:
        self._granularity = granularity

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (count * rows, width), (count, *scale_grid(self._granularity, rows, width))

    @override
    def pack(self, matrices: Sequence[FP8Tensor]) -> Packed:
        data = self.interleave([matrix.codes.view(torch.uint8) for matrix in matrices])
        return Packed(data.contiguous(), torch.stack([matrix.scales for matrix in matrices], 1))

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        codes = self.deinterleave(packed.data, count, rows)
        return [FP8Tensor(codes[i].view(e4m3.DTYPE), packed.scales[:, i]) for i in range(count)]


FP8_ROWS = {weights.name: FP8Rows(weights.granularity) for weights in FP8_FORMATS}
"""The packing of each FP8 format."""
