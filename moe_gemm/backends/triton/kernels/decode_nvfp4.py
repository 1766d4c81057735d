"""Exact decoding of packed NVFP4, whose layout docs/hopper.md describes.

A word holds a thread's share of an MMA's A operand. The reshapes here only say so to Triton, which
then keeps every value in the thread that loaded it.
"""

import triton
import triton.language as tl

from moe_gemm.formats import geometry

SCALE = tl.constexpr(256.0)
"""Decoded weights are this many times too small."""
IN_REGISTERS = tl.constexpr(True)

CHUNK_K = tl.constexpr(geometry.CHUNK_K)
PANEL_ROWS = tl.constexpr(geometry.PANEL_ROWS)
PANEL_UNITS = tl.constexpr(geometry.PANEL_UNITS)
UNIT_CODE_WORDS = tl.constexpr(geometry.UNIT_CODE_BYTES // 4)
UNIT_WORDS = tl.constexpr(geometry.UNIT_BYTES // 4)
CHUNK_WORDS = tl.constexpr(geometry.PANEL_CHUNK_BYTES // 4)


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


@triton.jit
def locate_rows(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the codes and the scales of each pair of rows start."""
    panels, pair = tl.cdiv(n, PANEL_ROWS), tl.arange(0, n_tile // 2)
    unit = block * (n_tile // 16) + pair // 8
    panel = expert.to(tl.int64) * panels + tl.minimum(unit // PANEL_UNITS, panels - 1)
    start = weights + panel * tl.cdiv(k, CHUNK_K) * CHUNK_WORDS + unit % PANEL_UNITS * UNIT_WORDS
    return start + pair % 8 * 16, start + UNIT_CODE_WORDS + pair % 8 * 2


@triton.jit
def _load_chunks(
    starts: tl.tensor, first_k: tl.tensor, k: tl.tensor, stage_k: tl.constexpr, words: tl.constexpr
) -> tl.tensor:
    chunk = (tl.arange(0, stage_k // CHUNK_K) + first_k // CHUNK_K)[None, :, None]
    along = chunk * CHUNK_WORDS + tl.arange(0, words)[None, None, :]
    return tl.load(starts[:, None, None] + along, mask=chunk * CHUNK_K < k, other=0)


@triton.jit
def load_stage(
    starts: tl.tuple,
    first_k: tl.tensor,
    k: tl.tensor,
    x: tl.tensor,
    mma: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A stage's weights, and x with its K in their order."""
    code_words = _load_chunks(starts[0], first_k, k, x.shape[0], 16)
    scale_words = _load_chunks(starts[1], first_k, k, x.shape[0], 2)
    # For mma.sync, Triton gives a thread four adjacent K of an operand that is decoded.
    w = decode(code_words, scale_words, x.dtype, mma == "sync")
    if mma == "sync":
        x = in_fours(x)
    return w, x
