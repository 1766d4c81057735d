"""One tile of a GEMM. Weights are the MMA's M side, so that a tile can have few tokens."""

import triton
import triton.language as tl

from moe_gemm.formats import geometry

PANEL_ROWS = tl.constexpr(geometry.PANEL_ROWS)
TILE_GROUP = tl.constexpr(8)


@triton.jit
def locate(work: tl.tensor, tiles: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A work item's token tile and block of weight rows. Neighbours share both in L2."""
    first = work // (TILE_GROUP * blocks) * TILE_GROUP
    within, size = work - first * blocks, tl.minimum(tiles - first, TILE_GROUP)
    return first + within % size, within // size


@triton.jit
def multiply(
    decoder: tl.constexpr,
    starts: tl.tuple,
    k: tl.tensor,
    x_rows: tl.tensor,
    is_row: tl.tensor,
    first_stage: tl.tensor,
    end_stage: tl.tensor,
    n_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
) -> tl.tensor:
    """`[n_tile, tokens]` sums. Beyond the matrix they repeat rows, and must not be stored."""
    sums = tl.zeros((n_tile, x_rows.shape[0]), tl.float32)
    for stage in range(first_stage, end_stage):
        along = stage * stage_k + tl.arange(0, stage_k)
        in_x = is_row[None, :] & (along < k)[:, None]
        x = tl.load(x_rows[None, :] + along[:, None], mask=in_x, other=0.0)
        w, x = decoder.load_stage(starts, stage * stage_k, k, x, mma)
        sums = tl.dot(w, x, sums)
        if decoder.IN_REGISTERS and mma == "wgmma":
            # A use of the sums makes Triton wait for them here. Otherwise ptxas decodes the next
            # stage into registers that a wgmma is still reading.
            sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums * decoder.SCALE


@triton.jit
def load_biases(
    biases: tl.tensor, biased: tl.tensor, expert: tl.tensor, rows: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """The biases of some weight rows, or zeros."""
    start = expert.to(tl.int64) * tl.cdiv(n, PANEL_ROWS) * PANEL_ROWS
    return tl.load(biases + start + rows, mask=(rows < n) & (biased != 0), other=0.0).to(tl.float32)
