"""The scheduler's role: a cluster draws one ticket, and each CTA queues its own part of it."""

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx, specs
from moe_gemm.backends.cutedsl.kernels.ring import Cursor, first_cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, find_work, send_work
from moe_gemm.backends.cutedsl.kernels.specs import GemmArgs
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import ROW_GROUP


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


def own_work(spec: Sm100Spec, args: GemmArgs, ticket: Int32, rank: Int32) -> Work:
    """A block may lie beyond the matrix, where a cluster overhangs it."""
    cluster_panels = spec.panels * spec.cluster_n
    blocks = divide(args.panels + cluster_panels - 1, cluster_panels)[0]
    work = find_work(args, ticket, blocks, spec.token_tile)
    beside, half = divide(rank, spec.tile_ctas)
    work = work._replace(block=work.block * spec.cluster_n + beside)
    return half_of(work, half) if spec.tile_ctas == 2 else work


@cute.jit
def draw_ticket(
    spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, letter: Cursor, rank: Int32
) -> tuple[Int32, Cursor]:
    """The same in every CTA of the cluster."""
    counter = specs.FC1_TICKET if const_expr(spec.is_fc1) else specs.FC2_TICKET
    ticket = Int32(0)
    if rank == 0:
        ticket = ptx.fetch_increment(args.counters + counter)
    if const_expr(spec.cluster_ctas > 1):
        ticket = cluster.broadcast(shared.mail, letter, ticket, rank, spec.cluster_ctas)
    return ticket, shared.mail.after(letter)


@cute.jit
def schedule(spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, rank: Int32) -> None:
    """One thread's role. It draws only when due, so that tickets go to the SMs that are free."""
    place, letter = first_cursor(), first_cursor()
    if const_expr(spec.is_fc1):
        # FC1's clusters all start together, so their first tickets need no counter.
        ticket = divide(cute.arch.block_idx()[0], spec.cluster_ctas)[0]
        dealt = divide(cute.arch.grid_dim()[0], spec.cluster_ctas)[0]
    else:
        ticket, letter = draw_ticket(spec, args, shared, letter, rank)
        dealt = 0
    work = own_work(spec, args, ticket, rank)
    send_work(shared.queue, place, work)
    while work.rows > 0:
        shared.due.wait(place)
        ticket, letter = draw_ticket(spec, args, shared, letter, rank)
        work = own_work(spec, args, ticket + dealt, rank)
        place = shared.queue.after(place)
        send_work(shared.queue, place, work)
