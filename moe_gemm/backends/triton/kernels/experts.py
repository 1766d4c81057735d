"""FC1 and FC2. The grid suits the expected routing, and CTAs loop if there are more tiles."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.activations import activate_gated, activate_ungated
from moe_gemm.backends.triton.kernels.mainloop import (
    GROUP,
    load_biases,
    locate,
    locate_scales,
    multiply,
)
from moe_gemm.backends.triton.kernels.sort import read_tile


@triton.jit
def triton_fc1(
    weights: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    biased: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    slot_count: tl.tensor,
    tiles: tl.tensor,
    row_routes: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    top_k: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    cubic: tl.tensor,
    beta: tl.tensor,
    decoder: tl.constexpr,
    variant: tl.constexpr,
    n_tile: tl.constexpr,
    token_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
    granularity: tl.constexpr,
    x_granularity: tl.constexpr,
    gated: tl.constexpr,
    formula: tl.constexpr,
) -> None:
    """Writes a row of activations for each sorted row."""
    parts: tl.constexpr = 2 if gated else 1
    slots, blocks, stages = tl.load(slot_count), tl.cdiv(n, n_tile), tl.cdiv(k, stage_k)
    for work in tl.range(tl.program_id(0), slots * blocks, tl.num_programs(0), disable_licm=True):
        slot, block = locate(work, slots, blocks)
        expert, first_row, count = read_tile(tiles, slot)
        if count > 0:
            rows, is_row = first_row + tl.arange(0, token_tile), tl.arange(0, token_tile) < count
            tokens = tl.load(row_routes + rows, mask=is_row, other=0) // top_k
            w_rows = block * n_tile + tl.arange(0, n_tile)
            starts = decoder.locate_rows(weights, expert, block, n, k, n_tile, variant)
            w = starts, locate_scales(scales, expert, w_rows, n, k, parts, granularity)
            x_rows = x + tokens.to(tl.int64) * x_stride, x_scales + tokens, is_row
            values = multiply(
                decoder, variant, w, x_rows, k, 0, stages, stage_k, mma, granularity, x_granularity
            )
            values += load_biases(biases, biased, expert, w_rows, n)[:, None]
            if gated:
                values = activate_gated(values, limit, alpha, cubic, beta, formula)
            else:
                values = activate_ungated(values, alpha, cubic, formula)
            # Written so that Triton sees a multiple of 8, and stores whole vectors.
            width = n // (8 * parts) * 8
            channels = (block * (n_tile // parts) + tl.arange(0, n_tile // parts))[:, None]
            targets = out + rows.to(tl.int64)[None, :] * width + channels
            tl.store(targets, values.to(tl.bfloat16), mask=is_row[None, :] & (channels < width))


@triton.jit
def triton_fc2(
    weights: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    biased: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    slot_count: tl.tensor,
    tiles: tl.tensor,
    row_routes: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    route_weights: tl.tensor,
    weighted: tl.tensor,
    top_k: tl.tensor,
    decoder: tl.constexpr,
    variant: tl.constexpr,
    n_tile: tl.constexpr,
    token_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
    granularity: tl.constexpr,
    x_granularity: tl.constexpr,
    ordered: tl.constexpr,
) -> None:
    """Adds each weighted row to its token's, or stores it by route for an ordered sum."""
    slots, blocks, stages = tl.load(slot_count), tl.cdiv(n, n_tile), tl.cdiv(k, stage_k)
    for work in tl.range(tl.program_id(0), slots * blocks, tl.num_programs(0), disable_licm=True):
        slot, block = locate(work, slots, blocks)
        expert, first_row, count = read_tile(tiles, slot)
        if count > 0:
            rows, is_row = first_row + tl.arange(0, token_tile), tl.arange(0, token_tile) < count
            columns, wide_rows = block * n_tile + tl.arange(0, n_tile), rows.to(tl.int64)
            starts = decoder.locate_rows(weights, expert, block, n, k, n_tile, variant)
            w = starts, locate_scales(scales, expert, columns, n, k, 1, granularity)
            x_rows = x + wide_rows * k, x_scales + wide_rows * tl.cdiv(k, GROUP), is_row
            values = multiply(
                decoder, variant, w, x_rows, k, 0, stages, stage_k, mma, granularity, x_granularity
            )
            values += load_biases(biases, biased, expert, columns, n)[:, None]
            routes = tl.load(row_routes + rows, mask=is_row, other=0)
            values *= tl.load(route_weights + routes, mask=is_row & (weighted != 0), other=1.0)[
                None, :
            ]
            out_rows = routes if ordered else routes // top_k
            targets = out + out_rows.to(tl.int64)[None, :] * n + columns[:, None]
            inside = is_row[None, :] & (columns < n)[:, None]
            if ordered:
                tl.store(targets, values.to(out.dtype.element_ty), mask=inside)
            else:
                tl.atomic_add(targets, values.to(out.dtype.element_ty), mask=inside, sem="relaxed")
