"""Groups the routes by local expert, lists the token tiles and resets the GEMMs' counters.

Every CTA counts all routes and places only its own share. That repeats a little work, but needs
neither a grid-wide barrier nor scratch that someone has cleared.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.padding import clear_used_rows, used_rows
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.specs import WARP, SortArgs, SortSpec
from moe_gemm.formats.geometry import COUNTER_BYTES, ROW_GROUP, TILE_ENTRY_BYTES

THREADS = SortSpec.threads
LOADS_IN_FLIGHT = 8
SCAN_OFFSET = 4 * SortSpec.max_experts


def await_inputs() -> None:
    """FC1 may start only then, since it reads the ids before it waits for the sort."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def load_id(args: SortArgs, route: Int32, end: Int32, words: int) -> list[Int32]:
    """A route's id as one or two words; -1 at or beyond `end`."""
    return ptx.load_if(route < end, args.ids + Int64(route) * (4 * words), [Int32(-1)] * words)


def local_expert(args: Any, id_words: list[Int32]) -> tuple[Int32, Boolean]:
    """The local index of an id, and whether it is this rank's. `args` is like `SortArgs`."""
    low = id_words[0]
    is_mapped = Uint32(low) < Uint32(args.mapped_ids)
    expert = ptx.load_if(is_mapped, args.expert_map + Int64(low) * 4, [low - args.expert_offset])[0]
    is_local = Uint32(expert) < Uint32(args.local_experts)
    for high_word in id_words[1:]:
        is_local &= high_word == 0
    return expert, is_local


@cute.jit
def count_routes(
    args: SortArgs, counts: Int32, begin: Int32, end: Int32, words: Constexpr[int]
) -> None:
    """Adds the routes from `begin` to `end` to the per-expert counts."""
    thread = cute.arch.thread_idx()[0]
    for first in cutlass.range(begin + thread, end, THREADS * LOADS_IN_FLIGHT, unroll=1):
        ids = [load_id(args, first + i * THREADS, end, words) for i in range(LOADS_IN_FLIGHT)]
        experts = [local_expert(args, id_words) for id_words in ids]
        for i in cutlass.range_constexpr(LOADS_IN_FLIGHT):
            expert, is_local = experts[i]
            ptx.increment_shared_if(is_local, counts + 4 * expert)


@cute.jit
def warp_running_sum(value: Int32) -> Int32:
    """The sum over this lane and those below it."""
    for step in cutlass.range_constexpr(5):
        below = cute.arch.shuffle_sync_up(value, 1 << step)
        if cute.arch.lane_idx() >= 1 << step:
            value += below
    return value


@cute.jit
def sums_before(rows: Int32, tiles: Int32, scratch: Int32) -> tuple[Int32, Int32]:
    """The sums of both values over all lower threads of the CTA."""
    lane, warp = cute.arch.lane_idx(), cute.arch.thread_idx()[0] // WARP
    row_sum, tile_sum = warp_running_sum(rows), warp_running_sum(tiles)
    if lane == WARP - 1:
        ptx.store(scratch + 8 * warp, row_sum, tile_sum)
    cute.arch.sync_threads()
    warp_rows, warp_tiles = Int32(0), Int32(0)
    if lane < warp:
        warp_rows, warp_tiles = ptx.load(scratch + 8 * lane, 2)
    return (
        cute.arch.warp_redux_sync(warp_rows, "add") + row_sum - rows,
        cute.arch.warp_redux_sync(warp_tiles, "add") + tile_sum - tiles,
    )


@cute.jit
def list_tiles(args: SortArgs, rows: Int32, scratch: Int32, ctas: Int32) -> Int32:
    """Writes the tile entries of this thread's expert, and returns that expert's first row."""
    expert, cta = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    tiles = Int32(Uint32(rows + args.token_tile - 1) // Uint32(args.token_tile))
    first_row, first_tile = sums_before((rows + ROW_GROUP - 1) & -ROW_GROUP, tiles, scratch)
    for tile in cutlass.range(first_tile + cta, first_tile + tiles, ctas, unroll=1):
        entry = args.tiles + Int64(tile) * TILE_ENTRY_BYTES
        ptx.store(entry, expert, first_row, rows, first_tile)
        ptx.store(args.tile_progress + Int64(tile) * 4, Int32(0))
    if (cta == 0) & (expert == THREADS - 1):
        ptx.store(args.counters + specs.TILE_COUNT, first_tile + tiles)
        ptx.store(args.counters + specs.UNIT_WEIGHT, Float32(1.0))
        ptx.store(args.counters + specs.FC1_TICKET, Int32(0))
        ptx.store(args.counters + specs.FC2_TICKET, Int32(0))
        ptx.store(args.counters + specs.CLEARED_CTAS, Int32(0))
    ended_splits = specs.FC1_ENDED_SPLITS + 4 * expert
    is_counter = (cta == 0) & (ended_splits < COUNTER_BYTES)
    ptx.store_if(is_counter, args.counters + Int64(ended_splits), Int32(0))
    return first_row


@cute.jit
def place_routes(
    args: SortArgs, next_rows: Int32, begin: Int32, end: Int32, words: Constexpr[int]
) -> None:
    """Gives each local route from `begin` to `end` the next free row of its expert."""
    for route in cutlass.range(begin + cute.arch.thread_idx()[0], end, THREADS, unroll=1):
        expert, is_local = local_expert(args, load_id(args, route, end, words))
        row = Int32(specs.NO_ROW)
        if is_local:
            row = ptx.fetch_increment(next_rows + 4 * expert)
            ptx.store(args.row_tokens + Int64(row) * 4, Uint32(route) // Uint32(args.top_k))
            ptx.store(args.row_routes + Int64(row) * 4, route)
        ptx.store(args.route_rows + Int64(route) * 4, row)


@cute.jit
def sort_ids(args: SortArgs, share: Int32, ctas: Int32, words: Constexpr[int]) -> None:
    """The whole sort, for ids of one width. Thread e keeps the books of expert e."""
    counts = ptx.shared_base()
    own_count = counts + 4 * cute.arch.thread_idx()[0]
    begin = cutlass.min(cute.arch.block_idx()[0] * share, args.routes)
    ptx.store(own_count, Int32(0))
    cute.arch.sync_threads()

    placed_by_others = Int32(0)
    if begin > 0:
        count_routes(args, counts, Int32(0), begin, words)
        cute.arch.sync_threads()
        placed_by_others = ptx.load(own_count)[0]
        cute.arch.sync_threads()
    count_routes(args, counts, begin, args.routes, words)
    cute.arch.sync_threads()

    first_row = list_tiles(args, ptx.load(own_count)[0], counts + SCAN_OFFSET, ctas)
    ptx.store(own_count, first_row + placed_by_others)
    cute.arch.sync_threads()
    place_routes(args, counts, begin, cutlass.min(begin + share, args.routes), words)


@cute.jit
def list_padded_rows(args: SortArgs, share: Int32, ctas: Int32) -> None:
    """An expert-major call is sorted already: its rows only close up."""
    first_rows, thread = ptx.shared_base(), cute.arch.thread_idx()[0]
    first_row = list_tiles(args, used_rows(args, thread), first_rows + SCAN_OFFSET, ctas)
    ptx.store(first_rows + 4 * thread, first_row)
    cute.arch.sync_threads()
    begin = cutlass.min(cute.arch.block_idx()[0] * share, args.routes)
    unused = Int32(cutlass.select_(args.clear != 0, Int32(specs.UNTOUCHED), Int32(specs.NO_ROW)))
    for route in cutlass.range(
        begin + thread, cutlass.min(begin + share, args.routes), THREADS, unroll=1
    ):
        expert, index = divide(route, args.capacity)
        row = unused
        if index < used_rows(args, expert):
            row = ptx.load(first_rows + 4 * expert)[0] + index
            ptx.store(args.row_tokens + Int64(row) * 4, route)
            ptx.store(args.row_routes + Int64(row) * 4, route * args.is_weighted)
        ptx.store(args.route_rows + Int64(route) * 4, row)
    if args.clear_row_bytes > 0:
        clear_used_rows(args, ctas, THREADS // WARP)


@cute.jit
def sort_routes(args: SortArgs, share: Int32, ctas: Int32) -> None:
    """The work of the first `ctas` CTAs, each of which places `share` routes."""
    if args.capacity > 0:
        list_padded_rows(args, share, ctas)
    elif args.id_bytes == 8:
        sort_ids(args, share, ctas, 2)
    else:
        sort_ids(args, share, ctas, 1)


@cute.kernel
def sort(args: SortArgs, share: Int32) -> None:
    """All CTAs sort."""
    await_inputs()
    sort_routes(args, share, cute.arch.grid_dim()[0])


@cute.jit
def launch(spec: Constexpr[SortSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """Launches the kernel."""
    args = SortArgs(*values)
    sort(args, (args.routes + grid - 1) // grid).launch(
        grid=(grid, 1, 1),
        block=(spec.threads, 1, 1),
        smem=spec.shared_bytes,
        stream=stream,
        use_pdl=True,
        # The GEMMs' split of L1, so that FC1 can start on the same SM before the sort ends.
        preferred_smem_carveout=100,
    )


def start_with_sort(
    kernel: Any, spec: Any, routes: SortArgs, args: Any, grid: Int32, stream: CUstream
) -> None:
    """Launches a kernel whose first `args.sort_ctas` CTAs sort."""
    kernel(spec, routes, args, (routes.routes + args.sort_ctas - 1) // args.sort_ctas).launch(
        grid=(grid, 1, 1),
        block=(spec.threads, 1, 1),
        smem=spec.shared_bytes,
        stream=stream,
        use_pdl=True,
        preferred_smem_carveout=100,
    )
