"""FP8 weights in the order in which threads widen them for 16-bit tensor cores.

A unit's chunk is its codes and then its scales in float32, each divided by its matrix's power of
two. docs/internals/hopper.md describes the layout.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.fp8 import BLOCK, FP8_FORMATS, FP8Tensor, scale_grid
from moe_gemm.formats.geometry import (
    CHUNK_K,
    FP8_UNIT_CODE_BYTES,
    PANEL_UNITS,
    cdiv,
    fp8_unit_bytes,
)
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.base import Packed, Packing

TOP_EXPONENT = 6
"""A matrix's largest packed scale is just below two to this power, so that float16 holds all."""
# Row-major axes, in pairs of codes: panel, unit, row half, row; then chunk, half of the chunk,
# step, half of the step, and lane of the quad.
_CODE_ORDER = (0, 4, 1, 5, 3, 8, 6, 7, 2)
# Row-major axes: panel, unit, row half, row; then chunk.
_SCALE_ORDER = (0, 4, 1, 3, 2)


def _powers(scales: torch.Tensor) -> torch.Tensor:
    """`[L, 1, 1]`: each matrix's power of two, which is a normal float32."""
    exponents = scales.abs().amax((1, 2), keepdim=True).view(torch.int32) >> 23
    return ((exponents + 1 - TOP_EXPONENT).clamp(min=1) << 23).view(torch.float32)


class FP8Pairs(Packing[FP8Tensor]):
    """Channel scales are stored for every row. Others are stored once for each half of a unit."""

    def __init__(self, granularity: str) -> None:
        self._granularity, self.has_row_scales = granularity, granularity == "channel"

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        panel = cdiv(width, CHUNK_K), PANEL_UNITS, fp8_unit_bytes(self.has_row_scales)
        return (self.panels(count, rows), *panel), (count,)

    @override
    def pack(self, matrices: Sequence[FP8Tensor]) -> Packed:
        codes = self.in_panels([matrix.codes.view(torch.uint8) for matrix in matrices])
        pairs = pad(codes, (0, -codes.shape[1] % CHUNK_K)).contiguous().view(torch.int16)
        pairs = fragments.split_rows(pairs, 2, 2, 2, 4).permute(_CODE_ORDER).flatten(3)
        powers, chunks = [_powers(matrix.scales) for matrix in matrices], pairs.shape[1]
        scales = self.in_panels([m.row_scales() / p for m, p in zip(matrices, powers, strict=True)])
        span = chunks if scales.shape[1] == 1 else BLOCK // CHUNK_K
        scales = scales.repeat_interleave(span, 1)[:, :chunks].contiguous()
        # A unit's size is a multiple of 16 bytes, so two rows' scales stand in for a whole half.
        scales = fragments.split_rows(scales).permute(_SCALE_ORDER).flatten(3)
        scales = scales[..., : (fp8_unit_bytes(self.has_row_scales) - FP8_UNIT_CODE_BYTES) // 4]
        data = torch.cat([part.contiguous().view(torch.uint8) for part in (pairs, scales)], -1)
        return Packed(data.unflatten(0, (len(powers[0]), -1)), torch.cat(powers, 1)[..., 0])

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        data, experts = packed.data.flatten(0, 1), len(packed.data)
        pairs = data[..., :FP8_UNIT_CODE_BYTES].view(torch.int16).unflatten(3, (2, 8, 4, 2, 2, 2))
        codes = fragments.restore_rows(pairs, _CODE_ORDER).view(torch.uint8)[:, :width]
        scales = data[..., FP8_UNIT_CODE_BYTES:].view(torch.float32).unflatten(3, (-1, 2))
        scales = scales.repeat_interleave(8 // scales.shape[3], 3)
        scales = fragments.restore_rows(scales, _SCALE_ORDER)
        tall, wide = scale_grid(self._granularity, rows, width)
        row_step = 1 if self.has_row_scales else BLOCK
        scales = scales[:, :: BLOCK // CHUNK_K][:, :wide]
        parts = (self.by_matrix(part, experts, count, rows) for part in (codes, scales))
        return [
            FP8Tensor(
                own_codes.view(e4m3.DTYPE),
                own_scales[:, ::row_step][:, :tall] * packed.scales[:, index, None, None],
            )
            for index, (own_codes, own_scales) in enumerate(zip(*parts, strict=True))
        ]


FP8_PAIRS = {weights.name: FP8Pairs(weights.granularity) for weights in FP8_FORMATS}
"""By format."""
