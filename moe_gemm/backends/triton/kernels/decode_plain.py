"""Row-major weights of x's own type, which need no decoding."""

import triton
import triton.language as tl

SCALE = tl.constexpr(1.0)
IN_REGISTERS = tl.constexpr(False)


@triton.jit
def locate_rows(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
    variant: tl.constexpr,
) -> tuple[tl.tensor]:
    """Where each row starts."""
    row = tl.minimum(block * n_tile + tl.arange(0, n_tile), n - 1)
    return (weights + (expert.to(tl.int64) * n + row) * k,)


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
    along = first_k + tl.arange(0, x.shape[0])
    return tl.load(starts[0][:, None] + along[None, :], mask=(along < k)[None, :], other=0.0), x
