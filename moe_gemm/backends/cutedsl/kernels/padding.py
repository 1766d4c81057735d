"""Which rows of a call are in use: all of them, or the first few of each expert's capacity."""

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.specs import WARP, SortArgs


def used_rows(args: SortArgs, expert: Int32) -> Int32:
    """An expert's count, held between zero and the capacity. It is zero beyond the last expert."""
    exists, first = expert < args.local_experts, args.ids + Int64(expert * args.id_bytes)
    low, top = (
        ptx.load_if(exists, word, [Int32(0)])[0] for word in (first, first + (args.id_bytes - 4))
    )
    is_full = (Uint32(low) > Uint32(args.capacity)) | ((args.id_bytes == 8) & (top > 0))
    return Int32(cutlass.select_(top < 0, Int32(0), cutlass.select_(is_full, args.capacity, low)))


@cute.jit
def places_to_visit(args: SortArgs, tokens: Int32) -> Int32:
    """How many places of `token_at` hold every used row. A whole warp calls it."""
    if args.capacity > 0:
        most = Int32(0)
        for first in cutlass.range(0, args.local_experts, WARP, unroll=1):
            most = cutlass.max(most, used_rows(args, first + cute.arch.lane_idx()))
        tokens = cute.arch.warp_redux_sync(most, "max") * args.local_experts
    return tokens


@cute.jit
def token_at(args: SortArgs, place: Int32, places: Int32) -> tuple[Int32, Boolean]:
    """A row of x, and whether it is used. Every expert's first row comes before any second one."""
    token, is_used = place, place < places
    if args.capacity > 0:
        row, expert = divide(place, args.local_experts)
        token, is_used = expert * args.capacity + row, row < used_rows(args, expert)
    return token, is_used


@cute.jit
def clear_used_rows(args: SortArgs, ctas: Int32, cta_warps: int) -> None:
    """Zeroes the rows that FC2 will add into. A warp takes a row at a time."""
    places = places_to_visit(args, args.routes)
    first = cute.arch.thread_idx()[0] // WARP * ctas + cute.arch.block_idx()[0]
    for place in cutlass.range(first, places, ctas * cta_warps, unroll=1):
        token, is_used = token_at(args, place, places)
        if is_used:
            row = ptx.row_address(args.clear, token, args.clear_row_bytes)
            for at in cutlass.range(cute.arch.lane_idx() * 16, args.clear_row_bytes, WARP * 16):
                ptx.store(row + Int64(at), *[Int32(0)] * 4)
