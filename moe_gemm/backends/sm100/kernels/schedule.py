"""The scheduler's role: a cluster draws one ticket, and each CTA queues its own part of it.

With a short K, a tile takes less time than drawing a ticket and looking its rows up. So one of
FC2's tickets stands for a run: several consecutive N tiles of the same token tile. Where K is
split, a ticket stands for one tile or one split of it.
"""

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx, specs
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, find_work, send_work
from moe_gemm.backends.cutedsl.kernels.specs import GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import find_split
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import ROW_GROUP, STAGE_STEPS


@cute.jit
def half_of(work: Work, half: Int32) -> Work:
    """A pair shares a tile's row groups evenly."""
    rows, first_row, part = work.rows, work.first_row, 2 * work.tile
    split = cutlass.min(((rows + 1 >> 1) + ROW_GROUP - 1) & -ROW_GROUP, rows)
    stored_rows = rows - split
    if half == 0:
        rows, stored_rows = split, split
    elif stored_rows > 0:
        rows, first_row, part = stored_rows, first_row + split, part + 1
    return work._replace(rows=rows, first_row=first_row, part=part, stored_rows=stored_rows)


def divide_up(numerator: Int32, denominator: Int32 | int) -> Int32:
    """Divides non-negative values, and rounds up."""
    return divide(numerator + denominator - 1, denominator)[0]


def cluster_blocks(spec: Sm100Spec, args: GemmArgs) -> Int32:
    """How many times a cluster's tiles fit side by side into the matrix."""
    return divide_up(args.panels, spec.panels * spec.cluster_n)


def choose_run(spec: Sm100Spec, args: GemmArgs, token_tiles: Int32, clusters: Int32) -> Int32:
    """Cuts a cluster's fair share of the tiles into equal runs."""
    share = cutlass.max(divide_up(token_tiles * cluster_blocks(spec, args), clusters), 1)
    longest = cutlass.min(divide_up(Int32(spec.run_chunks), args.k_chunks), args.slab_blocks)
    return divide_up(share, divide_up(share, longest))


def own_run(
    spec: Sm100Spec, args: GemmArgs, ticket: Int32, rank: Int32, run: Int32 | int
) -> tuple[Work, Int32]:
    """The first tile, and how many there are. One may lie beyond the matrix, in a cluster."""
    blocks = cluster_blocks(spec, args)
    if spec.splits_k:
        # Splits start with a stage, so only the last can end in a short image.
        return find_split(spec, args, ticket, blocks, STAGE_STEPS), Int32(1)
    in_runs = args._replace(slab_blocks=divide_up(args.slab_blocks, run))
    work = find_work(in_runs, ticket, divide_up(blocks, run), spec.token_tile)
    first = work.block * run
    beside, half = divide(rank, spec.tile_ctas)
    work = work._replace(block=first * spec.cluster_n + beside)
    return half_of(work, half) if spec.tile_ctas == 2 else work, cutlass.min(blocks - first, run)


def send_run(
    spec: Sm100Spec, shared: Shared, queue_state: PipelineState, work: Work, tiles: Int32
) -> None:
    """Queues a run of tiles for the other warps."""
    if spec.has_runs:
        shared.queue.acquire(queue_state)
        ptx.store(shared.runs + 4 * queue_state.slot, tiles)
    send_work(shared.queue, queue_state, work)


def run_tiles(spec: Sm100Spec, shared: Shared, queue_state: PipelineState) -> Int32 | int:
    """How many tiles the work that a warp has received stands for."""
    if not spec.has_runs:
        return 1
    return Int32(cute.arch.make_warp_uniform(ptx.load(shared.runs + 4 * queue_state.slot)[0]))


def tile_of(spec: Sm100Spec, work: Work, index: Int32) -> Work:
    """One tile of a run."""
    return work._replace(block=work.block + index * spec.cluster_n)


@cute.jit
def draw_ticket(
    spec: Constexpr[Sm100Spec],
    args: GemmArgs,
    shared: Shared,
    mail_state: PipelineState,
    rank: Int32,
) -> tuple[Int32, PipelineState]:
    """Draws a ticket, which is the same in every CTA of the cluster."""
    counter = specs.FC1_TICKET if const_expr(spec.is_fc1) else specs.FC2_TICKET
    ticket = Int32(0)
    if rank == 0:
        ticket = ptx.fetch_increment(args.counters + counter)
    if const_expr(spec.cluster_ctas > 1):
        ticket = cluster.broadcast(shared.mail, mail_state, ticket, rank, spec.cluster_ctas)
    return ticket, shared.mail.after(mail_state)


@cute.jit
def schedule(spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, rank: Int32) -> None:
    """One thread's role. It draws only when due, so that tickets go to the SMs that are free."""
    queue_state, mail_state = initial_state(), initial_state()
    clusters = divide(cute.arch.grid_dim()[0], spec.cluster_ctas)[0]
    if const_expr(spec.is_fc1):
        # FC1's clusters all start together, so their first tickets need no counter.
        ticket = divide(cute.arch.block_idx()[0], spec.cluster_ctas)[0]
        dealt, run = clusters, 1
    else:
        token_tiles = ptx.load(args.counters + specs.TILE_COUNT)[0]
        ticket, mail_state = draw_ticket(spec, args, shared, mail_state, rank)
        dealt = 0
        run = choose_run(spec, args, token_tiles, clusters) if const_expr(spec.has_runs) else 1
    work, tiles = own_run(spec, args, ticket, rank, run)
    send_run(spec, shared, queue_state, work, tiles)
    while work.rows > 0:
        shared.due.wait(queue_state)
        ticket, mail_state = draw_ticket(spec, args, shared, mail_state, rank)
        work, tiles = own_run(spec, args, ticket + dealt, rank, run)
        queue_state = shared.queue.after(queue_state)
        send_run(spec, shared, queue_state, work, tiles)
    if const_expr(spec.cluster_ctas > 1):
        if rank == 0:
            cluster.await_readers(shared.mail, mail_state)
