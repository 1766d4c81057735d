"""Exact decoding of packed NVFP4, whose layout docs/architecture.md describes.

A word holds a thread's share of an MMA's A operand. The reshapes here only say so to Triton, which
then keeps every value in the thread that loaded it.
"""

import triton
import triton.language as tl

DECODE_SCALE = tl.constexpr(256.0)
"""Decoded weights are this many times too small."""


@triton.constexpr_function
def _scaling_ptx(half: str, is_bfloat16: bool) -> str:
    """Both halves of $1 times one half of $2. sm_80 multiplies bfloat16 only in an fma."""
    product = "fma.rn.bf16x2 $0, $1, scale, zero;" if is_bfloat16 else "mul.f16x2 $0, $1, scale;"
    return (
        "{ .reg .b16 low, high; .reg .b32 scale, zero; mov.b32 {low, high}, $2; mov.b32 zero, 0; "
        f"mov.b32 scale, {{{half}, {half}}}; {product} }}"
    )


@triton.jit
def _step_scales(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A word per K step with both rows' scales, times 2^118 in bfloat16 and 2^6 in float16."""
    steps = tl.join(words, (words << 8) | (words >> 24)) & 0x0FF00FF0
    steps = steps | 0x70007000 if dtype == tl.bfloat16 else steps << 3
    return tl.reshape(steps, (words.shape[0], words.shape[1], 1, 4))


@triton.jit
def _pair(bits: tl.tensor, scales: tl.tensor, half: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Two weights along a new last axis, from codes at mask 0x81C0 of each half."""
    codes = bits & 0x81C081C0
    if dtype == tl.float16:
        # Times nine leaves the sign in place and copies the magnitude three bits up.
        codes = (codes * 9) & 0x8E008E00
    text: tl.constexpr = _scaling_ptx(half, dtype == tl.bfloat16)
    product = tl.inline_asm_elementwise(text, "=r,r,r", [codes, scales], tl.uint32, True, 1)
    halves = tl.join(product.to(tl.uint16), (product >> 16).to(tl.uint16))
    return halves.to(dtype, bitcast=True)


@triton.jit
def decode(
    codes: tl.tensor, scale_words: tl.tensor, dtype: tl.constexpr, by_fours: tl.constexpr
) -> tl.tensor:
    """From `[row pairs, chunks, 16]` and `[row pairs, chunks, 2]` words to `[rows, K]` weights.

    With `by_fours`, K is in the order of `in_fours`.
    """
    pairs: tl.constexpr = codes.shape[0]
    chunks: tl.constexpr = codes.shape[1]
    words = tl.reshape(codes, (pairs, chunks, 4, 4))
    scales = _step_scales(scale_words, dtype)
    # The fourth pair has the bits that are left over; one multiplication moves all four home.
    scattered = ((words >> 8) & 0x006C006C) * 0x421
    first_half = tl.join(
        _pair(words, scales, "low", dtype), _pair(words << 3, scales, "high", dtype)
    )
    second_half = tl.join(
        _pair(words << 6, scales, "low", dtype), _pair(scattered, scales, "high", dtype)
    )
    # Unit, row, chunk, lane of the quad, step, element, row half, K half.
    values = tl.reshape(tl.join(first_half, second_half), (pairs // 8, 8, chunks, 4, 4, 2, 2, 2))
    if by_fours:
        values = tl.permute(values, (0, 6, 1, 2, 4, 3, 7, 5))
    else:
        values = tl.permute(values, (0, 6, 1, 2, 4, 7, 3, 5))
    return tl.reshape(values, (2 * pairs, 64 * chunks))


@triton.jit
def in_fours(x: tl.tensor) -> tl.tensor:
    """Reorders `[K, tokens]` so that the four values which a thread has of a step are adjacent."""
    steps = tl.reshape(x, (x.shape[0] // 16, 2, 4, 2, x.shape[1]))
    return tl.reshape(tl.permute(steps, (0, 2, 1, 3, 4)), x.shape)
