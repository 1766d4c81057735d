"""FC2's weighted sum. A warp of FC1 clears the output, and one of FC2 routes the rows."""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.ring import Barriers, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import (
    WARP,
    WORK_BYTES,
    Fc1Args,
    Fc2Args,
    GemmArgs,
    TileShape,
)

ROUTED_AT_ONCE = 4 * WARP
"""Rows whose loads are in flight together. Each takes a lane's registers."""


def row_factors(slot: Int32) -> Int32:
    """The address of each row's factor, which follows the work in a queue slot."""
    return slot + WORK_BYTES


def row_targets(slot: Int32, cta_rows: int) -> Int32:
    """The address of each row's output row number, which follows the factors."""
    return row_factors(slot) + 4 * cta_rows


@cute.jit
def clear_output(args: GemmArgs, fc1: Fc1Args) -> None:
    """One warp of each FC1 CTA zeroes its share while the others compute."""
    offset = Int64(cute.arch.block_idx()[0] * WARP + cute.arch.lane_idx()) * 16
    while offset < fc1.clear_bytes:
        ptx.store(fc1.clear + offset, *[Int32(0)] * 4)
        offset += cute.arch.grid_dim()[0] * WARP * 16
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        ptx.publish(args.counters + specs.CLEARED_CTAS)


@cute.jit
def clear_slice(args: GemmArgs, fc1: Fc1Args, done: Int32, stores: Int32) -> Int32:
    """`clear_output` in slices, for a warp with other duties. Returns the new `done`."""
    stride = Int64(cute.arch.grid_dim()[0] * WARP * 16)
    if done * stride <= fc1.clear_bytes:
        offset = done * stride + Int64(cute.arch.block_idx()[0] * WARP + cute.arch.lane_idx()) * 16
        done += stores
        end = cutlass.min(done * stride, fc1.clear_bytes)
        while offset < end:
            ptx.store(fc1.clear + offset, *[Int32(0)] * 4)
            offset += stride
        cute.arch.sync_warp()
        if done * stride > fc1.clear_bytes:
            with cute.arch.elect_one():
                ptx.publish(args.counters + specs.CLEARED_CTAS)
    return done


def fc2_alpha(args: GemmArgs, fc2: Fc2Args, work: Work) -> Float32:
    """What turns a sum into the expert's result."""
    alpha = ptx.load(args.global_scales + Int64(work.expert) * 4, kind=Float32)[0]
    scale_at = fc2.input_scales + specs.HIDDEN_SCALE
    hidden_scale = ptx.load_if(fc2.input_scales != 0, scale_at, [Float32(1.0)])[0]
    return alpha * (hidden_scale * fc2.weight_scale)


def route_batch(
    spec: TileShape,
    args: GemmArgs,
    fc2: Fc2Args,
    work: Work,
    slot: Int32,
    first: Int32,
    has_alpha: bool,
) -> None:
    """Two round trips: all the routes, then all their weights. Padding repeats the last row."""
    indices = [first + at for at in range(0, min(spec.cta_rows, ROUTED_AT_ONCE), WARP)]
    rows = [work.first_row + cutlass.min(index, work.rows - 1) for index in indices]
    routes = [ptx.load(fc2.row_routes + Int64(row) * 4)[0] for row in rows]
    targets = rows
    if spec.epilogue == "atomic":
        targets = [ptx.load(args.row_tokens + Int64(row) * 4)[0] for row in rows]
    alpha = fc2_alpha(args, fc2, work) if has_alpha and not spec.biased else Float32(1.0)
    weights = [ptx.load(fc2.route_weights + Int64(route) * 4, kind=Float32)[0] for route in routes]
    for index, weight, target in zip(indices, weights, targets, strict=True):
        ptx.store_if(index < work.rows, row_factors(slot) + 4 * index, weight * alpha)
        ptx.store_if(index < work.rows, row_targets(slot, spec.cta_rows) + 4 * index, target)


@cute.jit
def route_tile(
    spec: Constexpr[TileShape],
    args: GemmArgs,
    fc2: Fc2Args,
    work: Work,
    slot: Int32,
    has_alpha: Constexpr[bool] = True,
) -> None:
    """Writes the factor and the target of each row. Without a bias, the factor includes alpha."""
    for first in cutlass.range(cute.arch.lane_idx(), work.rows, ROUTED_AT_ONCE, unroll=1):
        route_batch(spec, args, fc2, work, slot, first, has_alpha)


@cute.jit
def route_rows(
    spec: Constexpr[TileShape],
    args: GemmArgs,
    fc2: Fc2Args,
    queue: Ring,
    routed: Barriers,
    prepare: Constexpr[Callable[..., None]] = route_tile,
) -> None:
    """An FC2 warp's role. No epilogue starts before the output has been cleared."""
    ptx.await_count(args.counters + specs.CLEARED_CTAS, fc2.fc1_ctas)
    queue_state = initial_state()
    work = receive_work(queue, queue_state)
    while work.rows > 0:
        prepare(spec, args, fc2, work, queue.slot(queue_state))
        routed.arrive_for_warp(queue_state)
        work, queue_state = next_work(queue, queue_state)
    # Whoever waits for FC2 may then count on FC1 having ended too.
    cute.arch.griddepcontrol_wait()


def emit_if(spec: TileShape, wanted: Boolean, address: Int64, words: list[Uint32]) -> None:
    """Adds packed results to the output, or stores them for the ordered sum."""
    if spec.epilogue == "atomic":
        ptx.add_pairs_if(wanted, address, words, spec.dtype)
    else:
        ptx.store_if(wanted, address, *words)
