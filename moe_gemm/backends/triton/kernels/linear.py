"""A GEMM with one matrix, whose K may be split among CTAs."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.mainloop import load_biases, locate, locate_scales, multiply


@triton.jit
def triton_linear(
    weights: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    biased: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    split_stages: tl.tensor,
    decoder: tl.constexpr,
    variant: tl.constexpr,
    n_tile: tl.constexpr,
    token_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
    granularity: tl.constexpr,
    x_granularity: tl.constexpr,
) -> None:
    """A CTA takes one tile of one split. The first split has the bias."""
    tiles, blocks = tl.cdiv(tokens, token_tile), tl.cdiv(n, n_tile)
    split = tl.program_id(0) // (tiles * blocks)
    tile, block = locate(tl.program_id(0) % (tiles * blocks), tiles, blocks)
    rows = (tile * token_tile + tl.arange(0, token_tile)).to(tl.int64)
    is_row, expert = rows < tokens, tl.zeros((), tl.int32)
    first = split * split_stages
    end = tl.minimum(first + split_stages, tl.cdiv(k, stage_k))
    starts = decoder.locate_rows(weights, expert, block, n, k, n_tile, variant)
    columns = block * n_tile + tl.arange(0, n_tile)
    w = starts, locate_scales(scales, expert, columns, n, k, 1, granularity)
    x_rows = x + rows * x_stride, x_scales + rows, is_row
    values = multiply(
        decoder, variant, w, x_rows, k, first, end, stage_k, mma, granularity, x_granularity
    )
    values += load_biases(biases, tl.where(split == 0, biased, 0), expert, columns, n)[:, None]
    targets = out + (split.to(tl.int64) * tokens + rows)[None, :] * n + columns[:, None]
    inside = is_row[None, :] & (columns < n)[:, None]
    tl.store(targets, values.to(out.dtype.element_ty), mask=inside)
