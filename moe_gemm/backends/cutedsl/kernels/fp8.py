"""Rounding to e4m3, as `formats.e4m3` defines it."""

from collections.abc import Sequence
from functools import reduce

from cutlass import Float32, Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx

MAX_VALUE = 448.0
LEAST_SCALE = 2.0**-126
BFLOAT16_DEFICIT = 127 - 7
"""The difference between the exponent biases of bfloat16 and e4m3."""


def encode(values: Sequence[Float32]) -> Uint32:
    """Four codes, the first in the lowest byte."""
    text = (
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"
    )
    return ptx.asm(text, values, [Uint32])[0]


def widen(codes: Uint32) -> list[Uint32]:
    """Four codes as two pairs of float16."""
    text = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, $2;\n"
        "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
    )
    return ptx.asm(text, [codes], [Uint32] * 2)


def narrow(pairs: Sequence[Uint32]) -> Uint32:
    """Rounds two pairs of float16 to four codes."""
    text = (
        "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, $1;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 high, $2; mov.b32 $0, {low, high}; }"
    )
    return ptx.asm(text, pairs, [Uint32])[0]


def place_in_bfloat16(codes: Uint32) -> list[Uint32]:
    """Four codes as two pairs of bfloat16, each too small by 2^`BFLOAT16_DEFICIT`."""
    # Each selector picks a code and then fills a byte with its sign.
    extended = (ptx.permute(codes, codes, Uint32(picks)) for picks in (0x9180, 0xB3A2))
    return [pair << 4 & Uint32(0x87F087F0) for pair in extended]


def widen_to(codes: Uint32, dtype: str) -> list[Uint32]:
    """Four codes as two pairs of either 16-bit type, exactly."""
    if dtype == "float16":
        return widen(codes)
    factor = Uint32((127 + BFLOAT16_DEFICIT << 7) * 0x10001)
    text = "mul.bf16x2 $0, $1, $2;"
    return [ptx.asm(text, [pair, factor], [Uint32])[0] for pair in place_in_bfloat16(codes)]


def largest_magnitude(pairs: Sequence[Uint32], dtype: str) -> Float32:
    """The largest magnitude in packed pairs. It skips NaN, whose code is NaN under any scale."""
    text = f"max.xorsign.abs.{ptx.PTX_TYPES[dtype]}x2 $0, $1, $2;"
    pair = reduce(lambda first, second: ptx.asm(text, [first, second], [Uint32])[0], pairs)
    return cute.arch.fmax(*ptx.unpack_pair(pair & Uint32(0x7FFF7FFF), dtype))


def scale_for(largest: Float32) -> Float32:
    """The scale under which a largest magnitude becomes the largest code."""
    return cute.arch.fmax(largest * (1 / MAX_VALUE), Float32(LEAST_SCALE))


def shifted_above(scale: Float32, least: Float32) -> Float32:
    """The smallest value from `least` on that differs from `scale` by a power of two."""
    mantissa = scale.bitcast(Int32) & 0x7FFFFF
    return ((least.bitcast(Int32) - mantissa + 0x7FFFFF) & 0x7F800000 | mantissa).bitcast(Float32)
