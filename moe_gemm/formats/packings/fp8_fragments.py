"""FP8 weights in the order in which Hopper's threads hand them to the FP8 tensor cores.

Within each 64 of K, a thread holds 16 consecutive weights, so the activations are permuted to
match. docs/internals/hopper.md describes the layout.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix, Q
from moe_gemm.formats.fp8 import BLOCK, FP8Tensor
from moe_gemm.formats.geometry import (
    BLOCK_SCALE_BYTES,
    FP8_CHUNK_K,
    FP8_PANEL_CHUNK_BYTES,
    MATRIX_SCALE_SLOTS,
    PANEL_ROWS,
    PANEL_UNITS,
    cdiv,
)
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.base import Packed, Packing

# Row-major axes, in words: panel, unit, row half, row; then chunk, K half, lane of the quad,
# step, and half of the step.
_ORDER = (0, 4, 1, 5, 7, 3, 6, 8, 2)
_CHUNK_AXES = (2, 4, 2, 2)


class EightBitPacking(Packing[Q]):
    """What the packings for FP8 tensor cores share.

    An expert's scales are a factor for each packed row, and then a few slots that no kernel reads.
    """

    panel_chunk_bytes: int

    @override
    def panels(self, count: int, rows: int) -> int:
        """FC1 must write whole chunks of FC2's input, which takes a panel for each matrix."""
        return count * cdiv(rows, PANEL_ROWS)

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        panels = self.panels(count, rows)
        data = panels, cdiv(width, FP8_CHUNK_K), self.panel_chunk_bytes
        return data, (panels * PANEL_ROWS + MATRIX_SCALE_SLOTS,)

    def pack_row_factors(self, factors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Packs each matrix's `[experts, rows, 1]` factors into the experts' scales."""
        return pad(self.in_panels(factors).reshape(len(factors[0]), -1), (0, MATRIX_SCALE_SLOTS))


class FP8Fragments(EightBitPacking[FP8Tensor]):
    """The packing for channel or tensor scales, which become the rows' factors."""

    panel_chunk_bytes = FP8_PANEL_CHUNK_BYTES

    def __init__(self, has_scale_per_row: bool = True) -> None:
        self._scaled_rows = slice(None if has_scale_per_row else 1)

    def _pack_codes(self, matrices: Sequence[FP8Tensor]) -> torch.Tensor:
        codes = self.in_panels([matrix.codes.view(torch.uint8) for matrix in matrices])
        # `pad` also copies, which gives the rows the alignment of words.
        words = pad(codes, (0, -codes.shape[1] % FP8_CHUNK_K)).contiguous().view(torch.int32)
        packed = fragments.split_rows(words, *_CHUNK_AXES).permute(_ORDER).flatten(2)
        return torch.unflatten(packed.view(torch.uint8), 0, (matrices[0].shape[0], -1))

    def _unpack_codes(
        self, data: torch.Tensor, count: int, rows: int, width: int
    ) -> list[torch.Tensor]:
        words = data.flatten(0, 1).view(torch.int32)[..., : FP8_PANEL_CHUNK_BYTES // 4]
        axes = words.unflatten(2, (PANEL_UNITS, 2, 2, 8, 4, 2, 2))
        codes = fragments.restore_rows(axes, _ORDER).view(torch.uint8)[:, :width]
        return [part.view(e4m3.DTYPE) for part in self.by_matrix(codes, len(data), count, rows)]

    @override
    def pack(self, matrices: Sequence[FP8Tensor]) -> Packed:
        factors = self.pack_row_factors([matrix.row_scales() for matrix in matrices])
        return Packed(self._pack_codes(matrices), factors)

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        codes = self._unpack_codes(packed.data, count, rows, width)
        factors = self.deinterleave(packed.scales[..., None], count, rows)
        return [
            FP8Tensor(codes[part], factors[part][:, self._scaled_rows]) for part in range(count)
        ]


class FP8BlockFragments(FP8Fragments):
    """Each chunk of a panel ends with the block scales of its units' two row halves."""

    panel_chunk_bytes = FP8_PANEL_CHUNK_BYTES + BLOCK_SCALE_BYTES

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return super().shapes(count, rows, width)[0], (0,)

    @override
    def pack(self, matrices: Sequence[FP8Tensor]) -> Packed:
        halves = torch.stack([matrices[0].scales, matrices[-1].scales], -1)
        by_panel = halves.repeat_interleave(len(matrices), 1)
        scale_bytes = pad(by_panel, (0, BLOCK_SCALE_BYTES // 4 - 2)).view(torch.uint8)
        data = torch.cat([self._pack_codes(matrices), scale_bytes], -1)
        return Packed(data, halves.new_empty(len(data), 0))

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        assert BLOCK == PANEL_ROWS == FP8_CHUNK_K
        codes = self._unpack_codes(packed.data, count, rows, width)
        scales = packed.data.view(torch.float32)[:, ::count, :, FP8_PANEL_CHUNK_BYTES // 4 :]
        return [FP8Tensor(codes[part], scales[..., part]) for part in range(count)]


FP8_BLOCK_FRAGMENTS = FP8BlockFragments()
FP8_CHANNEL_FRAGMENTS, FP8_TENSOR_FRAGMENTS = FP8Fragments(), FP8Fragments(has_scale_per_row=False)
