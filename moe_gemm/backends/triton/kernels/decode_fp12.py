"""Exact decoding of packed FP12 to bfloat16."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import fragments
from moe_gemm.formats import geometry

SCALE = tl.constexpr(1.0)
IN_REGISTERS = tl.constexpr(True)
UNIT_WORDS = tl.constexpr(geometry.FP12_UNIT_BYTES // 4)


@triton.jit
def locate_rows(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the first section and the exponents of each pair of rows start."""
    units, pair = fragments.locate_units(weights, expert, block, n, k, n_tile, UNIT_WORDS)
    return units + pair * 16, units + 3 * fragments.UNIT_CODE_WORDS + pair // 2


@triton.jit
def _decode_row(
    low: tl.tensor, high: tl.tensor, exponents: tl.tensor, permutation: tl.constexpr
) -> tl.tensor:
    pairs = tl.inline_asm_elementwise(permutation, "=r,r,r", [low, high], tl.uint32, True, 1)
    return fragments.multiply_add(pairs, exponents[:, :, :, None, None] * 0x00800080, 0)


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
    later, last = starts[0] + fragments.UNIT_CODE_WORDS, starts[0] + 2 * fragments.UNIT_CODE_WORDS
    both = tl.join(
        fragments.load_section(starts[0], first_k, k, x.shape[0], UNIT_WORDS, 16),
        fragments.load_section(later, first_k, k, x.shape[0], UNIT_WORDS, 16),
    )
    words = fragments.load_section(last, first_k, k, x.shape[0], UNIT_WORDS, 16)
    exponents = fragments.load_halves(starts[1], first_k, k, x.shape[0], UNIT_WORDS)
    pairs: tl.constexpr = words.shape[0]
    chunks: tl.constexpr = words.shape[1]
    # Both become row pair, chunk, lane of the quad, step, K half.
    low = tl.permute(tl.reshape(both, (pairs, chunks, 4, 4, 2)), (0, 1, 2, 4, 3))
    low = tl.reshape(low, (pairs, chunks, 4, 4, 2))
    high = tl.reshape(tl.join(words, (words << 4) | (words >> 28)) & 0x87878787, low.shape)
    rows = tl.join(
        _decode_row(low, high, exponents & 0xFF, "prmt.b32 $0, $1, $2, 0x5140;"),
        _decode_row(low, high, exponents >> 8, "prmt.b32 $0, $1, $2, 0x7362;"),
    )
    return fragments.in_order(rows, x, mma)
