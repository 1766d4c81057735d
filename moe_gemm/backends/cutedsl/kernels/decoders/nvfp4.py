"""Exact decoding of packed NVFP4 into the MMA's A fragment. `nvfp4_fragments` is the other half."""

from typing import TypeAlias

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.pairs import multiply, rotate_left
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.formats.geometry import UNIT_BYTES, UNIT_CODE_BYTES

Chunk: TypeAlias = list[tuple[list[Uint32], list[Uint32]]]
"""A thread's code words and scale words, for each of its warp's units."""

E2M1_IN_BFLOAT16 = 0x81C081C0
E2M1_IN_FLOAT16 = 0x8E008E00
SCATTERED_BITS = 0x006C006C
SCATTERED_SPREAD = 1 + (1 << 5) + (1 << 10)


def _mask_or(word: Uint32, mask: int, bits: int) -> Uint32:
    return ptx.asm(f"lop3.b32 $0, $1, {mask}, {bits}, 0xEA;", [word], [Uint32])[0]


def decode_scales(word: Uint32, second: bool, dtype: str) -> Uint32:
    """One K step's scales for a thread's two rows; a word holds two steps.

    They come out times 2^118 in bfloat16 and times 2^6 in float16.
    """
    rotation = 8 if second else 0
    if dtype == "bfloat16":
        return _mask_or(rotate_left(word, rotation), 0x0FF00FF0, 0x70007000)
    return rotate_left(word, rotation + 3) & Uint32(0x7F807F80)


def decode_codes(word: Uint32, dtype: str) -> list[Uint32]:
    """Four pairs of codes, times 2^-126 in bfloat16 and times 2^-14 in float16."""
    # The fourth pair has the bits that are left over; one multiplication moves all four home.
    scattered = ((word >> 8) & Uint32(SCATTERED_BITS)) * Uint32(SCATTERED_SPREAD)
    pairs = [bits & Uint32(E2M1_IN_BFLOAT16) for bits in (word, word << 3, word << 6, scattered)]
    if dtype == "bfloat16":
        return pairs
    # Times nine leaves the sign in place and copies the magnitude three bits up.
    return [(pair * Uint32(9)) & Uint32(E2M1_IN_FLOAT16) for pair in pairs]


def decode_fragment(codes: Uint32, scales: Uint32, dtype: str) -> list[Uint32]:
    """A thread's 8 weights of one K step, divided by 256. No product is rounded."""
    pairs = decode_codes(codes, dtype)
    return [multiply(pair, scales, index % 2, dtype) for index, pair in enumerate(pairs)]


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first codes and scales lie, from its panel's place."""
    lane, start = cute.arch.lane_idx(), panel + unit * UNIT_BYTES
    return start + lane * 16, start + UNIT_CODE_BYTES + (lane >> 2) * 8


def load_chunk(spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int) -> Chunk:
    """Reads the chunk that starts `first` bytes into the panel."""
    codes, scales = (stage + offset for offset in offsets)
    starts = [first + unit * UNIT_BYTES for unit in range(spec.warp_units)]
    return [(ptx.load(codes + at, 4, Uint32), ptx.load(scales + at, 2, Uint32)) for at in starts]


def make_fragment(spec: DecodingSpec, chunk: Chunk, step: int, unit: int) -> list[Uint32]:
    """The A operand of one K step."""
    (codes, scales), dtype = chunk[unit], spec.math_dtype
    step_scales = decode_scales(scales[step // 2], step % 2 == 1, dtype)
    return decode_fragment(codes[step], step_scales, dtype)
