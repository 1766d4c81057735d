"""Rounding to NVFP4. Values come in units of the global scale."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import cutlass
from cutlass import Float32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx

MAX_CODE = 6.0
CODES_PER_WORD = 8
_SIGN, _EXPONENT, _MANTISSA_BITS = 0x80000000, 0x7F800000, 23
_HALF_STEPS = float(1 << (_MANTISSA_BITS - 1))
"""Times a power of two, this gives the number whose last place is half that power."""


def _divide(numerator: Float32, denominator: Float32, reciprocal: Float32) -> Float32:
    # Corrected once: a product alone would miss the exact ties that 16-bit inputs often have.
    rough = numerator * reciprocal
    return ptx.fma(ptx.fma(-rough, denominator, numerator), reciprocal, rough)


def larger_magnitude(first: Float32, second: Float32) -> Float32:
    """Returns the value of larger magnitude, with any sign, or NaN if either is NaN."""
    return ptx.asm("max.NaN.xorsign.abs.f32 $0, $1, $2;", [first, second], [Float32])[0]


def decode_scale(byte: Uint32) -> Float32:
    """The value of an e4m3 byte."""
    text = "{ .reg .b16 pair; cvt.u16.u32 pair, $1; cvt.rn.f16x2.e4m3x2 $0, pair; }"
    return ptx.unpack_pair(ptx.asm(text, [byte], [Uint32])[0], "float16")[0]


class BlockScale(NamedTuple):
    """A block's scale, rounded to e4m3. A zero scale has the reciprocal zero."""

    byte: Uint32
    value: Float32
    reciprocal: Float32

    def divide(self, value: Float32) -> Float32:
        """What is rounded to a code."""
        return _divide(value, self.value, self.reciprocal)


def block_scale(largest: Float32) -> BlockScale:
    """Works out a block's scale from its value of largest magnitude."""
    size = ptx.asm("abs.f32 $0, $1;", [largest], [Float32])[0]
    wanted = _divide(size, Float32(MAX_CODE), Float32(1 / MAX_CODE))
    text = "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, $2, $1; cvt.u32.u16 $0, pair; }"
    byte = ptx.asm(text, [wanted, Float32(0.0)], [Uint32])[0]
    value = decode_scale(byte)
    reciprocal = cutlass.select_(value > 0.0, cute.arch.rcp_approx(value), Float32(0.0))
    return BlockScale(byte, value, Float32(reciprocal))


def _magnitude_code(value: Float32) -> Uint32:
    """Lets an addition round to the nearest step, which doubles at 2 and at 4."""
    size = cute.arch.fmin((value.bitcast(Uint32) & Uint32(_SIGN - 1)).bitcast(Float32), MAX_CODE)
    power = cute.arch.fmax(size, 1.0).bitcast(Uint32) & Uint32(_EXPONENT)
    steps = ptx.fma(power.bitcast(Float32), Float32(_HALF_STEPS), size).bitcast(Uint32) & Uint32(7)
    return steps + ((power - Float32(1.0).bitcast(Uint32)) >> (_MANTISSA_BITS - 1))


def encode_code(value: Float32) -> Uint32:
    """The nearest e2m1 code, ties to even, for GPUs with no instruction for it."""
    return _magnitude_code(value) | (value.bitcast(Uint32) >> 31 << 3)


def decode_code(code: Uint32) -> Float32:
    """The value of the low four bits. In float32's fields they read as that times 2^-126."""
    bits = (code & Uint32(7)) << (_MANTISSA_BITS - 1) | (code & Uint32(8)) << 28
    return bits.bitcast(Float32) * 2.0**126


def pack_codes(values: Sequence[Float32], native: bool) -> Uint32:
    """Rounds eight values into one word, with the hardware's conversion if it is `native`."""
    if not native:
        return reduce(Uint32.__or__, (encode_code(v) << 4 * i for i, v in enumerate(values)))
    pairs = (f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1};\n" for i in range(4))
    text = f"{{ .reg .b8 b0, b1, b2, b3;\n{''.join(pairs)}mov.b32 $0, {{b0, b1, b2, b3}}; }}"
    return ptx.asm(text, values, [Uint32])[0]


def quantize_block(values: Sequence[Float32], *, native: bool) -> tuple[list[Uint32], Uint32]:
    """Two words of codes, and the scale's byte."""
    scale = block_scale(reduce(larger_magnitude, values))
    scaled = [scale.divide(value) for value in values]
    halves = scaled[:CODES_PER_WORD], scaled[CODES_PER_WORD:]
    return [pack_codes(half, native) for half in halves], scale.byte
