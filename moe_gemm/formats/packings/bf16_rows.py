"""Plain bfloat16 weights, as kernels read them."""

from collections.abc import Sequence

import torch
from typing_extensions import override

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.packings.base import Packed, Packing


class BF16Rows(Packing[torch.Tensor]):
    """The rows stay as they are, so that every family can read them. All scales are one."""

    dtype = torch.bfloat16

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (count * rows, width), (count,)

    @override
    def pack(self, matrices: Sequence[torch.Tensor]) -> Packed:
        data = self.interleave(matrices)
        return Packed(data, data.new_ones((len(data), len(matrices)), dtype=torch.float32))

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        return [*self.deinterleave(packed.data, count, rows)]


BF16_ROWS = BF16Rows()
