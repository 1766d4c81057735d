"""What the decoders of 4-bit codes share. docs/internals/hopper.md describes the layout.

A word holds a thread's share of an MMA's A operand. The reshapes here only say so to Triton, which
then keeps every value in the thread that loaded it.
"""

import triton
import triton.language as tl

from moe_gemm.formats import geometry

CHUNK_K = tl.constexpr(geometry.CHUNK_K)
PANEL_ROWS = tl.constexpr(geometry.PANEL_ROWS)
PANEL_UNITS = tl.constexpr(geometry.PANEL_UNITS)
UNIT_CODE_WORDS = tl.constexpr(geometry.UNIT_CODE_BYTES // 4)


@triton.constexpr_function
def _scaling_ptx(half: str, is_bfloat16: bool) -> str:
    """Both halves of $1 times one half of $2. sm_80 multiplies bfloat16 only in an fma."""
    product = "fma.rn.bf16x2 $0, $1, scale, zero;" if is_bfloat16 else "mul.f16x2 $0, $1, scale;"
    return (
        "{ .reg .b16 low, high; .reg .b32 scale, zero; mov.b32 {low, high}, $2; mov.b32 zero, 0; "
        f"mov.b32 scale, {{{half}, {half}}}; {product} }}"
    )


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
def _decode(
    codes: tl.tensor, steps: tl.tensor, dtype: tl.constexpr, by_fours: tl.constexpr
) -> tl.tensor:
    """From `[row pairs, chunks, 16]` words and their steps' scales to `[rows, K]` weights.

    With `by_fours`, K is in the order of `_in_fours`.
    """
    pairs: tl.constexpr = codes.shape[0]
    chunks: tl.constexpr = codes.shape[1]
    words = tl.reshape(codes, (pairs, chunks, 4, 4))
    scales = tl.reshape(steps, (pairs, chunks, 1, 4))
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
def _in_fours(x: tl.tensor) -> tl.tensor:
    """Reorders `[K, tokens]` so that the four values which a thread has of a step are adjacent."""
    steps = tl.reshape(x, (x.shape[0] // 16, 2, 4, 2, x.shape[1]))
    return tl.reshape(tl.permute(steps, (0, 2, 1, 3, 4)), x.shape)


@triton.jit
def locate_pairs(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
    scale_words: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where each pair of rows has its codes, and the `scale_words` that go with a chunk."""
    unit_words: tl.constexpr = UNIT_CODE_WORDS + 8 * scale_words
    panels, pair = tl.cdiv(n, PANEL_ROWS), tl.arange(0, n_tile // 2)
    unit = block * (n_tile // 16) + pair // 8
    panel = expert.to(tl.int64) * panels + tl.minimum(unit // PANEL_UNITS, panels - 1)
    start = weights + panel * tl.cdiv(k, CHUNK_K) * (PANEL_UNITS * unit_words)
    start += unit % PANEL_UNITS * unit_words
    return start + pair % 8 * 16, start + UNIT_CODE_WORDS + pair % 8 * scale_words


@triton.jit
def load_words(
    starts: tl.tuple,
    first_k: tl.tensor,
    k: tl.tensor,
    stage_k: tl.constexpr,
    scale_words: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A stage's codes and scales, each `[row pairs, chunks, words]`."""
    chunk = (tl.arange(0, stage_k // CHUNK_K) + first_k // CHUNK_K)[None, :, None]
    along, exists = chunk * (PANEL_UNITS * (UNIT_CODE_WORDS + 8 * scale_words)), chunk * CHUNK_K < k
    codes = starts[0][:, None, None] + (along + tl.arange(0, 16)[None, None, :])
    scales = starts[1][:, None, None] + (along + tl.arange(0, scale_words)[None, None, :])
    return tl.load(codes, mask=exists, other=0), tl.load(scales, mask=exists, other=0)


@triton.jit
def operands(
    codes: tl.tensor, steps: tl.tensor, x: tl.tensor, mma: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and x with its K in their order. `steps` has both rows' scales for each step."""
    # For mma.sync, Triton gives a thread four adjacent K of an operand that is decoded.
    w = _decode(codes, steps, x.dtype, mma == "sync")
    if mma == "sync":
        x = _in_fours(x)
    return w, x
