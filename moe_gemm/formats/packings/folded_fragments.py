"""4-bit weights for FP8 tensor cores, in the order of `fp8_fragments`.

A kernel *folds* each block's scale into its codes: it looks up the eight e4m3 magnitudes of the
scale in a table. What is packed is the scale's place in that table, relative to its row's factor.
So nothing is rounded until the weights are multiplied.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats import e4m3, mxfp4, nvfp4
from moe_gemm.formats.base import Matrix, Q
from moe_gemm.formats.geometry import (
    FOLDED_UNIT_CODE_BYTES,
    FP8_CHUNK_K,
    MATRIX_SCALE_SLOTS,
    MXFP4_FOLDING,
    NVFP4_FOLDING,
    PANEL_UNITS,
    Folding,
)
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.base import Packed
from moe_gemm.formats.packings.fp8_fragments import EightBitPacking

# Row-major axes: panel, unit, row half, row; then chunk, K half, and
_CODE_ORDER = (0, 4, 1, 5, 3, 6, 7, 2)  # lane of the quad and step, in words;
_SCALE_ORDER = (0, 4, 1, 3, 6, 5, 2)  # block.
_SIGN_NIBBLES = (1, 3, 5, 7, 0, 2, 4, 6)
"""Where each code of a word keeps its sign: at the top of its decoded byte, or a shift away."""
_LAST_PLACE = 255


def _move_signs(
    words: torch.Tensor, sources: Sequence[int], targets: Sequence[int]
) -> torch.Tensor:
    moved = words & 0x77777777
    for source, target in zip(sources, targets, strict=True):
        moved |= (words >> (4 * source + 3) & 1) << (4 * target + 3)
    return moved


class FoldedFragments(EightBitPacking[Q]):
    """A panel is chunks of units, each with its codes and then its scales' places."""

    def __init__(self, folding: Folding) -> None:
        self.folding, self.panel_chunk_bytes = folding, folding.panel_chunk_bytes

    def _pack_data(self, matrices: Sequence[Q], places: Sequence[torch.Tensor]) -> torch.Tensor:
        block, missing = self.folding.block, -matrices[0].shape[-1] % FP8_CHUNK_K
        codes = pad(self.in_panels([matrix.codes for matrix in matrices]), (0, missing // 2))
        words = _move_signs(codes.contiguous().view(torch.int32), range(8), _SIGN_NIBBLES)
        code_words = fragments.split_rows(words, 2, 4, 2).permute(_CODE_ORDER).flatten(3)
        scales = pad(self.in_panels(places), (0, missing // block)).contiguous()
        by_word = fragments.split_rows(scales, 2, FP8_CHUNK_K // 2 // block).permute(_SCALE_ORDER)
        data = torch.cat([code_words.view(torch.uint8), by_word.flatten(3)], -1)
        return torch.unflatten(data.flatten(2), 0, (matrices[0].shape[0], -1))

    def _unpack_data(
        self, data: torch.Tensor, count: int, rows: int, width: int
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns each matrix's codes, and its scales' places in the table as int32."""
        units = data.flatten(0, 1).unflatten(2, (PANEL_UNITS, -1))
        code_words = units.view(torch.int32)[..., : FOLDED_UNIT_CODE_BYTES // 4]
        words = fragments.restore_rows(code_words.unflatten(3, (2, 8, 4, 2, 2)), _CODE_ORDER)
        codes = _move_signs(words, _SIGN_NIBBLES, range(8)).view(torch.uint8)[:, : width // 2]
        by_word = units[..., FOLDED_UNIT_CODE_BYTES:].unflatten(3, (8, -1, 2, 2))
        places = fragments.restore_rows(by_word, _SCALE_ORDER)[:, : width // self.folding.block]
        sizes = len(data), count, rows
        return self.by_matrix(codes, *sizes), self.by_matrix(places.int(), *sizes)


class FoldedMXFP4(FoldedFragments[mxfp4.MXFP4Tensor]):
    """A row's largest scale has the table's last place."""

    @override
    def pack(self, matrices: Sequence[mxfp4.MXFP4Tensor]) -> Packed:
        tops = [mxfp4.top_scale_bytes(matrix) for matrix in matrices]
        places = [
            matrix.block_scales.minimum(top) + (_LAST_PLACE - top)
            for matrix, top in zip(matrices, tops, strict=True)
        ]
        factors = [mxfp4.scale_values(top - mxfp4.TOP_FOLDED_EXPONENT) for top in tops]
        return Packed(self._pack_data(matrices, places), self.pack_row_factors(factors))

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        codes, places = self._unpack_data(packed.data, count, rows, width)
        tops = (packed.scales.view(torch.int32)[..., None] >> 23) + mxfp4.TOP_FOLDED_EXPONENT
        offsets = self.deinterleave(_LAST_PLACE - tops, count, rows)
        return [mxfp4.MXFP4Tensor(codes[i], (places[i] - offsets[i]).byte()) for i in range(count)]


class FoldedNVFP4(FoldedFragments[nvfp4.NVFP4Tensor]):
    """A row's factor includes the global scale, which the spare slots keep for unpacking."""

    def _places(self, matrix: nvfp4.NVFP4Tensor, factors: torch.Tensor) -> torch.Tensor:
        bits = (matrix.block_scales.float() / factors).view(torch.int32)
        return ((bits >> self.folding.shift) - self.folding.bias).clamp(0, _LAST_PLACE).byte()

    @override
    def pack(self, matrices: Sequence[nvfp4.NVFP4Tensor]) -> Packed:
        pairs = [(matrix, nvfp4.row_factors(matrix)) for matrix in matrices]
        scales = self.pack_row_factors([rows * m.global_scale[:, None, None] for m, rows in pairs])
        for part, matrix in enumerate(matrices):
            scales[:, part - MATRIX_SCALE_SLOTS] = matrix.global_scale
        return Packed(self._pack_data(matrices, [self._places(*pair) for pair in pairs]), scales)

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        codes, places = self._unpack_data(packed.data, count, rows, width)
        matrices: list[Matrix] = []
        for part, products in enumerate(self.deinterleave(packed.scales[..., None], count, rows)):
            global_scale = packed.scales[:, part - MATRIX_SCALE_SLOTS]
            # Under a global scale of zero the factors are lost, and any will do.
            factors = (products / global_scale[:, None, None]).nan_to_num(1.0)
            relative = ((places[part] + self.folding.bias) << self.folding.shift).view(
                torch.float32
            )
            scales = e4m3.encode((relative * factors).where(places[part] > 0, 0.0))
            matrices.append(nvfp4.NVFP4Tensor(codes[part], scales, global_scale))
        return matrices


FOLDED_MXFP4, FOLDED_NVFP4 = FoldedMXFP4(MXFP4_FOLDING), FoldedNVFP4(NVFP4_FOLDING)
