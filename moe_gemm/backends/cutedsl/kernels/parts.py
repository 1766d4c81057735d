"""Splits K, so that the last wave of tiles fills the card.

The tiles of whole waves take one ticket each. Each tile of the last wave takes several, for *parts*
of K. Every part leaves its sums in scratch, and the one that ends last adds them up in the order of
K. So nothing waits, and the result does not depend on which one that is.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.ring import Cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, find_work
from moe_gemm.backends.cutedsl.kernels.specs import (
    LEAST_PART_K,
    MAX_PARTS,
    PART_SLOTS,
    PART_THREADS,
    VERDICT_BYTES,
    GemmArgs,
    TileShape,
)

BARRIER = 5
VECTOR_BYTES = 16


class Part(NamedTuple):
    """Its `place` among the `parts` of the last wave's tile `number`, which have `chunks` each."""

    place: Int32
    parts: Int32
    number: Int32
    chunks: Int32

    def pack(self) -> Int32:
        """As `Work.part` holds it."""
        return self.place | self.parts << 4 | self.number << 8 | self.chunks << 16

    @staticmethod
    def of(work: Work) -> "Part":
        """The reverse."""
        word = work.part
        return Part(word & 15, word >> 4 & 15, word >> 8 & 255, word >> 16)


def find_part(spec: TileShape, args: GemmArgs, ticket: Int32, blocks: Int32, step: int) -> Work:
    """The work that a ticket stands for. A part has a multiple of `step` chunks."""
    ctas, tiles = cute.arch.grid_dim()[0], ptx.load(args.counters + specs.TILE_COUNT)[0] * blocks
    last_wave = divide(tiles, ctas)[1]
    whole = cutlass.min(tiles - last_wave, ticket)
    room = divide(cutlass.min(ctas, PART_SLOTS), cutlass.max(last_wave, 1))[0]
    most = cutlass.min(divide(args.k_chunks * spec.chunk_k, LEAST_PART_K)[0], MAX_PARTS)
    wanted = cutlass.max(cutlass.min(room, most), 1)
    wanted = Int32(cutlass.select_(ticket < tiles - last_wave, Int32(1), wanted))
    chunks = divide(args.k_chunks + wanted * step - 1, wanted * step)[0] * step
    parts = divide(args.k_chunks + chunks - 1, chunks)[0]
    number, place = divide(ticket - whole, parts)
    work = find_work(args, whole + number, blocks, spec.cta_rows)
    return work._replace(part=Part(place, parts, number & 255, chunks).pack())


def chunk_range(spec: TileShape, args: GemmArgs, work: Work) -> tuple[Int32, Int32]:
    """Where the work begins and ends in K."""
    if not spec.splits_k:
        return Int32(0), args.k_chunks
    part = Part.of(work)
    begin = part.place * part.chunks
    return begin, cutlass.min(begin + part.chunks, args.k_chunks)


def chunk_count(spec: TileShape, args: GemmArgs, work: Work) -> Int32:
    """The length of `chunk_range`, for a whole warp."""
    if not spec.splits_k:
        return args.k_chunks
    begin, end = chunk_range(spec, args, work)
    return Int32(cute.arch.make_warp_uniform(end - begin))


def verdict_at(verdicts: Int32, place: Cursor) -> Int32:
    """The shared word in which `join_parts` says whether a queue slot's part stores the tile."""
    return verdicts + VERDICT_BYTES * place.slot


def _add_up(
    first: Int64, parts: Int32, is_last: Boolean, sums: cute.Tensor, unit: int, threads: int
) -> None:
    stride = sums.shape[1] * threads * VECTOR_BYTES
    own, zeros = first + unit * threads * VECTOR_BYTES, [Float32(0.0)] * 4
    loads = [
        ptx.load_if(is_last & (place < parts), own + place * stride, zeros)
        for place in range(MAX_PARTS)
    ]
    for index in range(4):
        sums[index, unit] = sum((each[index] for each in loads[1:]), loads[0][index])


@cute.jit
def join_parts(
    is_fc1: Constexpr[bool],
    args: GemmArgs,
    work: Work,
    sums: cute.Tensor,
    verdict: Int32,
    threads: Constexpr[int] = PART_THREADS,
    used: Int32 | None = None,
) -> Work:
    """Called by a CTA's first `threads`, each with four sums in each column of `sums`.

    The last part gets the whole sums, and the others get work with no rows. The shared word at
    `verdict` is left as 1 or 0 accordingly. With `used`, only a thread's first so many sums count,
    and columns are added up one by one, which takes fewer registers.
    """
    part, thread, rows = Part.of(work), cute.arch.thread_idx()[0], work.rows
    if part.parts > 1:
        stride = sums.shape[1] * threads * VECTOR_BYTES
        first = args.counters + (specs.FC1_PARTS if is_fc1 else specs.FC2_PARTS)
        first += Int64(part.number * part.parts * stride + thread * VECTOR_BYTES)
        for unit in cutlass.range_constexpr(sums.shape[1]):
            own = first + Int64(part.place * stride) + unit * threads * VECTOR_BYTES
            ptx.store(own, sums[0, unit], sums[1, unit], sums[2, unit], sums[3, unit])
        cute.arch.barrier(barrier_id=BARRIER, number_of_threads=threads)
        if thread == 0:
            ended = args.counters + (specs.FC1_ENDED_PARTS if is_fc1 else specs.FC2_ENDED_PARTS)
            before = ptx.publish_and_count(ended + Int64(part.number * 4))
            ptx.store(verdict, Int32(before == part.parts - 1))
        cute.arch.barrier(barrier_id=BARRIER, number_of_threads=threads)
        is_last = ptx.load(verdict)[0]
        for unit in cutlass.range_constexpr(sums.shape[1]):
            is_used = True if const_expr(used is None) else 4 * unit < used
            if is_used:
                _add_up(first, part.parts, is_last != 0, sums, unit, threads)
        rows *= is_last
    else:
        ptx.store_if(thread == 0, verdict, Int32(1))
    return work._replace(rows=rows)
