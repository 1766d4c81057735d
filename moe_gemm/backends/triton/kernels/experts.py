"""FC1 and FC2. The grid suits the expected routing, and CTAs loop if there are more tiles."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.activations import activate_gated, activate_ungated
from moe_gemm.backends.triton.kernels.mainloop import load_biases, locate, multiply
from moe_gemm.backends.triton.kernels.sort import read_tile


@triton.jit
def triton_fc1(
    weights: tl.tensor,
    global_scales: tl.tensor,
    biases: tl.tensor,
    biased: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    slot_count: tl.tensor,
    tiles: tl.tensor,
    row_routes: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    top_k: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    cubic: tl.tensor,
    beta: tl.tensor,
    decoder: tl.constexpr,
    n_tile: tl.constexpr,
    token_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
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
            x_rows = x + tokens.to(tl.int64) * x_stride
            starts = decoder.locate_rows(weights, expert, block, n, k, n_tile)
            sums = multiply(decoder, starts, k, x_rows, is_row, 0, stages, n_tile, stage_k, mma)
            w_rows = block * n_tile + tl.arange(0, n_tile)
            scales = tl.load(global_scales + expert * parts + w_rows // 8 % parts)
            values = (
                sums * scales[:, None] + load_biases(biases, biased, expert, w_rows, n)[:, None]
            )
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
    global_scales: tl.tensor,
    biases: tl.tensor,
    biased: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    slot_count: tl.tensor,
    tiles: tl.tensor,
    row_routes: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    route_weights: tl.tensor,
    top_k: tl.tensor,
    decoder: tl.constexpr,
    n_tile: tl.constexpr,
    token_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
    ordered: tl.constexpr,
) -> None:
    """Adds each weighted row to its token's, or stores it by route for an ordered sum."""
    slots, blocks, stages = tl.load(slot_count), tl.cdiv(n, n_tile), tl.cdiv(k, stage_k)
    for work in tl.range(tl.program_id(0), slots * blocks, tl.num_programs(0), disable_licm=True):
        slot, block = locate(work, slots, blocks)
        expert, first_row, count = read_tile(tiles, slot)
        if count > 0:
            rows, is_row = first_row + tl.arange(0, token_tile), tl.arange(0, token_tile) < count
            x_rows = x + rows.to(tl.int64) * k
            starts = decoder.locate_rows(weights, expert, block, n, k, n_tile)
            sums = multiply(decoder, starts, k, x_rows, is_row, 0, stages, n_tile, stage_k, mma)
            columns = block * n_tile + tl.arange(0, n_tile)
            values = sums * tl.load(global_scales + expert)
            values += load_biases(biases, biased, expert, columns, n)[:, None]
            routes = tl.load(row_routes + rows, mask=is_row, other=0)
            values *= tl.load(route_weights + routes, mask=is_row, other=0.0)[None, :]
            out_rows = routes if ordered else routes // top_k
            targets = out + out_rows.to(tl.int64)[None, :] * n + columns[:, None]
            inside = is_row[None, :] & (columns < n)[:, None]
            if ordered:
                tl.store(targets, values.to(out.dtype.element_ty), mask=inside)
            else:
                tl.atomic_add(targets, values.to(out.dtype.element_ty), mask=inside, sem="relaxed")
