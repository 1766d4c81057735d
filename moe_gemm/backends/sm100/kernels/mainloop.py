"""The MMA warp. In a pair the first CTA's multiplies, and the second's reports its stages."""

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster
from moe_gemm.backends.cutedsl.kernels.ring import Cursor, first_cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import GemmArgs
from moe_gemm.backends.sm100.kernels import tcgen05
from moe_gemm.backends.sm100.kernels.images import stage_count
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import SCALE_COLUMNS, Sm100Spec
from moe_gemm.formats.geometry import (
    IMAGE_SCALE_BYTES,
    STAGE_STEPS,
    STEP_CODE_BYTES,
    STEP_SCALE_BYTES,
)


def accumulator(spec: Sm100Spec, lap: Cursor) -> Int32:
    """0 or 1. Accumulators that overlap are one slot of their ring, and alternate by its phase."""
    return lap.phase if spec.sums_overlap else lap.slot


def multiply_step(
    spec: Sm100Spec, tmem: Int32, sums: Int32, stage: Int32, step: int, accumulate: Boolean
) -> None:
    """`stage` is a descriptor. Copies and MMAs run in order, so the scales need no ring."""

    def side(column: int, panels: int, scales_offset: int, codes_offset: int) -> tuple[Int32, ...]:
        scales = tmem + (column + step * panels * SCALE_COLUMNS)
        for panel in range(panels):
            offset = scales_offset + panel * IMAGE_SCALE_BYTES + step * STEP_SCALE_BYTES
            target = scales + panel * SCALE_COLUMNS
            tcgen05.copy_scales(target, stage + (offset >> 4), spec.tile_ctas)
        return stage + (codes_offset + step * STEP_CODE_BYTES >> 4), scales

    tokens = side(spec.token_scale_column, 1, 0, IMAGE_SCALE_BYTES)
    weights = side(
        spec.weight_scale_column, spec.panels, spec.weight_scales_offset, spec.weight_codes_offset
    )
    m_side, n_side = (weights, tokens) if spec.swapped else (tokens, weights)
    tcgen05.multiply(sums, m_side, n_side, accumulate, spec.mma_shape, spec.tile_ctas)


def await_stage(spec: Sm100Spec, shared: Shared, cursor: Cursor) -> None:
    """Waits until the tensor cores may read a stage."""
    shared.stages.full.wait(cursor)
    if spec.is_fc1:
        # The gather wrote the tokens through the generic proxy.
        cute.arch.fence_view_async_shared()


@cute.jit
def multiply_tile(
    spec: Constexpr[Sm100Spec], shared: Shared, cursor: Cursor, tmem: Int32, sums: Int32, k: Int32
) -> Cursor:
    """All `k` chunks. Steps beyond them are skipped, since the tokens have no data there."""
    stages = shared.stages
    everyone = Int32((1 << spec.cluster_ctas) - 1) if const_expr(spec.cluster_ctas > 1) else None
    for chunks_left in cutlass.range(k, 0, -STAGE_STEPS, unroll=1):
        await_stage(spec, shared, cursor)
        tcgen05.fence_after_sync()
        stage = tcgen05.descriptor_base(stages.slot(cursor))
        with cute.arch.elect_one():
            multiply_step(spec, tmem, sums, stage, 0, chunks_left < k)
            for step in cutlass.range_constexpr(1, STAGE_STEPS):
                if step < chunks_left:
                    multiply_step(spec, tmem, sums, stage, step, Boolean(True))
            tcgen05.commit(stages.empty.address(cursor), everyone, spec.tile_ctas)
        cursor = stages.after(cursor)
    return cursor


@cute.jit
def multiply_tiles(
    spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, tmem: Int32, rank: Int32
) -> None:
    """Fills the two accumulators in turn."""
    pair = Int32(3) << rank if const_expr(spec.tile_ctas == 2) else None
    place, cursor, lap = first_cursor(), first_cursor(), first_cursor()
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        shared.sums.acquire(lap)
        sums = tmem + accumulator(spec, lap) * spec.second_sum_column
        cursor = multiply_tile(spec, shared, cursor, tmem, sums, args.k_chunks)
        with cute.arch.elect_one():
            tcgen05.commit(shared.sums.full.address(lap), pair, spec.tile_ctas)
        lap = shared.sums.after(lap)
        work, place = next_work(shared.queue, place)


@cute.jit
def report_stages(spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, rank: Int32) -> None:
    """Plain bulk copies and `cp.async` can signal only their own CTA, so this passes it on."""
    place, cursor = first_cursor(), first_cursor()
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        for _ in cutlass.range(stage_count(args.k_chunks), unroll=1):
            await_stage(spec, shared, cursor)
            with cute.arch.elect_one():
                cluster.arrive_in(rank - 1, shared.stages.full.address(cursor))
            cursor = shared.stages.after(cursor)
        work, place = next_work(shared.queue, place)
