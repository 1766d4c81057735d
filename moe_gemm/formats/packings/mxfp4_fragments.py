"""MXFP4 in the order of `fragments`, with scales that are bfloat16's exponents."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad
from typing_extensions import override

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.geometry import (
    CHUNK_K,
    MXFP4_UNIT_BYTES,
    PANEL_UNITS,
    UNIT_CODE_BYTES,
    cdiv,
)
from moe_gemm.formats.mxfp4 import BLOCK, MXFP4Tensor, scale_values
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.base import Packed, Packing

TOP_EXPONENT = 254
"""The packed form of a matrix's largest scale. Decoded weights are then twice their value."""
MAX_BINADES = 100
"""How far below that a block may lie, for its products to stay within float32."""
# How far left each of a word's four scale bytes is rotated, by block and then row.
_SCALE_ROTATIONS = (7, 23, 31, 15)
# Row-major axes: panel, unit, row half, row; then chunk, block.
_SCALE_ORDER = (0, 4, 1, 3, 5, 2)


def _top_bytes(in_use: torch.Tensor) -> torch.Tensor:
    """`[L, 1, 1]`: each matrix's largest scale, raised so that half of it is a normal float32."""
    return in_use.amax((1, 2), keepdim=True).clamp(min=2)


class MXFP4Fragments(Packing[MXFP4Tensor]):
    """A panel is chunks of units. The scales are each matrix's largest block scale."""

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        panel = cdiv(width, CHUNK_K), PANEL_UNITS, MXFP4_UNIT_BYTES
        return (self.panels(count, rows), *panel), (count,)

    @override
    def validate(self, name: str, matrix: MXFP4Tensor) -> None:
        scale_bytes = matrix.block_scales
        if int(scale_bytes.max() - scale_bytes.min()) <= MAX_BINADES:
            return
        # One expert at a time, since looking at the codes takes temporaries of their size.
        for index in range(matrix.shape[0]):
            one = matrix[index : index + 1]
            depths = _top_bytes(one.scales_in_use()).int() - one.block_scales
            if (too_deep := (depths > MAX_BINADES) & one.nonzero_blocks()).any():
                _, row, block = too_deep.nonzero()[0].tolist()
                raise ValueError(
                    f"{name}.block_scales may span a factor of 2^{MAX_BINADES} within a matrix on "
                    f"this GPU, but that at {[index, row, block]} is "
                    f"2^{int(depths[0, row, block])} below the largest"
                )

    @override
    def pack(self, matrices: Sequence[MXFP4Tensor]) -> Packed:
        tops = [_top_bytes(matrix.scales_in_use()) for matrix in matrices]
        exponents = [
            matrix.block_scales.minimum(top) + (TOP_EXPONENT - top)
            for matrix, top in zip(matrices, tops, strict=True)
        ]
        missing = -matrices[0].shape[-1] % CHUNK_K
        codes = pad(self.in_panels([matrix.codes for matrix in matrices]), (0, missing // 2))
        scales = pad(self.in_panels(exponents), (0, missing // BLOCK)).contiguous()
        by_word = fragments.split_rows(scales, 2).permute(_SCALE_ORDER).flatten(-2)
        words = fragments.pack_codes(codes), fragments.rotate_into_words(by_word, _SCALE_ROTATIONS)
        data = torch.cat(words, -1).view(torch.uint8).unflatten(0, (len(tops[0]), -1))
        return Packed(data, scale_values(torch.cat(tops, 1)[..., 0]))

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        words = packed.data.flatten(0, 1).view(torch.int32)
        code_words, scale_words = words.split(UNIT_CODE_BYTES // 4, -1)
        by_word = fragments.rotate_out_of_words(scale_words, _SCALE_ROTATIONS).unflatten(-1, (2, 2))
        parts = fragments.unpack_codes(code_words), fragments.restore_rows(by_word, _SCALE_ORDER)
        codes, exponents = (
            self.deinterleave(part.unflatten(0, (len(packed.data), -1)), count, rows)
            for part in parts
        )
        offsets = TOP_EXPONENT - (packed.scales.view(torch.int32) >> 23)
        return [
            MXFP4Tensor(
                codes[part][..., : width // 2],
                (exponents[part][..., : width // BLOCK] - offsets[:, part, None, None]).byte(),
            )
            for part in range(count)
        ]


MXFP4_FRAGMENTS = MXFP4Fragments()
