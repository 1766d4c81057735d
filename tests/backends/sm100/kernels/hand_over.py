"""Passes tickets and stages round a cluster as FC2 does, for many laps, and records what arrives.

Only the tensor cores are stood in for. A warp of each tile's first CTA adds up the stages of the
tile's CTAs, and frees them with arrivals where the GEMM uses `tcgen05.commit`.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.cluster import MAIL_DEPTH, MAIL_SLOT_BYTES
from moe_gemm.backends.cutedsl.kernels.ring import BARRIER_BYTES, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.backends.sm100.kernels import loaders, mainloop
from tests.backends.sm100.kernels.specs import (
    IMAGE_BYTES,
    IMAGES,
    STAGES,
    HandOverArgs,
    HandOverProbe,
)


def carve_rings():
    base = ptx.shared_base()
    slots = base + STAGES * IMAGE_BYTES
    barriers = slots + MAIL_DEPTH * MAIL_SLOT_BYTES
    mail = Ring.at(slots, barriers, MAIL_DEPTH, MAIL_SLOT_BYTES)
    stages = Ring.at(base, barriers + 2 * MAIL_DEPTH * BARRIER_BYTES, STAGES, IMAGE_BYTES)
    return cluster.across_ctas(mail), cluster.across_ctas(stages)


@cute.jit
def pass_tickets(spec: Constexpr[HandOverProbe], args: HandOverArgs, mail: Ring, rank: Int32):
    """One thread's role. It stores the tickets as `[CTA, lap]`."""
    state = initial_state()
    for lap in cutlass.range(args.laps, unroll=1):
        ticket = Int32(0)
        if rank == 0:
            ticket = ptx.fetch_increment(args.counter)
        ticket = cluster.broadcast(mail, state, ticket, rank, spec.cluster_ctas)
        ptx.store(args.tickets + Int64(cute.arch.block_idx()[0] * args.laps + lap) * 4, ticket)
        state = mail.after(state)
    if rank == 0:
        cluster.await_readers(mail, state)


@cute.jit
def load_images(spec: Constexpr[HandOverProbe], args: HandOverArgs, stages: Ring, rank: Int32):
    """A warp's role. CTAs that are side by side need the same image, and a pair's CTAs two."""
    state = initial_state()
    first = cute.arch.block_idx()[0] - rank + (rank & (spec.gemm.tile_ctas - 1))
    for lap in cutlass.range(args.laps, unroll=1):
        source = args.images + divide(first + lap, IMAGES)[1] * IMAGE_BYTES
        stages.acquire(state)
        mainloop.acquire_for_async_proxy()
        with cute.arch.elect_one():
            loaders.copy_image(spec.gemm, stages, state, source, Int32(IMAGE_BYTES), rank)
        state = stages.after(state)
    cluster.await_readers(stages, state)


def add_up(spec, stage, rank):
    """Returns the sum of this lane's pieces of the stage, in each CTA of the tile."""
    total, piece = Int32(0), stage + cute.arch.lane_idx() * 16
    for half in range(spec.gemm.tile_ctas):
        first = cluster.address_in(rank + half, piece)
        for offset in range(0, IMAGE_BYTES, 16 * WARP):
            text = f"ld.shared::cluster.v4.b32 {ptx.operands(0, 4)}, [$4];"
            total = sum(ptx.asm(text, [first + offset], [Int32] * 4), total)
    return total


@cute.jit
def read_images(spec: Constexpr[HandOverProbe], args: HandOverArgs, stages: Ring, rank: Int32):
    """A warp's role. It stores the sums as `[tile, lap, lane]`."""
    state, tile = initial_state(), divide(cute.arch.block_idx()[0], spec.gemm.tile_ctas)[0]
    for lap in cutlass.range(args.laps, unroll=1):
        stages.full.wait(state)
        if const_expr(spec.gemm.tile_ctas == 2):
            mainloop.acquire_for_async_proxy()
        place = (tile * args.laps + lap) * WARP + cute.arch.lane_idx()
        ptx.store(args.sums + Int64(place) * 4, add_up(spec, stages.slot(state), rank))
        cute.arch.sync_warp()
        # Unlike the tensor cores' reads, loads must be fenced off from the next bulk copy.
        mainloop.release_to_async_proxy()
        with cute.arch.elect_one():
            for other in cutlass.range_constexpr(spec.cluster_ctas):
                cluster.arrive_in(Int32(other), stages.empty.address(state))
        state = stages.after(state)


@cute.kernel
def hand_over(spec: Constexpr[HandOverProbe], args: HandOverArgs):
    ptx.keep_parameters(args)
    mail, stages = carve_rings()
    slot, rank = cute.arch.thread_idx()[0], cluster.own_rank()
    if slot < STAGES:
        stages.full.init(slot, 1 + (~rank & (spec.gemm.tile_ctas - 1)))
        stages.empty.init(slot, spec.cluster_n)
    if slot < MAIL_DEPTH:
        mail.full.init(slot, 1)
        mail.empty.init(slot, spec.cluster_ctas - 1)
    cute.arch.mbarrier_init_fence()
    cluster.meet()

    warp = Int32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
    if warp == 0:
        with cute.arch.elect_one():
            pass_tickets(spec, args, mail, rank)
    elif warp == 1:
        load_images(spec, args, stages, rank)
    elif rank & (spec.gemm.tile_ctas - 1) == 0:
        read_images(spec, args, stages, rank)
    else:
        state = initial_state()
        for _ in cutlass.range(args.laps, unroll=1):
            mainloop.report_stage(stages, state, rank)
            state = stages.after(state)
    cute.arch.sync_warp()
    cluster.meet()


@cute.jit
def launch(spec: Constexpr[HandOverProbe], values: tuple, grid: Int32, stream: CUstream):
    hand_over(spec, HandOverArgs(*values)).launch(
        grid=(grid, 1, 1),
        block=(spec.threads, 1, 1),
        cluster=(spec.cluster_ctas, 1, 1),
        smem=spec.shared_bytes,
        stream=stream,
    )
