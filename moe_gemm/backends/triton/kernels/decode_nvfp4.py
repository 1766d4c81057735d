"""Exact decoding of packed NVFP4."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import fragments

SCALE = tl.constexpr(256.0)
"""Decoded weights are this many times too small."""
IN_REGISTERS = tl.constexpr(True)
SCALE_WORDS = tl.constexpr(2)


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
    steps = tl.join(words, (words << 8) | (words >> 24)) & 0x0FF00FF0
    # The scales are then times 2^118 in bfloat16, and times 2^6 in float16.
    steps = steps | 0x70007000 if x.dtype == tl.bfloat16 else steps << 3
    return fragments.operands(codes, steps, x, mma)
