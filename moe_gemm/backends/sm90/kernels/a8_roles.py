"""What the helper warp and the math warps do when the activations have 8 bits."""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import finalize, ptx
from moe_gemm.backends.cutedsl.kernels.handover import announce_tile
from moe_gemm.backends.cutedsl.kernels.parts import chunk_count, verdict_at
from moe_gemm.backends.cutedsl.kernels.ring import Cursor, first_cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.sm90.kernels import a8_hidden, epilogues, outflow
from moe_gemm.backends.sm90.kernels.a8_mainloop import multiply_tile
from moe_gemm.backends.sm90.kernels.a8_spec import A8Spec
from moe_gemm.backends.sm90.kernels.shared import Shared, init_barriers
from moe_gemm.backends.sm90.kernels.spec import QUEUE_DEPTH
from moe_gemm.formats.geometry import MATRIX_SCALE_SLOTS, PANEL_ROWS, UNIT_ROWS

CLEARS_PER_CHUNK = 8
"""Stores that clear the output, for each chunk of a tile's K. They fit in the tile's shadow."""
ALL_CLEARS = 1 << 30


@cute.jit
def set_up(spec: Constexpr[A8Spec], shared: Shared) -> None:
    """Before the roles part."""
    if const_expr(spec.decoder.folding is not None):
        spec.decoder.code.fill_table(spec, shared.staging + spec.table_offset)
    if const_expr(spec.is_fc1):
        if cute.arch.thread_idx()[0] < QUEUE_DEPTH:
            shared.prepared.init(cute.arch.thread_idx()[0], 1)
    init_barriers(spec, shared)


def fetch_factors(spec: A8Spec, args: GemmArgs, work: Work) -> list[list[Float32]]:
    """A lane's share of each panel's factors."""
    if not spec.factor_bytes:
        return []
    expert = work.expert * (args.panels * PANEL_ROWS + MATRIX_SCALE_SLOTS)
    first = args.global_scales + Int64(expert) * 4 + Int64(cute.arch.lane_idx() * 16)
    panels = (
        cutlass.min(work.block * spec.panels + i, args.panels - 1) for i in range(spec.panels)
    )
    return [ptx.load(first + Int64(panel * PANEL_ROWS * 4), 4, Float32) for panel in panels]


def leave_factors(panels: list[list[Float32]], target: Int32) -> None:
    """Puts them where the math warps look."""
    for index, factors in enumerate(panels):
        ptx.store(target + index * PANEL_ROWS * 4 + cute.arch.lane_idx() * 16, *factors)


def own_factors(spec: A8Spec, factors: Int32, warp: Int32) -> list[Float32]:
    """For a math thread's two rows of each unit."""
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
    """Their place in a queue slot."""
    return slot + (spec.queue_slot_bytes - spec.factor_bytes)


def prepare_fc2(spec: A8Spec, args: GemmArgs, fc2: Fc2Args, work: Work, slot: Int32) -> None:
    """Routes the rows, and leaves the factors."""
    factors = fetch_factors(spec, args, work)
    finalize.route_tile(spec, args, fc2, work, slot, False)
    leave_factors(factors, fc2_factors(spec, slot))


def stored_work(shared: Shared, work: Work, place: Cursor) -> Work:
    """As `epilogues.whole_sums` gave it to the math warps."""
    if shared.verdicts is None:
        return work
    return work._replace(rows=work.rows * ptx.load(verdict_at(shared.verdicts, place))[0])


@cute.jit
def assist_fc1(spec: Constexpr[A8Spec], args: GemmArgs, fc1: Fc1Args, shared: Shared) -> None:
    """A tile is prepared after the last has been quantised, which also frees the staging area."""
    place, cleared = first_cursor(), Int32(0)
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        prepare_fc1(spec, args, fc1, work, shared.staging + spec.result_bytes)
        shared.prepared.arrive_for_warp(place)
        cleared = finalize.clear_slice(args, fc1, cleared, args.k_chunks * CLEARS_PER_CHUNK)
        shared.epilogue.wait(place)
        a8_hidden.quantize_tile(spec, args, stored_work(shared, work, place), shared.staging)
        cute.arch.sync_warp()
        announce_tile(args, work, place, shared.verdicts)
        work, place = next_work(shared.queue, place)
    finalize.clear_slice(args, fc1, cleared, Int32(ALL_CLEARS))


def assist(spec: A8Spec, args: GemmArgs, own: Fc1Args | Fc2Args, shared: Shared) -> None:
    """The helper warp's role."""
    if spec.is_fc1:
        assist_fc1(spec, args, own, shared)
    else:
        finalize.route_rows(spec, args, own, shared.queue, shared.epilogue, prepare_fc2)


def compute_tile(
    spec: A8Spec,
    args: GemmArgs,
    own: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
    work: Work,
    place: Cursor,
    cursor: Cursor,
    width: int,
) -> Cursor:
    """Multiplies a tile, and runs its epilogue."""
    sums, cursor = multiply_tile(spec, shared, cursor, warp, chunk_count(spec, args, work), width)
    work = epilogues.whole_sums(spec, args, shared, work, place, sums)
    if isinstance(own, Fc1Args):
        biases = epilogues.load_biases(spec, args, work, warp)
        shared.prepared.wait(place)
        prepared = shared.staging + spec.result_bytes
        factors, x_scales = own_factors(spec, prepared, warp), prepared + spec.factor_bytes
        a8_hidden.stage_hidden(spec, own, sums, x_scales, factors, biases, shared.staging, warp)
        shared.epilogue.arrive_for_warp(place)
    else:
        shared.epilogue.wait(place)
        slot = shared.queue.slot(place)
        factors = own_factors(spec, fc2_factors(spec, slot), warp)
        staging = shared.staging + warp * (spec.result_bytes // spec.math_warps)
        if spec.sends_rows:
            outflow.stage_rows(spec, args, shared, work, place, sums, factors, warp)
        else:
            epilogues.add_to_output(spec, args, own, work, sums, factors, slot, staging, warp)
    return cursor
