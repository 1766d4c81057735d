"""FC2's epilogue by bulk copies, which run while the math warps multiply the next tile.

The math warps leave a whole tile in shared memory, a row for each token. A spare warp then has
the copy engine add each row to the output, or store it for the ordered sum.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.finalize import row_targets
from moe_gemm.backends.cutedsl.kernels.persistent.epilogues import load_biases, weigh_group
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc2Args, GemmArgs
from moe_gemm.formats.geometry import ROW_GROUP, UNIT_ROWS


def stage_rows(
    spec: PersistentSpec,
    args: GemmArgs,
    shared: Shared,
    work: Work,
    queue_state: PipelineState,
    acc: cute.Tensor,
    alphas: list[Float32],
    warp: Int32,
) -> None:
    """The math warps leave their weighted results in the staging area."""
    lane, slot = cute.arch.lane_idx(), shared.queue.slot(queue_state)
    column = warp * (spec.warp_units * UNIT_ROWS) + (lane & 24)
    first = shared.staging + (lane & 7) * spec.staged_row_bytes + 2 * column
    biases = load_biases(spec, args, work, warp)
    for group in range(acc.shape[0] // 4):
        fragments = weigh_group(spec, acc, slot, group, alphas, biases)
        ptx.store_transposed(first + group * ROW_GROUP * spec.staged_row_bytes, fragments)
    cute.arch.fence_view_async_shared()
    shared.prepared.arrive_for_warp(queue_state)


def _send_row(spec: PersistentSpec, target: Int64, source: Int32, size: Int32) -> None:
    opcode = "cp.async.bulk.global.shared::cta.bulk_group"
    if spec.epilogue == "atomic":
        kind = ptx.PTX_TYPES[spec.dtype]
        opcode = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.{kind}"
    ptx.asm(f"{opcode} [$0], [$1], $2;", [target, source, size])


@cute.jit
def send_rows(spec: Constexpr[PersistentSpec], fc2: Fc2Args, shared: Shared) -> None:
    """The spare warp's role. Its arrival on `epilogue` says that the staging area is free."""
    queue_state = initial_state()
    shared.epilogue.arrive_for_warp(queue_state)
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        column = work.block * spec.n_tile
        size = 2 * cutlass.min(fc2.out_width - column, spec.n_tile)
        targets = row_targets(shared.queue.slot(queue_state), spec.token_tile)
        shared.prepared.wait(queue_state)
        # FC1 cleared the output through the generic proxy.
        ptx.asm("fence.proxy.async.global;")
        for row in cutlass.range(cute.arch.lane_idx(), work.rows, WARP, unroll=1):
            target = ptx.load(targets + 4 * row)[0]
            address = ptx.row_address(fc2.out + Int64(column) * 2, target, fc2.out_width * 2)
            _send_row(spec, address, shared.staging + row * spec.staged_row_bytes, size)
        ptx.asm("cp.async.bulk.commit_group;")
        ptx.asm("cp.async.bulk.wait_group.read 0;")
        shared.epilogue.arrive_for_warp(shared.queue.after(queue_state))
        work, queue_state = next_work(shared.queue, queue_state)
    ptx.asm("cp.async.bulk.wait_group 0;")
