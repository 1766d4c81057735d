"""Decoding of packed INT4 into the MMA's A fragment. `int4_fragments` is the other half.

A mask leaves a code in the low byte of a bfloat16, where it reads as the code times 2^-133, or
2^-129 for the second row. So no conversion is needed. Each weight is rounded once, at the end, and
takes one to three multiplications:

- With bfloat16 scales and no zero points, 8 times the scale is exact, and one fma does it all.
- Otherwise the zero point is subtracted first.
- A wider scale is split into two bfloat16, and the smaller one's product joins the last fma.
"""

from typing import NamedTuple

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders import pairs
from moe_gemm.backends.cutedsl.kernels.decoders.specs import CHUNK_STEPS, DecodingSpec, INT4Decoder
from moe_gemm.formats.geometry import UNIT_CODE_BYTES, INT4Layout

ROW_MASKS = (0x000F000F, 0x00F000F0)
MINUS_EIGHTS = 0x80808008
"""The code 8 of each row as its mask leaves it, with the sign set."""


class Unit(NamedTuple):
    """What a thread holds of one chunk of one unit."""

    codes: list[Uint32]
    scales: list[Uint32]
    zero_points: Uint32 | None


def _powers(first: int, second: int, *, negative: bool = False) -> Uint32:
    """A word with a power of two for each row."""
    return Uint32((first + 127 << 7 | second + 127 << 23) + 0x80008000 * negative)


def _times(word: Uint32, powers: Uint32) -> Uint32:
    return ptx.asm("mul.bf16x2 $0, $1, $2;", [word, powers], [Uint32])[0]


def _layout(spec: DecodingSpec) -> INT4Layout:
    assert isinstance(spec.decoder, INT4Decoder)
    return spec.decoder.layout


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first codes, scales and zero points lie."""
    layout, lane = _layout(spec), cute.arch.lane_idx()
    start, row = panel + unit * layout.unit_bytes, lane >> 2
    scales = start + UNIT_CODE_BYTES + row * layout.row_pair_scale_bytes
    return start + lane * 16, scales, start + layout.zero_points_at + row * 2


def load_chunk(
    spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int
) -> list[Unit]:
    """Reads the chunk that starts `first` bytes into the panel."""
    layout, (codes, scales, zero_points) = _layout(spec), (stage + offset for offset in offsets)
    return [
        Unit(
            ptx.load(codes + at, 4, Uint32),
            ptx.load(scales + at, layout.row_pair_scale_bytes // 4, Uint32),
            pairs.load_two_bytes(zero_points + at) if layout.has_zero_points else None,
        )
        for at in (first + unit * layout.unit_bytes for unit in range(spec.warp_units))
    ]


def _split_scales(words: list[Uint32], group: int, dtype: str) -> tuple[Uint32, Uint32]:
    """Both rows' scales as their leading bits and the rest, each in bfloat16."""
    if dtype == "float16":
        bits = [scale.bitcast(Uint32) for scale in ptx.unpack_pair(words[group], dtype)]
    else:
        bits = words[2 * group : 2 * group + 2]
    return pairs.split_factors(bits)


def _less_zero_points(codes: list[Uint32], zero_points: Uint32 | None, group: int) -> list[Uint32]:
    """The codes less their zero points, divided by 64."""
    offsets = _powers(-3, -3, negative=True)
    if zero_points is not None:
        both = ptx.permute(zero_points, zero_points, Uint32(0x1111 * group)) & Uint32(0x00F0000F)
        offsets = _times(both, _powers(127, 123, negative=True))
    factors = _powers(127, 123)
    return [pairs.multiply_add(pair, factors, offsets, i % 2) for i, pair in enumerate(codes)]


def make_fragment(spec: DecodingSpec, chunk: list[Unit], step: int, unit: int) -> list[Uint32]:
    """The A operand of one K step. ptxas works out only once what a group's steps share."""
    layout, (words, scales, zero_points) = _layout(spec), chunk[unit]
    group, word = step * layout.chunk_groups // CHUNK_STEPS, words[step]
    codes = [bits & Uint32(mask) for bits in (word, word >> 8) for mask in ROW_MASKS]
    if layout.has_exact_offsets:
        factors = _times(scales[group], _powers(96, 92))
        offsets = _times(factors, Uint32(MINUS_EIGHTS))
        return [pairs.multiply_add(pair, factors, offsets, i % 2) for i, pair in enumerate(codes)]
    levels = _less_zero_points(codes, zero_points, group)
    if layout.scale_dtype == "bfloat16":
        return [pairs.multiply(pair, scales[group], i % 2) for i, pair in enumerate(levels)]
    split = _split_scales(scales, group, layout.scale_dtype)
    return [pairs.multiply_split(pair, split, i % 2) for i, pair in enumerate(levels)]
