"""FP12 in the order of `fragments`, so that a byte permutation and a multiplication decode a pair.

A unit has three sections of 16 bytes for each lane: the low bytes of two K steps, those of the
other two, and a word of high bits for each step. Then each row has a byte, which is the exponent
of the bfloat16 to multiply by.
"""

from collections.abc import Sequence

import torch
from typing_extensions import override

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.fp12 import FP12Tensor, high_bits_of, high_bytes
from moe_gemm.formats.geometry import CHUNK_K, FP12_UNIT_BYTES, UNIT_CODE_BYTES, cdiv
from moe_gemm.formats.packings import fragments
from moe_gemm.formats.packings.base import Packed
from moe_gemm.formats.packings.fragments import GROUP_ORDER, UnitPacking

BIAS = 127
"""The bias of bfloat16's and float32's exponents, which is also their largest exponent."""
MAX_BINADES = 100
"""How far a row may lie below the largest in a matrix with a factor, to stay within float32."""
# Row-major axes: panel, unit, row half, row; then chunk,
_LOW_ORDER = (0, 4, 1, 5, 3, 8, 6, 7, 2, 9)  # two of step, K half, lane of the quad, element;
_HIGH_ORDER = (0, 4, 1, 3, 7, 5, 6, 2, 8)  # step, K half, lane of the quad, element.


def _join_high(high: torch.Tensor) -> torch.Tensor:
    """Merges `[..., 2, 4]` bytes into words, with the second four rotated right by 4 bits."""
    first, second = high.unbind(-2)
    return first | second >> 4 | second.roll(-1, -1) << 4


def _split_high(words: torch.Tensor) -> torch.Tensor:
    return torch.stack([words, words << 4 | words.roll(1, -1) >> 4], -2) & 0x87


class FP12Fragments(UnitPacking[FP12Tensor]):
    """A matrix's factor is one, unless a row's power of two would be beyond bfloat16 without it."""

    unit_bytes = FP12_UNIT_BYTES

    @override
    def validate(self, name: str, matrix: FP12Tensor) -> None:
        top = matrix.shifts.amax((1, 2), keepdim=True)
        too_deep = (top > BIAS) & (top - matrix.shifts > MAX_BINADES)
        if not too_deep.any():
            return
        too_deep &= matrix.codes.any(-1, keepdim=True).bool() | (matrix.shifts > 0)
        if too_deep.any():
            raise ValueError(
                f"{name} has a weight of 2^16 or more, so on this GPU its rows may span a factor "
                f"of 2^{MAX_BINADES}, but that at {too_deep.nonzero()[0, :2].tolist()} is smaller"
            )

    @override
    def pack(self, matrices: Sequence[FP12Tensor]) -> Packed:
        low = self.split_chunks([m.codes for m in matrices], 2, 2, 2, 4, 2).permute(_LOW_ORDER)
        high = self.split_chunks([high_bytes(m.high_bits) for m in matrices], 4, 2, 4, 2)
        excess = [m.shifts.amax((1, 2), keepdim=True).clamp(min=BIAS) - BIAS for m in matrices]
        chunks = cdiv(matrices[0].shape[-1], CHUNK_K)
        exponents = [
            (matrix.shifts + (BIAS - own)).expand(-1, -1, chunks)
            for matrix, own in zip(matrices, excess, strict=True)
        ]
        sections = [
            low,
            _join_high(high.permute(_HIGH_ORDER).flatten(-2)),
            self.split_chunks(exponents, 1).permute(GROUP_ORDER),
        ]
        factors = (torch.cat(excess, 1)[..., 0].int() + BIAS << 23).view(torch.float32)
        return Packed(self.join_sections(sections, len(factors)), factors)

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        ends = [2 * UNIT_CODE_BYTES, 3 * UNIT_CODE_BYTES]
        low, words, exponents = packed.data.flatten(0, 1).tensor_split(ends, -1)
        high = _split_high(words.unflatten(-1, (8, 4, 4, 4))).unflatten(-1, (2, 2))
        parts = (
            fragments.restore_rows(low.unflatten(-1, (2, 8, 4, 2, 2, 2, 2)), _LOW_ORDER)[:, :width],
            high_bits_of(fragments.restore_rows(high, _HIGH_ORDER)[:, :width]),
            fragments.restore_rows(exponents[:, :1].unflatten(-1, (8, 1, 2)), GROUP_ORDER),
        )
        codes, high_bits, by_row = (self.by_matrix(p, len(packed.data), count, rows) for p in parts)
        offsets = (2 * BIAS - (packed.scales.view(torch.int32) >> 23)).byte()
        return [
            FP12Tensor(codes[part], high_bits[part], by_row[part] - offsets[:, part, None, None])
            for part in range(count)
        ]


FP12_FRAGMENTS = FP12Fragments()
