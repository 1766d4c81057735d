"""The MMA warp. In a pair the first CTA's multiplies, and the second's reports its stages."""

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import divide, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_count
from moe_gemm.backends.sm100.kernels import tcgen05
from moe_gemm.backends.sm100.kernels.images import stage_count
from moe_gemm.backends.sm100.kernels.schedule import run_tiles
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import SCALE_COLUMNS, Sm100Spec
from moe_gemm.formats.geometry import (
    IMAGE_SCALE_BYTES,
    ROW_GROUP,
    STAGE_STEPS,
    STEP_CODE_BYTES,
    STEP_SCALE_BYTES,
)


def accumulator(spec: Sm100Spec, acc_state: PipelineState) -> Int32:
    """Returns 0 or 1. Overlapping accumulators share one slot, and alternate by its phase."""
    return acc_state.phase if spec.accs_overlap else acc_state.slot


def step_descriptors(
    spec: Sm100Spec, stage: Int32, step: Int32 | int, short: Int32 | None
) -> list[tuple[Int32, Int32]]:
    """Returns both words of the descriptors of one step's codes: the tokens', then the weights'."""

    def codes(offset: int, steps: Int32 | None) -> tuple[Int32, Int32]:
        pitch = STEP_CODE_BYTES * (1 if steps is None else ROW_GROUP)
        layout = tcgen05.codes_layout(STAGE_STEPS if steps is None else steps, whole=steps is None)
        return stage + (offset + step * pitch >> 4), layout

    return [codes(IMAGE_SCALE_BYTES, None), codes(spec.weight_codes_offset, short)]


def multiply_step(
    spec: Sm100Spec,
    tmem: Int32,
    acc: Int32,
    stage: Int32,
    step: int,
    accumulate: Boolean,
    short: Int32 | None = None,
) -> None:
    """`stage` is a descriptor. `short` counts its steps, if the weights' image is a short one.

    Every stage's scales go to the same columns. The PTX manual orders a copy before the next MMA,
    but not an MMA before the next copy; like FlashInfer's kernels, these rely on that too.
    """

    def scales(column: int, panels: int, first_offset: int) -> Int32:
        first = tmem + (column + step * panels * SCALE_COLUMNS)
        for panel in range(panels):
            offset = first_offset + panel * IMAGE_SCALE_BYTES + step * STEP_SCALE_BYTES
            tcgen05.copy_scales(
                first + panel * SCALE_COLUMNS, stage + (offset >> 4), spec.tile_ctas
            )
        return first

    token_scales = scales(spec.token_scale_column, 1, 0)
    weight_scales = scales(spec.weight_scale_column, spec.panels, spec.weight_scales_offset)
    token_codes, weight_codes = step_descriptors(spec, stage, step, short)
    tokens = tcgen05.Operand(*token_codes, token_scales)
    weights = tcgen05.Operand(*weight_codes, weight_scales)
    m_side, n_side = (weights, tokens) if spec.swapped else (tokens, weights)
    tcgen05.multiply(acc, m_side, n_side, accumulate, spec.mma_shape, spec.tile_ctas)


def release_to_async_proxy() -> None:
    """Like `cluster.release_shared`, where the tensor cores or a bulk copy use the memory next."""
    ptx.asm("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;")


def acquire_for_async_proxy() -> None:
    """Completes that hand-over in the other CTA, after its wait."""
    ptx.asm("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;")


def await_stage(spec: Sm100Spec, shared: Shared, state: PipelineState) -> Int32:
    """Waits until the tensor cores may read a stage, and returns its descriptor."""
    shared.stages.full.wait(state)
    if spec.tile_ctas == 2:
        acquire_for_async_proxy()
    if spec.is_fc1:
        # The gather wrote the tokens through the generic proxy.
        cute.arch.fence_view_async_shared()
    tcgen05.fence_after_sync()
    return tcgen05.descriptor_base(shared.stages.slot(state))


def release_stage(spec: Sm100Spec, shared: Shared, state: PipelineState) -> None:
    """Once its MMAs are done, every CTA of the cluster may fill the stage again."""
    everyone = Int32((1 << spec.cluster_ctas) - 1) if spec.cluster_ctas > 1 else None
    tcgen05.commit(shared.stages.empty.address(state), everyone, spec.tile_ctas)


@cute.jit
def multiply_tile(
    spec: Constexpr[Sm100Spec],
    shared: Shared,
    state: PipelineState,
    tmem: Int32,
    acc: Int32,
    k: Int32,
) -> PipelineState:
    """All `k` chunks: the whole stages, and then a short one if chunks are left."""
    whole, short = divide(k, STAGE_STEPS)
    for index in cutlass.range(whole, unroll=1):
        stage = await_stage(spec, shared, state)
        with cute.arch.elect_one():
            multiply_step(spec, tmem, acc, stage, 0, index > 0)
            for step in cutlass.range_constexpr(1, STAGE_STEPS):
                multiply_step(spec, tmem, acc, stage, step, Boolean(True))
            release_stage(spec, shared, state)
        state = shared.stages.after(state)
    if short > 0:
        last = await_stage(spec, shared, state)
        with cute.arch.elect_one():
            multiply_step(spec, tmem, acc, last, 0, whole > 0, short)
            for later in cutlass.range_constexpr(1, STAGE_STEPS - 1):
                if later < short:
                    multiply_step(spec, tmem, acc, last, later, Boolean(True), short)
            release_stage(spec, shared, state)
        state = shared.stages.after(state)
    return state


@cute.jit
def multiply_tiles(
    spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, tmem: Int32, rank: Int32
) -> None:
    """Fills the two accumulators in turn."""
    pair = Int32(3) << rank if const_expr(spec.tile_ctas == 2) else None
    queue_state, state, acc_state = initial_state(), initial_state(), initial_state()
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        for _ in cutlass.range(run_tiles(spec, shared, queue_state), unroll=1):
            shared.acc.acquire(acc_state)
            acc = tmem + accumulator(spec, acc_state) * spec.second_acc_column
            state = multiply_tile(spec, shared, state, tmem, acc, chunk_count(spec, args, work))
            with cute.arch.elect_one():
                tcgen05.commit(shared.acc.full.address(acc_state), pair, spec.tile_ctas)
            acc_state = shared.acc.after(acc_state)
        work, queue_state = next_work(shared.queue, queue_state)
    if const_expr(spec.tile_ctas == 2):
        cluster.await_readers(shared.acc, acc_state)


@cute.jit
def report_stage(stages: Ring, state: PipelineState, rank: Int32) -> None:
    """Waits until a stage of a pair's second CTA is full, and tells the first CTA."""
    stages.full.wait(state)
    release_to_async_proxy()
    with cute.arch.elect_one():
        cluster.arrive_in(rank - 1, stages.full.address(state))


@cute.jit
def report_stages(spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, rank: Int32) -> None:
    """Plain bulk copies and `cp.async` can signal only their own CTA, so this passes it on."""
    queue_state, state = initial_state(), initial_state()
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        stages = run_tiles(spec, shared, queue_state) * stage_count(args.k_chunks)
        for _ in cutlass.range(stages, unroll=1):
            report_stage(shared.stages, state, rank)
            state = shared.stages.after(state)
        work, queue_state = next_work(shared.queue, queue_state)
