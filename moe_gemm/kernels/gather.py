"""FC1's token loader: gathers rows of x into K-major tiles with the 128-byte swizzle."""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moe_gemm.kernels import ptx
from moe_gemm.kernels.ring import Ring, first_cursor
from moe_gemm.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.kernels.specs import (
    CHUNK_ROW_BYTES,
    GATHER_BATCH,
    GATHER_THREADS,
    GROUP_BYTES,
    ROW_GROUP,
    Fc1Args,
    GemmArgs,
    gather_table_bytes,
)

PIECE_BYTES = 16
PIECES = CHUNK_ROW_BYTES // PIECE_BYTES


def row_and_piece() -> tuple[Int32, Int32]:
    """A thread copies one 16-byte piece of the same row of every row group."""
    thread = cute.arch.thread_idx()[0]
    return (thread & (GATHER_THREADS - 1)) >> 3, thread & (PIECES - 1)


def list_tokens(args: GemmArgs, work: Work, tokens: Int32, token_tile: int) -> None:
    """Writes the token of this thread's row in each group. Padding repeats the last token."""
    row, piece = row_and_piece()
    groups = [piece + first for first in range(0, token_tile // ROW_GROUP, PIECES)]
    rows = [cutlass.min(group * ROW_GROUP + row, work.rows - 1) for group in groups]
    values = [ptx.load(args.row_tokens + Int64(work.first_row + r) * 4)[0] for r in rows]
    for group, token in zip(groups, values, strict=True):
        ptx.store_if(group < token_tile // ROW_GROUP, tokens + group * 4, token)
    cute.arch.sync_warp()


def copy_batch(
    fc1: Fc1Args,
    tokens: list[Int32],
    rows_left: Int32,
    target: Int32,
    first_chunk: Int32,
    token_tile: int,
    stage_chunks: int,
) -> None:
    """Starts a stage's copies for a few row groups. Pieces beyond the end of a row are zeros."""
    offset = first_chunk * CHUNK_ROW_BYTES + row_and_piece()[1] * PIECE_BYTES
    sources = [ptx.row_address(fc1.x + Int64(offset), t, fc1.x_stride_bytes) for t in tokens]
    for chunk in range(stage_chunks):
        for group, source in enumerate(sources):
            ptx.copy_piece_if(
                group * ROW_GROUP < rows_left,
                target + (chunk * token_tile * CHUNK_ROW_BYTES + group * GROUP_BYTES),
                source + chunk * CHUNK_ROW_BYTES,
                offset + chunk * CHUNK_ROW_BYTES >= fc1.x_row_bytes,
            )


@cute.jit
def gather_tokens(
    args: GemmArgs,
    fc1: Fc1Args,
    queue: Ring,
    stages: Ring,
    table: Int32,
    token_tile: Constexpr[int],
    stage_chunks: Constexpr[int],
) -> None:
    """The role of `GATHER_THREADS` threads. Tokens lie at the start of each stage.

    The token numbers wait in shared memory. In registers they would leave room for one address
    only, and each copy would stall until the one before had read it.
    """
    row, piece = row_and_piece()
    tokens = table + row * (gather_table_bytes(token_tile) // ROW_GROUP)
    swizzled = row * CHUNK_ROW_BYTES + (piece ^ row) * PIECE_BYTES
    batch = min(GATHER_BATCH, token_tile // ROW_GROUP)
    place, cursor = first_cursor(), first_cursor()
    work = receive_work(queue, place)
    while work.rows > 0:
        list_tokens(args, work, tokens, token_tile)
        for chunk in cutlass.range(0, args.k_chunks, stage_chunks, unroll=1):
            stages.acquire(cursor)
            for first in cutlass.range(0, work.rows, batch * ROW_GROUP, unroll=1):
                copy_batch(
                    fc1,
                    ptx.load(tokens + first // ROW_GROUP * 4, batch),
                    work.rows - first,
                    stages.slot(cursor) + swizzled + first * CHUNK_ROW_BYTES,
                    chunk,
                    token_tile,
                    stage_chunks,
                )
            stages.full.arrive_after_copies(cursor)
            cursor = stages.after(cursor)
        work, place = next_work(queue, place)
    ptx.asm("cp.async.wait_all;")
