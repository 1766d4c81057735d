"""FC1's token loader: gathers rows of x into K-major tiles with the 128-byte swizzle."""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moe_gemm.kernels import ptx
from moe_gemm.kernels.ring import Cursor, Ring, first_cursor
from moe_gemm.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.kernels.specs import CHUNK_ROW_BYTES, GATHER_THREADS, ROW_GROUP, Fc1Args, GemmArgs

PIECE_BYTES = 16
PIECES = CHUNK_ROW_BYTES // PIECE_BYTES


@cute.jit
def gather_tile(
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    stages: Ring,
    cursor: Cursor,
    token_tile: Constexpr[int],
    stage_chunks: Constexpr[int],
) -> Cursor:
    """Each thread copies one 16-byte column of one row in every group of rows."""
    thread = cute.arch.thread_idx()[0] & (GATHER_THREADS - 1)
    row, piece = thread // PIECES, thread % PIECES
    # Padding rows repeat the last token, so whole groups are copied or skipped.
    tokens = [
        ptx.load(
            args.row_tokens + Int64(work.first_row + cutlass.min(first + row, work.rows - 1)) * 4
        )[0]
        for first in range(0, token_tile, ROW_GROUP)
    ]
    swizzled = row * CHUNK_ROW_BYTES + (piece ^ row) * PIECE_BYTES
    for first_chunk in cutlass.range(0, args.k_chunks, stage_chunks, unroll=1):
        stages.acquire(cursor)
        for chunk in cutlass.range_constexpr(stage_chunks):
            offset = (first_chunk + chunk) * CHUNK_ROW_BYTES + piece * PIECE_BYTES
            beyond_row = offset >= fc1.x_row_bytes
            column = fc1.x + Int64(cutlass.min(offset, fc1.x_row_bytes - PIECE_BYTES))
            for group in cutlass.range_constexpr(len(tokens)):
                first = group * ROW_GROUP
                target = stages.slot(cursor) + swizzled
                target += (chunk * token_tile + first) * CHUNK_ROW_BYTES
                ptx.copy_row_piece(
                    first < work.rows, target, column, tokens[group], fc1.x_stride_bytes, beyond_row
                )
        stages.full.arrive_after_copies(cursor)
        cursor = stages.after(cursor)
    return cursor


@cute.jit
def gather_tokens(
    args: GemmArgs,
    fc1: Fc1Args,
    queue: Ring,
    stages: Ring,
    token_tile: Constexpr[int],
    stage_chunks: Constexpr[int],
) -> None:
    """The role of `GATHER_THREADS` threads. Tokens lie at the start of each stage."""
    place, cursor = first_cursor(), first_cursor()
    work = receive_work(queue, place)
    while work.rows > 0:
        cursor = gather_tile(args, fc1, work, stages, cursor, token_tile, stage_chunks)
        work, place = next_work(queue, place)
    ptx.asm("cp.async.wait_all;")
