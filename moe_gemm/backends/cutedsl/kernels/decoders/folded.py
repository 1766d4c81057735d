"""From 4-bit codes to e4m3 with the block's scale folded in. `folded_fragments` is the other half.

A scale's eight magnitudes are eight bytes of a table, and `prmt` picks four of them at a time.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp8, ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import (
    HALF_K,
    TABLE_PLACE_BYTES,
    TABLE_PLACES,
    A8Decoder,
    DecodingSpec,
)
from moe_gemm.formats.geometry import FOLDED_UNIT_CODE_BYTES, Folding

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Half(NamedTuple):
    """A thread's code words by step and row, and the magnitudes of each of its two rows."""

    codes: list[Uint32]
    magnitudes: list[list[Uint32]]


def _folding(spec: DecodingSpec) -> Folding:
    assert isinstance(spec.decoder, A8Decoder) and spec.decoder.folding is not None
    return spec.decoder.folding


@cute.jit
def fill_table(spec: Constexpr[DecodingSpec], table: Int32) -> None:
    """Thread p works out place p."""
    place = cute.arch.thread_idx()[0]
    scale = (cutlass.max(place + _folding(spec).bias, 0) << _folding(spec).shift).bitcast(Float32)
    values = [scale * magnitude for magnitude in MAGNITUDES]
    words = fp8.encode(values[:4]), fp8.encode(values[4:])
    ptx.store_if(place < TABLE_PLACES, table + place * TABLE_PLACE_BYTES, *words)


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first codes and places lie, from its panel's place."""
    lane, start = cute.arch.lane_idx(), panel + unit * _folding(spec).unit_bytes
    lanes_per_block = 4 * _folding(spec).block // HALF_K
    return start + lane * 16, start + FOLDED_UNIT_CODE_BYTES + lane // lanes_per_block * 4


def load_places(
    spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], unit: int
) -> list[Uint32]:
    """Where the table has the magnitudes for a chunk of one of the warp's units."""
    return ptx.load(stage + offsets[1] + unit * _folding(spec).unit_bytes, 1, Uint32)


def load_half(
    spec: DecodingSpec,
    stage: Int32,
    offsets: tuple[Int32, ...],
    table: Int32,
    places: list[Uint32],
    unit: int,
    half: int,
) -> Half:
    """Reads half a chunk of one of the warp's units."""
    first = unit * _folding(spec).unit_bytes
    codes = ptx.load(stage + offsets[0] + (first + half * FOLDED_UNIT_CODE_BYTES // 2), 4, Uint32)
    # A dot product picks a byte and multiplies it, both at once.
    pickers = (Uint32(TABLE_PLACE_BYTES << 8 * (2 * half + row)) for row in range(2))
    text = "dp4a.u32.u32 $0, $1, $2, 0;"
    entries = [table + ptx.asm(text, [*places, picker], [Int32])[0] for picker in pickers]
    return Half(codes, [ptx.load(entry, 2, Uint32) for entry in entries])


def _decode(codes: Uint32, magnitudes: list[Uint32]) -> list[Uint32]:
    """Eight weights as two words."""
    selectors = codes & Uint32(0x77777777)
    text = "lop3.b32 $0, $1, 0x80808080, $2, 0xEA;"
    return [
        ptx.asm(text, [signs, ptx.permute(magnitudes[0], magnitudes[1], picks)], [Uint32])[0]
        for signs, picks in ((codes, selectors), (codes << 4, selectors >> 16))
    ]


def make_fragments(half: Half) -> list[list[Uint32]]:
    """The A operands of its two K steps."""
    fragments = []
    for step in range(2):
        upper, lower = (_decode(half.codes[2 * step + r], half.magnitudes[r]) for r in range(2))
        fragments.append([upper[0], lower[0], upper[1], lower[1]])
    return fragments
