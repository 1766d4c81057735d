"""Exact decoding of row-major FP8 to 16 bits. It needs no FP8 hardware."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import decode_plain

SCALE = tl.constexpr(256.0)
"""Decoded weights are this many times too small."""
IN_REGISTERS = tl.constexpr(True)

locate_rows = decode_plain.locate_rows


@triton.jit
def load_stage(
    starts: tl.tuple,
    first_k: tl.tensor,
    k: tl.tensor,
    x: tl.tensor,
    mma: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A stage's weights, and x as it is."""
    codes, x = decode_plain.load_stage(starts, first_k, k, x, mma, variant)
    # As float16's sign and the seven bits below its top exponent bit, subnormals included.
    bits = (codes.to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(x.dtype), x
