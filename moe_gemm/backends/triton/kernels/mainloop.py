"""One tile of a GEMM. Weights are the MMA's M side, so that a tile can have few tokens."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.decode import DECODE_SCALE, decode, in_fours

CHUNK_K = tl.constexpr(64)
PANEL_ROWS = tl.constexpr(128)
PANEL_UNITS = tl.constexpr(8)
UNIT_CODE_WORDS = tl.constexpr(128)
UNIT_WORDS = tl.constexpr(144)
CHUNK_WORDS = tl.constexpr(8 * 144)
TILE_GROUP = tl.constexpr(8)


@triton.jit
def locate(work: tl.tensor, tiles: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A work item's token tile and block of weight rows. Neighbours share both in L2."""
    first = work // (TILE_GROUP * blocks) * TILE_GROUP
    within, size = work - first * blocks, tl.minimum(tiles - first, TILE_GROUP)
    return first + within % size, within // size


@triton.jit
def _packed_rows(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    n_tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the codes and the scales of each pair of rows start."""
    panels, pair = tl.cdiv(n, PANEL_ROWS), tl.arange(0, n_tile // 2)
    unit = block * (n_tile // 16) + pair // 8
    panel = expert.to(tl.int64) * panels + tl.minimum(unit // PANEL_UNITS, panels - 1)
    start = weights + panel * tl.cdiv(k, CHUNK_K) * CHUNK_WORDS + unit % PANEL_UNITS * UNIT_WORDS
    return start + pair % 8 * 16, start + UNIT_CODE_WORDS + pair % 8 * 2


@triton.jit
def _load_chunks(
    starts: tl.tensor, first_k: tl.tensor, k: tl.tensor, stage_k: tl.constexpr, words: tl.constexpr
) -> tl.tensor:
    chunk = (tl.arange(0, stage_k // CHUNK_K) + first_k // CHUNK_K)[None, :, None]
    along = chunk * CHUNK_WORDS + tl.arange(0, words)[None, None, :]
    return tl.load(starts[:, None, None] + along, mask=chunk * CHUNK_K < k, other=0)


@triton.jit
def multiply(
    weights: tl.tensor,
    expert: tl.tensor,
    block: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_rows: tl.tensor,
    is_row: tl.tensor,
    first_stage: tl.tensor,
    end_stage: tl.tensor,
    n_tile: tl.constexpr,
    stage_k: tl.constexpr,
    mma: tl.constexpr,
) -> tl.tensor:
    """`[n_tile, tokens]` sums. Beyond `n` they repeat other rows, and must not be stored."""
    packed: tl.constexpr = weights.dtype.element_ty == tl.uint32
    if packed:
        codes, scales = _packed_rows(weights, expert, block, n, k, n_tile)
    else:
        row = tl.minimum(block * n_tile + tl.arange(0, n_tile), n - 1)
        w_rows = weights + (expert.to(tl.int64) * n + row) * k
    sums = tl.zeros((n_tile, x_rows.shape[0]), tl.float32)
    for stage in range(first_stage, end_stage):
        along = stage * stage_k + tl.arange(0, stage_k)
        in_x = is_row[None, :] & (along < k)[:, None]
        x = tl.load(x_rows[None, :] + along[:, None], mask=in_x, other=0.0)
        if packed:
            code_words = _load_chunks(codes, stage * stage_k, k, stage_k, 16)
            scale_words = _load_chunks(scales, stage * stage_k, k, stage_k, 2)
            # For mma.sync, Triton gives a thread four adjacent K of an operand that is decoded.
            w = decode(code_words, scale_words, x.dtype, mma == "sync")
            if mma == "sync":
                x = in_fours(x)
        else:
            w = tl.load(w_rows[:, None] + along[None, :], mask=(along < k)[None, :], other=0.0)
        sums = tl.dot(w, x, sums)
        if packed and mma == "wgmma":
            # A use of the sums makes Triton wait for them here. Otherwise ptxas decodes the next
            # stage into registers that a wgmma is still reading.
            sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums * DECODE_SCALE if packed else sums


@triton.jit
def load_biases(
    biases: tl.tensor, biased: tl.tensor, expert: tl.tensor, rows: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Of some weight rows, or zeros."""
    start = expert.to(tl.int64) * tl.cdiv(n, PANEL_ROWS) * PANEL_ROWS
    return tl.load(biases + start + rows, mask=(rows < n) & (biased != 0), other=0.0).to(tl.float32)
