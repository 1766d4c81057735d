"""Exact decoding of packed MXFP4 to bfloat16."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import fragments

SCALE = tl.constexpr(0.5)
"""Decoded weights are twice their value."""
IN_REGISTERS = tl.constexpr(True)
SCALE_WORDS = tl.constexpr(1)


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
    return fragments.locate_pairs(weights, expert, block, n, k, n_tile, SCALE_WORDS)


@triton.jit
def load_stage(
    starts: tl.tuple, first_k: tl.tensor, k: tl.tensor, x: tl.tensor, mma: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A stage's weights, and x with its K in their order."""
    codes, words = fragments.load_words(starts, first_k, k, x.shape[0], SCALE_WORDS)
    blocks = tl.join(words, (words << 8) | (words >> 24)) & 0x7F807F80
    # Two steps share a scale.
    return fragments.operands(codes, tl.join(blocks, blocks), x, mma)
