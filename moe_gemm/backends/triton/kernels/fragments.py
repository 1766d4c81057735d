"""What the decoders of packed units share. docs/internals/hopper.md describes the layout.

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
def multiply_add(pairs: tl.tensor, factors: tl.tensor, addends: tl.tensor) -> tl.tensor:
    """A fused multiply-add on words that each hold two bfloat16."""
    operands = pairs, tl.cast(factors, tl.uint32), tl.cast(addends, tl.uint32)
    text: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(text, "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def _e2m1_pair(
    bits: tl.tensor, scales: tl.tensor, half: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A word of two weights, from codes at mask 0x81C0 of each half."""
    codes = bits & 0x81C081C0
    if dtype == tl.float16:
        # Times nine leaves the sign in place and copies the magnitude three bits up.
        codes = (codes * 9) & 0x8E008E00
    text: tl.constexpr = _scaling_ptx(half, dtype == tl.bfloat16)
    return tl.inline_asm_elementwise(text, "=r,r,r", [codes, scales], tl.uint32, True, 1)


@triton.jit
def e2m1_operands(
    codes: tl.tensor, steps: tl.tensor, x: tl.tensor, mma: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Decodes `[row pairs, chunks, 16]` words. `steps` has both rows' scales for each step."""
    words = tl.reshape(codes, (codes.shape[0], codes.shape[1], 4, 4))
    scales = tl.reshape(steps, (codes.shape[0], codes.shape[1], 1, 4))
    # The fourth pair has the bits that are left over; one multiplication moves all four home.
    scattered = ((words >> 8) & 0x006C006C) * 0x421
    first_row = tl.join(
        _e2m1_pair(words, scales, "low", x.dtype), _e2m1_pair(words << 6, scales, "low", x.dtype)
    )
    second_row = tl.join(
        _e2m1_pair(words << 3, scales, "high", x.dtype),
        _e2m1_pair(scattered, scales, "high", x.dtype),
    )
    return in_order(tl.join(first_row, second_row), x, mma)


@triton.jit
def in_order(words: tl.tensor, x: tl.tensor, mma: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns `[rows, K]` weights, and x with its K in their order.

    A word holds two decoded weights. Their axes are the row pair, the chunk, the lane of the quad,
    the step, the K half and the row half.
    """
    pairs: tl.constexpr = words.shape[0]
    chunks: tl.constexpr = words.shape[1]
    halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(x.dtype, bitcast=True)
    values = tl.reshape(halves, (pairs // 8, 8, chunks, 4, 4, 2, 2, 2))
    if mma == "sync":
        # For mma.sync, Triton gives a thread four adjacent K of an operand that is decoded.
        values = tl.permute(values, (0, 6, 1, 2, 4, 3, 5, 7))
        steps = tl.reshape(x, (x.shape[0] // 16, 2, 4, 2, x.shape[1]))
        x = tl.reshape(tl.permute(steps, (0, 2, 1, 3, 4)), x.shape)
    else:
        values = tl.permute(values, (0, 6, 1, 2, 4, 5, 3, 7))
    return tl.reshape(values, (2 * pairs, 64 * chunks)), x


@triton.jit
def locate_units(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
    unit_words: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each pair of rows, where its unit's first chunk starts, and its place in that unit."""
    panels, pair = tl.cdiv(n, PANEL_ROWS), tl.arange(0, n_tile // 2)
    unit = block * (n_tile // 16) + pair // 8
    panel = expert.to(tl.int64) * panels + tl.minimum(unit // PANEL_UNITS, panels - 1)
    start = weights + panel * tl.cdiv(k, CHUNK_K) * (PANEL_UNITS * unit_words)
    return start + unit % PANEL_UNITS * unit_words, pair % 8


@triton.jit
def load_section(
    starts: tl.tensor,
    first_k: tl.tensor,
    k: tl.tensor,
    stage_k: tl.constexpr,
    unit_words: tl.constexpr,
    words: tl.constexpr,
) -> tl.tensor:
    """`[row pairs, chunks, words]` of a stage, from where each pair's lie in the first chunk."""
    chunk = (tl.arange(0, stage_k // CHUNK_K) + first_k // CHUNK_K)[None, :, None]
    along = chunk * (PANEL_UNITS * unit_words) + tl.arange(0, words)[None, None, :]
    return tl.load(starts[:, None, None] + along, mask=chunk * CHUNK_K < k, other=0)


@triton.jit
def load_halves(
    starts: tl.tensor,
    first_k: tl.tensor,
    k: tl.tensor,
    stage_k: tl.constexpr,
    unit_words: tl.constexpr,
) -> tl.tensor:
    """A section with 16 bits for each pair. Only loads of whole words are pipelined."""
    words = load_section(starts, first_k, k, stage_k, unit_words, 1)
    return words >> (tl.arange(0, words.shape[0]) % 2 * 16)[:, None, None] & 0xFFFF
