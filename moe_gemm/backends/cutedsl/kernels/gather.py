"""FC1's token loader: gathers rows of x into K-major tiles with the 128-byte swizzle."""

from functools import partial
from itertools import product

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import (
    Work,
    at_fitting_width,
    next_work,
    receive_work,
)
from moe_gemm.backends.cutedsl.kernels.specs import (
    GATHER_THREADS,
    GROUP_BYTES,
    Fc1Args,
    GemmArgs,
    TileShape,
)
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_range
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, ROW_GROUP

PIECE_BYTES = 16
PIECES = CHUNK_ROW_BYTES // PIECE_BYTES
CHUNKS_PER_PASS = 4
"""Addresses move on once in this many chunks, which leaves issue slots to the math warps."""


def row_and_piece(spec: TileShape) -> tuple[Int32, Int32]:
    """A thread copies one 16-byte piece of the same row of every row group.

    With two `gather_pieces`, it copies one from each half of a row, in every other group. Rows that
    are four apart then go together, since the swizzle puts their halves into different banks.
    """
    thread = cute.arch.thread_idx()[0]
    if spec.gather_pieces == 2:
        return (thread >> 3 & 3) + (thread & 4) + (thread >> 2 & ROW_GROUP), thread & 3
    return (thread & (GATHER_THREADS - 1)) >> 3, thread & (PIECES - 1)


def first_sources(
    spec: TileShape, args: GemmArgs, fc1: Fc1Args, work: Work, width: int
) -> list[Int64]:
    """Where this thread's first piece of each group lies. Padding repeats the last token."""
    (row, piece), step = row_and_piece(spec), spec.gather_pieces * ROW_GROUP
    rows = [cutlass.min(first + row, work.rows - 1) for first in range(0, width, step)]
    tokens = [ptx.load(args.row_tokens + Int64(work.first_row + r) * 4)[0] for r in rows]
    column = fc1.x + Int64(piece * PIECE_BYTES)
    return [ptx.row_address(column, token, fc1.x_stride_bytes) for token in tokens]


def copy_stage(
    spec: TileShape, sources: list[Int64], first_chunk: int, bytes_left: Int32, stage: Int32
) -> None:
    """Starts one stage's copies. Pieces beyond the end of a row are zeros."""
    (row, piece), pieces = row_and_piece(spec), spec.gather_pieces
    targets = {
        at * PIECE_BYTES: stage + row * CHUNK_ROW_BYTES + ((piece + at) ^ (row & 7)) * PIECE_BYTES
        for at in range(0, PIECES, PIECES // pieces)
    }
    for index, source in enumerate(sources):
        for chunk, (start, target) in product(range(spec.stage_chunks), targets.items()):
            offset = (first_chunk + chunk) * CHUNK_ROW_BYTES + start
            ptx.copy_piece(
                target + (chunk * spec.cta_rows * CHUNK_ROW_BYTES + index * pieces * GROUP_BYTES),
                source + offset,
                zeros=Boolean(spec.has_ragged_x and offset >= bytes_left - piece * PIECE_BYTES),
                prefetch_bytes=spec.gather_prefetch_bytes,
            )


@cute.jit
def gather_rows(
    spec: Constexpr[TileShape],
    sources: list[Int64],
    row_bytes: Int32,
    stages: Ring,
    state: PipelineState,
) -> PipelineState:
    """Stages `row_bytes` of each row. Tokens lie at the start of each stage.

    Every group keeps its address in registers of its own. A copy reads them late, so one that
    shared them would stall, and the gather would fall behind the tensor cores.
    """
    pass_bytes = CHUNKS_PER_PASS * CHUNK_ROW_BYTES
    for bytes_left in cutlass.range(row_bytes, 0, -pass_bytes, unroll=1):
        for chunk in cutlass.range_constexpr(0, CHUNKS_PER_PASS, spec.stage_chunks):
            if chunk * CHUNK_ROW_BYTES < bytes_left:
                stages.acquire(state)
                copy_stage(spec, sources, chunk, bytes_left, stages.slot(state))
                stages.full.arrive_after_copies(state)
                state = stages.after(state)
        sources = [ptx.advance(source, pass_bytes) for source in sources]
    return state


def gather_tile(
    spec: TileShape,
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    stages: Ring,
    chunk_bytes: int,
    state: PipelineState,
    width: int,
) -> PipelineState:
    """Stages its range of K."""
    row_bytes = fc1.x_row_bytes
    if spec.splits_k:
        begin, end = (chunk * chunk_bytes for chunk in chunk_range(spec, args, work))
        fc1, row_bytes = fc1._replace(x=fc1.x + Int64(begin)), cutlass.min(row_bytes, end) - begin
    sources = first_sources(spec, args, fc1, work, width)
    return gather_rows(spec, sources, row_bytes, stages, state)


@cute.jit
def gather_tokens(
    spec: Constexpr[TileShape],
    args: GemmArgs,
    fc1: Fc1Args,
    queue: Ring,
    stages: Ring,
    chunk_bytes: Constexpr[int] = CHUNK_ROW_BYTES,
) -> None:
    """The role of `GATHER_THREADS` threads. A row has `chunk_bytes` for each of `args.k_chunks`."""
    queue_state, state = initial_state(), initial_state()
    work = receive_work(queue, queue_state)
    while work.rows > 0:
        gather = partial(gather_tile, spec, args, fc1, work, stages, chunk_bytes)
        state = at_fitting_width(gather, state, work.rows, spec.widths)
        work, queue_state = next_work(queue, queue_state)
    ptx.asm("cp.async.wait_all;")
