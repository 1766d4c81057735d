"""Exact decoding of packed NVFP4, whose layout docs/architecture.md describes.

A word holds a thread's share of an MMA's A operand. The reshapes here only say so to Triton, which
then keeps every value in the thread that loaded it.
"""

import triton
import triton.language as tl

DECODE_SCALE = tl.constexpr(256.0)
"""Decoded weights are this many times too small."""


@triton.jit
def _multiply_pairs(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of two 16-bit floats in each word. sm_80 has this for bfloat16 only as an fma."""
    if dtype == tl.bfloat16:
        text: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0; fma.rn.bf16x2 $0, $1, $2, z; }"
    else:
        text: tl.constexpr = "mul.rn.f16x2 $0, $1, $2;"  # type: ignore[no-redef]
    return tl.inline_asm_elementwise(text, "=r,r,r", [first, second], tl.uint32, True, 1)


@triton.jit
def _step_scales(words: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scales of the upper and the lower row, each in both halves of a word.

    They come out times 2^118 in bfloat16 and times 2^6 in float16.
    """
    steps = tl.join(words, (words << 8) | (words >> 24)) & 0x0FF00FF0
    steps = steps | 0x70007000 if dtype == tl.bfloat16 else steps << 3
    steps = tl.reshape(steps, (words.shape[0], words.shape[1], 1, 4))
    return (steps & 0xFFFF) * 0x10001, (steps >> 16) * 0x10001


@triton.jit
def _pair(bits: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Two weights along a new last axis, from codes at mask 0x81C0 of each half."""
    codes = bits & 0x81C081C0
    if dtype == tl.float16:
        # Times nine leaves the sign in place and copies the magnitude three bits up.
        codes = (codes * 9) & 0x8E008E00
    product = _multiply_pairs(codes, scales, dtype)
    halves = tl.join(product.to(tl.uint16), (product >> 16).to(tl.uint16))
    return halves.to(dtype, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, scale_words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From `[row pairs, chunks, 16]` and `[row pairs, chunks, 2]` words to `[rows, K]` weights."""
    pairs: tl.constexpr = codes.shape[0]
    chunks: tl.constexpr = codes.shape[1]
    words = tl.reshape(codes, (pairs, chunks, 4, 4))
    upper, lower = _step_scales(scale_words, dtype)
    # The fourth pair has the bits that are left over; one multiplication moves all four home.
    scattered = ((words >> 8) & 0x006C006C) * 0x421
    first_half = tl.join(_pair(words, upper, dtype), _pair(words << 3, lower, dtype))
    second_half = tl.join(_pair(words << 6, upper, dtype), _pair(scattered, lower, dtype))
    # Unit, row, chunk, lane of the quad, step, element, row half, K half.
    values = tl.reshape(tl.join(first_half, second_half), (pairs // 8, 8, chunks, 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 6, 1, 2, 4, 7, 3, 5)), (2 * pairs, 64 * chunks))
