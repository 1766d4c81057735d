"""One tile of a GEMM. Weights are the MMA's M side, so that a tile can have few tokens."""

import triton
import triton.language as tl

from moe_gemm.formats import geometry

PANEL_ROWS = tl.constexpr(geometry.PANEL_ROWS)
GROUP = tl.constexpr(geometry.FP8_CHUNK_K)
"""The rows and the K under one block scale."""
TILE_GROUP = tl.constexpr(8)


@triton.jit
def locate(work: tl.tensor, tiles: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A work item's token tile and block of weight rows. Neighbours share both in L2."""
    first = work // (TILE_GROUP * blocks) * TILE_GROUP
    within, size = work - first * blocks, tl.minimum(tiles - first, TILE_GROUP)
    return first + within % size, within // size


@triton.jit
def locate_scales(
    scales: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    parts: tl.constexpr,
    granularity: tl.constexpr,
) -> tl.tensor:
    """Each packed row's first scale. An expert's `parts` matrices alternate in runs of 8 rows."""
    offset = expert.to(tl.int64) * parts + rows // 8 % parts
    row = tl.minimum(rows // (8 * parts) * 8 + rows % 8, n // parts - 1)
    if granularity == "channel":
        offset = offset * (n // parts) + row
    elif granularity == "block":
        offset = (offset * tl.cdiv(n // parts, GROUP) + row // GROUP) * tl.cdiv(k, GROUP)
    return scales + offset


@triton.jit
def multiply(
    decoder: tl.constexpr,
    variant: tl.constexpr,
    weight_rows: tl.tuple,
    token_rows: tl.tuple,
    k: tl.tensor,
    first_stage: tl.tensor,
    end_stage: tl.tensor,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
    granularity: tl.constexpr,
    x_granularity: tl.constexpr,
) -> tl.tensor:
    """`[weight rows, tokens]` scaled sums. Those beyond the matrix must not be stored.

    Both operands come as the addresses of each row's first values and first scale; the tokens
    also with whether each exists. An operand with no granularity has no scales.
    """
    starts, scales = weight_rows
    x_rows, x_scales, is_row = token_rows
    sums = tl.zeros((scales.shape[0], x_rows.shape[0]), tl.float32)
    for stage in range(first_stage, end_stage):
        along, group = stage * stage_k + tl.arange(0, stage_k), stage * stage_k // GROUP
        in_x = is_row[None, :] & (along < k)[:, None]
        x = tl.load(x_rows[None, :] + along[:, None], mask=in_x, other=0.0)
        w, x = decoder.load_stage(starts, stage * stage_k, k, x, mma, variant)
        if granularity == "block" or x_granularity is not None:
            part = tl.dot(w, x)
            if granularity == "block":
                part *= tl.load(scales + group)[:, None]
            if x_granularity is not None:
                # Before the sum: FP8 tensor cores keep too few bits for a long one.
                at = x_scales + group if x_granularity == "group" else x_scales
                part *= tl.load(at, mask=is_row, other=0.0)[None, :]
            sums += part
        else:
            sums = tl.dot(w, x, sums)
            if decoder.IN_REGISTERS and mma == "wgmma":
                # A use of the sums makes Triton wait for them here. Otherwise ptxas decodes the
                # next stage into registers that a wgmma is still reading.
                text: tl.constexpr = "mov.b32 $0, $1;"
                sums = tl.inline_asm_elementwise(text, "=f,f", [sums], tl.float32, True, 1)
    sums *= decoder.SCALE
    if granularity == "tensor" or granularity == "channel":
        sums *= tl.load(scales)[:, None]
    return sums


@triton.jit
def load_biases(
    biases: tl.tensor, biased: tl.tensor, expert: tl.tensor, rows: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """The biases of some weight rows, or zeros."""
    start = expert.to(tl.int64) * tl.cdiv(n, PANEL_ROWS) * PANEL_ROWS
    return tl.load(biases + start + rows, mask=(rows < n) & (biased != 0), other=0.0).to(tl.float32)
