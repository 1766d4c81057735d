"""Exact decoding of packed NVFP4."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import fragments
from moe_gemm.formats import geometry

SCALE = tl.constexpr(256.0)
"""Decoded weights are this many times too small."""
IN_REGISTERS = tl.constexpr(True)
UNIT_WORDS = tl.constexpr(geometry.UNIT_BYTES // 4)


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
    """Where the codes and the scales of each pair of rows start."""
    units, pair = fragments.locate_units(weights, expert, block, n, k, n_tile, UNIT_WORDS)
    return units + pair * 16, units + fragments.UNIT_CODE_WORDS + pair * 2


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
    codes = fragments.load_section(starts[0], first_k, k, x.shape[0], UNIT_WORDS, 16)
    words = fragments.load_section(starts[1], first_k, k, x.shape[0], UNIT_WORDS, 2)
    steps = tl.join(words, (words << 8) | (words >> 24)) & 0x0FF00FF0
    # The scales are then times 2^118 in bfloat16, and times 2^6 in float16.
    steps = steps | 0x70007000 if x.dtype == tl.bfloat16 else steps << 3
    return fragments.e2m1_operands(codes, steps, x, mma)
