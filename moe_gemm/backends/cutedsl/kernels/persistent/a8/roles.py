"""What the helper warp and the math warps do when the activations have 8 bits."""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import finalize, ptx
from moe_gemm.backends.cutedsl.kernels.persistent import epilogues
from moe_gemm.backends.cutedsl.kernels.persistent.a8 import hidden, rescale
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8Spec
from moe_gemm.backends.cutedsl.kernels.persistent.fc2_epilogue import emit_tile
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared, init_barriers
from moe_gemm.backends.cutedsl.kernels.persistent.spec import QUEUE_DEPTH
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_count, is_last_split_at
from moe_gemm.backends.cutedsl.kernels.tile_sync import announce_tile, progress_counter
from moe_gemm.formats.geometry import MATRIX_SCALE_SLOTS, PANEL_ROWS, UNIT_ROWS

CLEARS_PER_CHUNK = 8
"""Stores that clear the output, for each chunk of a tile's K. They fit in the tile's shadow."""
ALL_CLEARS = 1 << 30


@cute.jit
def set_up(spec: Constexpr[A8Spec], shared: Shared) -> None:
    """Fills the decoder's table and initialises the barriers, before warps take their roles."""
    if const_expr(spec.decoder.folding is not None):
        spec.decoder.code.fill_table(spec, shared.staging + spec.table_offset)
    if const_expr(spec.is_fc1):
        if cute.arch.thread_idx()[0] < QUEUE_DEPTH:
            shared.prepared.init(cute.arch.thread_idx()[0], 1)
    init_barriers(spec, shared)


def fetch_factors(spec: A8Spec, args: GemmArgs, work: Work) -> list[list[Float32]]:
    """Loads a lane's share of each panel's factors."""
    if not spec.factor_bytes:
        return []
    expert = work.expert * (args.panels * PANEL_ROWS + MATRIX_SCALE_SLOTS)
    first = args.global_scales + Int64(expert) * 4 + Int64(cute.arch.lane_idx() * 16)
    panels = (
        cutlass.min(work.block * spec.panels + i, args.panels - 1) for i in range(spec.panels)
    )
    return [ptx.load(first + Int64(panel * PANEL_ROWS * 4), 4, Float32) for panel in panels]


def leave_factors(panels: list[list[Float32]], target: Int32) -> None:
    """Stores the fetched factors where the math warps read them."""
    for index, factors in enumerate(panels):
        ptx.store(target + index * PANEL_ROWS * 4 + cute.arch.lane_idx() * 16, *factors)


def own_factors(spec: A8Spec, factors: Int32, warp: Int32) -> list[Float32]:
    """Loads the factors of a math thread's two rows of each unit."""
    span = spec.warp_units * UNIT_ROWS if spec.factor_bytes else 0
    first = factors + (warp * span + (cute.arch.lane_idx() >> 2)) * 4
    return [ptx.load(first + row * 4, kind=Float32)[0] for row in range(0, span, 8)]


def prepare_fc1(spec: A8Spec, args: GemmArgs, fc1: Fc1Args, work: Work, target: Int32) -> None:
    """Leaves the factors, and then the scale of each row's token."""
    factors = fetch_factors(spec, args, work)
    indices = [cute.arch.lane_idx() + at for at in range(0, spec.token_tile, WARP)]
    rows = [work.first_row + cutlass.min(index, work.rows - 1) for index in indices]
    tokens = [ptx.load(args.row_tokens + Int64(row) * 4)[0] for row in rows]
    scales = [ptx.load(fc1.x_block_scales + Int64(token) * 4)[0] for token in tokens]
    leave_factors(factors, target)
    for index, scale in zip(indices, scales, strict=True):
        ptx.store_if(index < spec.token_tile, target + spec.factor_bytes + 4 * index, scale)


def fc2_factors(spec: A8Spec, slot: Int32) -> Int32:
    """The address of the weight rows' factors in a queue slot."""
    return slot + (spec.queue_slot_bytes - spec.factor_bytes)


def scale_routes(spec: A8Spec, args: GemmArgs, fc2: Fc2Args, work: Work, slot: Int32) -> None:
    """Multiplies the factor of each row, which this same lane has stored, by its token's scale."""
    ptx.await_count(progress_counter(args, work), fc2.fc1_blocks)
    indices = [cute.arch.lane_idx() + at for at in range(0, spec.token_tile, WARP)]
    first = rescale.token_scales(args, work)
    addresses = [first + Int64(4 * cutlass.min(index, work.rows - 1)) for index in indices]
    scales = [ptx.load(address, kind=Float32)[0] for address in addresses]
    for index, scale in zip(indices, scales, strict=True):
        factor = finalize.row_factors(slot) + 4 * index
        ptx.store_if(index < work.rows, factor, ptx.load(factor, kind=Float32)[0] * scale)


def prepare_fc2(spec: A8Spec, args: GemmArgs, fc2: Fc2Args, work: Work, slot: Int32) -> None:
    """Routes the rows, and leaves the factors."""
    factors = fetch_factors(spec, args, work)
    finalize.route_tile(spec, args, fc2, work, slot, False)
    leave_factors(factors, fc2_factors(spec, slot))
    if spec.is_rescaled:
        scale_routes(spec, args, fc2, work, slot)


def stored_work(shared: Shared, work: Work, queue_state: PipelineState) -> Work:
    """Returns the work with no rows if another split of K stores the tile."""
    if shared.is_last_split is None:
        return work
    return work._replace(
        rows=work.rows * ptx.load(is_last_split_at(shared.is_last_split, queue_state))[0]
    )


@cute.jit
def assist_fc1(spec: Constexpr[A8Spec], args: GemmArgs, fc1: Fc1Args, shared: Shared) -> None:
    """A tile is prepared after the last has been quantised, which also frees the staging area."""
    queue_state, cleared = initial_state(), Int32(0)
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        prepare_fc1(spec, args, fc1, work, shared.staging + spec.result_bytes)
        shared.prepared.arrive_for_warp(queue_state)
        cleared = finalize.clear_slice(args, fc1, cleared, args.k_chunks * CLEARS_PER_CHUNK)
        shared.epilogue.wait(queue_state)
        hidden.quantize_tile(spec, args, stored_work(shared, work, queue_state), shared.staging)
        cute.arch.sync_warp()
        announce_tile(args, work, queue_state, shared.is_last_split)
        work, queue_state = next_work(shared.queue, queue_state)
    finalize.clear_slice(args, fc1, cleared, Int32(ALL_CLEARS))


def assist(spec: A8Spec, args: GemmArgs, op_args: Fc1Args | Fc2Args, shared: Shared) -> None:
    """The helper warp's role."""
    if spec.is_fc1:
        assist_fc1(spec, args, op_args, shared)
    else:
        finalize.route_rows(spec, args, op_args, shared.queue, shared.epilogue, prepare_fc2)


def compute_tile(
    spec: A8Spec,
    args: GemmArgs,
    op_args: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
    work: Work,
    queue_state: PipelineState,
    state: PipelineState,
    width: int,
) -> PipelineState:
    """Multiplies a tile, and runs its epilogue."""
    acc, state = spec.mainloop.multiply_tile(
        spec, shared, state, warp, chunk_count(spec, args, work), width
    )
    work = epilogues.whole_tile(spec, args, shared, work, queue_state, acc)
    if isinstance(op_args, Fc1Args):
        biases = epilogues.load_biases(spec, args, work, warp)
        shared.prepared.wait(queue_state)
        prepared = shared.staging + spec.result_bytes
        factors, x_scales = own_factors(spec, prepared, warp), prepared + spec.factor_bytes
        hidden.stage_hidden(spec, op_args, acc, x_scales, factors, biases, shared.staging, warp)
        shared.epilogue.arrive_for_warp(queue_state)
    else:
        shared.epilogue.wait(queue_state)
        slot = shared.queue.slot(queue_state)
        factors = own_factors(spec, fc2_factors(spec, slot), warp)
        emit_tile(spec, args, op_args, shared, work, queue_state, slot, acc, factors, warp)
    return state
