"""Splits K, so that the last wave of tiles fills the card.

The tiles of whole waves take one ticket each. Each tile of the last wave takes several, one for
each *split* of K. Every split leaves its partial sums in scratch, and the one that ends last adds
them up in the order of K. So nothing waits, and the result does not depend on which is last.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, find_work
from moe_gemm.backends.cutedsl.kernels.specs import (
    LEAST_SPLIT_K,
    MAX_SPLITS,
    SPLIT_FLAG_BYTES,
    SPLIT_SLOTS,
    SPLIT_THREADS,
    GemmArgs,
    TileShape,
)

BARRIER = 5
VECTOR_BYTES = 16


class Split(NamedTuple):
    """One of the `splits` of the last wave's tile `number`. Each has `chunks` of K."""

    position: Int32
    splits: Int32
    number: Int32
    chunks: Int32

    def pack(self) -> Int32:
        """Packs it into one word, for `Work.part`."""
        return self.position | self.splits << 4 | self.number << 8 | self.chunks << 16

    @staticmethod
    def of(work: Work) -> "Split":
        """Unpacks the split that some work stands for."""
        word = work.part
        return Split(word & 15, word >> 4 & 15, word >> 8 & 255, word >> 16)


def find_split(spec: TileShape, args: GemmArgs, ticket: Int32, blocks: Int32, step: int) -> Work:
    """The work that a ticket stands for. A split has a multiple of `step` chunks."""
    ctas, tiles = cute.arch.grid_dim()[0], ptx.load(args.counters + specs.TILE_COUNT)[0] * blocks
    last_wave = divide(tiles, ctas)[1]
    whole = cutlass.min(tiles - last_wave, ticket)
    room = divide(cutlass.min(ctas, SPLIT_SLOTS), cutlass.max(last_wave, 1))[0]
    most = cutlass.min(divide(args.k_chunks * spec.chunk_k, LEAST_SPLIT_K)[0], MAX_SPLITS)
    wanted = cutlass.max(cutlass.min(room, most), 1)
    wanted = Int32(cutlass.select_(ticket < tiles - last_wave, Int32(1), wanted))
    chunks = divide(args.k_chunks + wanted * step - 1, wanted * step)[0] * step
    splits = divide(args.k_chunks + chunks - 1, chunks)[0]
    number, position = divide(ticket - whole, splits)
    work = find_work(args, whole + number, blocks, spec.cta_rows)
    return work._replace(part=Split(position, splits, number & 255, chunks).pack())


def chunk_range(spec: TileShape, args: GemmArgs, work: Work) -> tuple[Int32, Int32]:
    """Where the work begins and ends in K."""
    if not spec.splits_k:
        return Int32(0), args.k_chunks
    split = Split.of(work)
    begin = split.position * split.chunks
    return begin, cutlass.min(begin + split.chunks, args.k_chunks)


def chunk_count(spec: TileShape, args: GemmArgs, work: Work) -> Int32:
    """The length of `chunk_range`, for a whole warp."""
    if not spec.splits_k:
        return args.k_chunks
    begin, end = chunk_range(spec, args, work)
    return Int32(cute.arch.make_warp_uniform(end - begin))


def is_last_split_at(is_last_split: Int32, queue_state: PipelineState) -> Int32:
    """The address of the flag that says whether a queue slot's split stores the tile."""
    return is_last_split + SPLIT_FLAG_BYTES * queue_state.slot


def _add_up(
    first: Int64, splits: Int32, is_last: Boolean, acc: cute.Tensor, unit: int, threads: int
) -> None:
    stride = acc.shape[1] * threads * VECTOR_BYTES
    own, zeros = first + unit * threads * VECTOR_BYTES, [Float32(0.0)] * 4
    loads = [
        ptx.load_if(is_last & (position < splits), own + position * stride, zeros)
        for position in range(MAX_SPLITS)
    ]
    for index in range(4):
        acc[index, unit] = sum((each[index] for each in loads[1:]), loads[0][index])


@cute.jit
def reduce_splits(
    is_fc1: Constexpr[bool],
    args: GemmArgs,
    work: Work,
    acc: cute.Tensor,
    flag: Int32,
    threads: Constexpr[int] = SPLIT_THREADS,
    used: Int32 | None = None,
) -> Work:
    """Called by a CTA's first `threads`, each with four sums in each column of `acc`.

    The last split gets the whole sums, and the others get work with no rows. The shared word at
    `flag` is left as 1 or 0 accordingly. With `used`, only a thread's first so many sums count,
    and columns are added up one by one, which takes fewer registers.
    """
    split, thread, rows = Split.of(work), cute.arch.thread_idx()[0], work.rows
    if split.splits > 1:
        stride = acc.shape[1] * threads * VECTOR_BYTES
        first = args.counters + (specs.FC1_PARTIALS if is_fc1 else specs.FC2_PARTIALS)
        first += Int64(split.number * split.splits * stride + thread * VECTOR_BYTES)
        for unit in cutlass.range_constexpr(acc.shape[1]):
            own = first + Int64(split.position * stride) + unit * threads * VECTOR_BYTES
            ptx.store(own, acc[0, unit], acc[1, unit], acc[2, unit], acc[3, unit])
        cute.arch.barrier(barrier_id=BARRIER, number_of_threads=threads)
        if thread == 0:
            ended = args.counters + (specs.FC1_ENDED_SPLITS if is_fc1 else specs.FC2_ENDED_SPLITS)
            before = ptx.publish_and_count(ended + Int64(split.number * 4))
            ptx.store(flag, Int32(before == split.splits - 1))
        cute.arch.barrier(barrier_id=BARRIER, number_of_threads=threads)
        is_last = ptx.load(flag)[0]
        for unit in cutlass.range_constexpr(acc.shape[1]):
            is_used = True if const_expr(used is None) else 4 * unit < used
            if is_used:
                _add_up(first, split.splits, is_last != 0, acc, unit, threads)
        rows *= is_last
    else:
        ptx.store_if(thread == 0, flag, Int32(1))
    return work._replace(rows=rows)
