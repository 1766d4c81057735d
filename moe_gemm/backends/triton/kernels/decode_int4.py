"""Decoding of packed INT4 to bfloat16, with one rounding of each weight.

`variant` is the name of an `INT4Layout`'s packed form, such as `int4_g64_zp_f16`.
"""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import fragments

SCALE = tl.constexpr(64.0)
"""Decoded weights are this many times too small."""
IN_REGISTERS = tl.constexpr(True)


@triton.constexpr_function
def _has(variant: str, part: str) -> bool:
    return part in variant.split("_")


@triton.constexpr_function
def _scale_words(variant: str) -> int:
    """The number of words of scales that a pair of rows has in each chunk."""
    return (2 - _has(variant, "g64")) * (1 + _has(variant, "f32"))


@triton.constexpr_function
def _unit_words(variant: str) -> int:
    return 128 + 8 * _scale_words(variant) + 4 * _has(variant, "zp")


@triton.jit
def locate_rows(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the codes, the scales and the zero points of each pair of rows start."""
    units, pair = fragments.locate_units(weights, expert, block, n, k, n_tile, _unit_words(variant))
    scales, words = units + fragments.UNIT_CODE_WORDS, _scale_words(variant)
    return units + pair * 16, scales + pair * words, scales + 8 * words + pair // 2


@triton.jit
def _row_scales(words: tl.tensor, variant: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The float32 bits of both rows' scales, each `[row pairs, chunks, groups]`."""
    if _has(variant, "f32"):
        first, second = tl.split(
            tl.reshape(words, (words.shape[0], words.shape[1], words.shape[2] // 2, 2))
        )
    elif _has(variant, "f16"):
        first, second = _widened(words), _widened(words >> 16)
    else:
        first, second = words << 16, words
    return first, second


@triton.jit
def _widened(words: tl.tensor) -> tl.tensor:
    values = words.to(tl.uint16).to(tl.float16, bitcast=True)
    return values.to(tl.float32).to(tl.uint32, bitcast=True)


@triton.jit
def _decode_row(
    codes: tl.tensor,
    zero_points: tl.tensor,
    scales: tl.tensor,
    row: tl.constexpr,
    variant: tl.constexpr,
) -> tl.tensor:
    """Decodes one row's pairs, with the K half as a new last axis."""
    # A nibble reads as a subnormal bfloat16, and this power of two takes it to a 64th of its value.
    mask: tl.constexpr = 0x000F000F << 4 * row
    power: tl.constexpr = 0x7F007F00 - 0x02000200 * row
    offsets = fragments.multiply_add(zero_points * 0x10001 & mask, power | 0x80008000, 0)
    pairs = tl.join(codes, codes >> 8) & mask
    steps = fragments.multiply_add(pairs, power, offsets[:, :, None, :, None, None])
    scales = scales[:, :, None, :, None, None]
    rest = 0
    if _has(variant, "f16") or _has(variant, "f32"):
        # What bfloat16 lacks of the scale joins the product before that is rounded.
        upper = (scales & 0xFFFF0000).to(tl.float32, bitcast=True)
        lower = (scales.to(tl.float32, bitcast=True) - upper).to(tl.uint32, bitcast=True)
        rest = fragments.multiply_add(steps, (lower >> 16) * 0x10001, 0)
    return fragments.multiply_add(steps, (scales >> 16) * 0x10001, rest)


@triton.jit
def load_stage(
    starts: tl.tuple,
    first_k: tl.tensor,
    k: tl.tensor,
    x: tl.tensor,
    mma: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A stage's weights, and x with its K in their order."""
    size: tl.constexpr = _unit_words(variant)
    words = fragments.load_section(starts[0], first_k, k, x.shape[0], size, 16)
    scales = fragments.load_section(starts[1], first_k, k, x.shape[0], size, _scale_words(variant))
    first, second = _row_scales(scales, variant)
    groups: tl.constexpr = first.shape[2]
    if _has(variant, "zp"):
        halves = fragments.load_halves(starts[2], first_k, k, x.shape[0], size)
        zero_points = halves >> 8 * tl.arange(0, groups)[None, None, :] & 0xFF
    else:
        zero_points = tl.full(first.shape, 0x88, tl.uint32)
    # Row pair, chunk, lane of the quad, group, step within the group.
    codes = tl.reshape(words, (words.shape[0], words.shape[1], 4, groups, 4 // groups))
    rows = tl.join(
        _decode_row(codes, zero_points, first, 0, variant),
        _decode_row(codes, zero_points, second, 1, variant),
    )
    return fragments.in_order(rows, x, mma)
