"""Turns tickets from a shared counter into tiles of work, and passes them to the other warps."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring
from moe_gemm.backends.cutedsl.kernels.specs import GemmArgs
from moe_gemm.formats.geometry import ROW_GROUP, TILE_ENTRY_BYTES

TILES_PER_BAND = 4
"""Consecutive tickets take a band of an expert's token tiles, so they share weights in L2."""


class Work(NamedTuple):
    """A token tile times a block of weight rows. No rows means that the work has run out.

    Where two CTAs share a tile, each has a `part` of its rows. One with nothing to do repeats the
    other's, and has no `stored_rows`. Where K is split, `part` is a packed `split_k.Split`.
    """

    rows: Int32
    first_row: Int32
    expert: Int32
    block: Int32
    tile: Int32
    expert_tiles: Int32
    part: Int32
    stored_rows: Int32

    @property
    def padded_rows(self) -> Int32:
        """The rows that the tile owns in FC1's output."""
        return (self.rows + ROW_GROUP - 1) & -ROW_GROUP


def divide(numerator: Int32, denominator: Int32 | int) -> tuple[Int32, Int32]:
    """Quotient and remainder of non-negative values, with no fix-up for signs."""
    quotient = Int32(Uint32(numerator) // Uint32(denominator))
    return quotient, numerator - quotient * denominator


@cute.jit
def find_in_slab(
    args: GemmArgs,
    ticket: Int32,
    blocks: Int32,
    token_tile: Constexpr[int],
    band_tiles: Constexpr[int] = TILES_PER_BAND,
) -> Work:
    """Counts from the start of a slab. An expert's rows are shared evenly among its tiles."""
    tile, block = divide(ticket, blocks)
    # Both loads go out together; an entry beyond the count is garbage, and is not used.
    entry = args.tiles + Int64(cutlass.min(tile, args.max_tiles - 1)) * TILE_ENTRY_BYTES
    expert, first_row, rows, first_tile = ptx.load(entry, 4)
    tiles = Int32(1)
    if tile >= ptx.load(args.counters + specs.TILE_COUNT)[0]:
        rows = Int32(0)
    if rows > token_tile:
        tiles = divide(rows + token_tile - 1, token_tile)[0]
        band = (tile - first_tile) & -band_tiles
        block, index = divide(
            ticket - (first_tile + band) * blocks, cutlass.min(tiles - band, band_tiles)
        )
        index += band
        groups, larger_tiles = divide(divide(rows + ROW_GROUP - 1, ROW_GROUP)[0], tiles)
        start = (index * groups + cutlass.min(index, larger_tiles)) * ROW_GROUP
        rows = cutlass.min((groups + Int32(index < larger_tiles)) * ROW_GROUP, rows - start)
        first_row += start
        tile = first_tile + index
    return Work(rows, first_row, expert, block, tile, tiles, tile, rows)


@cute.jit
def find_work(
    args: GemmArgs,
    ticket: Int32,
    blocks: Int32,
    token_tile: Constexpr[int],
    band_tiles: Constexpr[int] = TILES_PER_BAND,
) -> Work:
    """The work that a ticket stands for. `band_tiles` is a power of two."""
    first_block = Int32(0)
    if args.slab_blocks < blocks:
        slab_tickets = ptx.load(args.counters + specs.TILE_COUNT)[0] * args.slab_blocks
        slab = divide(ticket, cutlass.max(slab_tickets, 1))[0]
        slab = cutlass.min(slab, divide(blocks - 1, args.slab_blocks)[0])
        ticket -= slab * slab_tickets
        first_block = slab * args.slab_blocks
        blocks = cutlass.min(blocks - first_block, args.slab_blocks)
    work = find_in_slab(args, ticket, blocks, token_tile, band_tiles)
    return work._replace(block=first_block + work.block)


@cute.jit
def at_fitting_width(
    run: Constexpr[Callable[[PipelineState, int], PipelineState]],
    state: PipelineState,
    rows: Int32,
    widths: Constexpr[tuple[int, ...]],
) -> PipelineState:
    """Bisects to `run(state, width)` for the narrowest of `widths` that holds the rows."""
    if const_expr(len(widths) == 1):
        state = run(state, widths[0])
    else:
        narrow, wide = widths[: len(widths) // 2], widths[len(widths) // 2 :]
        if rows <= narrow[-1]:
            state = at_fitting_width(run, state, rows, narrow)
        else:
            state = at_fitting_width(run, state, rows, wide)
    return state


def send_work(queue: Ring, state: PipelineState, work: Work) -> None:
    """One thread queues the work for the other warps."""
    queue.acquire(state)
    ptx.store(queue.slot(state), *work[:4])
    ptx.store(queue.slot(state) + 16, *work[4:])
    queue.full.arrive(state)


def receive_work(queue: Ring, state: PipelineState) -> Work:
    """A whole warp waits for its work, and then owes `queue.empty` one arrival."""
    queue.full.wait(state)
    rows, *rest = ptx.load(queue.slot(state), 4) + ptx.load(queue.slot(state) + 16, 4)
    # Branches on a value known to be uniform leave the loops below them in uniform registers.
    return Work(Int32(cute.arch.make_warp_uniform(rows)), *rest)


def next_work(queue: Ring, state: PipelineState) -> tuple[Work, PipelineState]:
    """Hands the warp's current work back and waits for its next."""
    queue.empty.arrive_for_warp(state)
    state = queue.after(state)
    return receive_work(queue, state), state
