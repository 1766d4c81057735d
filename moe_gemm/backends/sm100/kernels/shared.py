"""A CTA's shared memory and its barriers."""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.cluster import MAIL_DEPTH, MAIL_SLOT_BYTES, across_ctas
from moe_gemm.backends.cutedsl.kernels.ring import BARRIER_BYTES, Barriers, Ring
from moe_gemm.backends.cutedsl.kernels.specs import GATHER_THREADS, SPLIT_FLAG_BYTES
from moe_gemm.backends.sm100.kernels.spec import EPILOGUE_WARPS, Sm100Spec


@dataclass(frozen=True)
class Shared:
    """For each queue slot, `epilogue` and `due` have a barrier; `runs` and `is_last_split` a word.

    Attributes:
        stages: The operands.
        queue: This CTA's work.
        acc: Only barriers: the accumulators are in tensor memory.
        mail: Tickets, from the cluster's first CTA to the others.
        epilogue: In FC1 "the tile is stored", in FC2 "its rows are routed".
        due: "It is time to draw the next ticket."
        runs: How many tiles FC2's work stands for.
        staging: The epilogue warps' own.
        tmem_address: Where the allocation of tensor memory leaves its result.
        is_last_split: Under split-K, the flags of `split_k.reduce_splits`.
    """

    stages: Ring
    queue: Ring
    acc: Ring
    mail: Ring
    epilogue: Barriers
    due: Barriers
    runs: Int32
    staging: Int32
    tmem_address: Int32
    is_last_split: Int32 | None


def carve_shared(spec: Sm100Spec) -> Shared:
    """Lays out `spec.shared_bytes`."""
    base, used = ptx.shared_base(), 0

    def take(size: int) -> Int32:
        nonlocal used
        used += size
        assert used <= spec.shared_bytes
        return base + (used - size)

    def ring(data: Int32, depth: int, slot_bytes: int, ctas: int = 1) -> Ring:
        local = Ring.at(data, take(2 * depth * BARRIER_BYTES), depth, slot_bytes)
        return across_ctas(local) if ctas > 1 else local

    stages = take(spec.stages * spec.stage_bytes)
    staging = take(EPILOGUE_WARPS * spec.warp_staging_bytes)
    queue = take(spec.queue_depth * spec.queue_slot_bytes)
    return Shared(
        ring(stages, spec.stages, spec.stage_bytes, spec.cluster_ctas),
        ring(queue, spec.queue_depth, spec.queue_slot_bytes),
        ring(base, 1 if spec.accs_overlap else 2, 0, spec.tile_ctas),
        ring(take(MAIL_DEPTH * MAIL_SLOT_BYTES), MAIL_DEPTH, MAIL_SLOT_BYTES, spec.cluster_ctas),
        Barriers(take(spec.queue_depth * BARRIER_BYTES)),
        Barriers(take(spec.queue_depth * BARRIER_BYTES)),
        take(spec.queue_depth * 4),
        staging,
        take(4),
        take(spec.queue_depth * SPLIT_FLAG_BYTES) if spec.splits_k else None,
    )


@cute.jit
def init_barriers(spec: Constexpr[Sm100Spec], shared: Shared, rank: Int32) -> None:
    """Thread s sets up slot s of each ring."""
    slot = cute.arch.thread_idx()[0]
    loaders = 1 + (2 * GATHER_THREADS if const_expr(spec.is_fc1) else 1)
    if slot < spec.stages:
        # The first CTA of a pair also hears from the second that its stage is full.
        shared.stages.full.init(slot, loaders + (~rank & (spec.tile_ctas - 1)))
        shared.stages.empty.init(slot, spec.cluster_n)
    if slot < spec.queue_depth:
        shared.queue.full.init(slot, 1)
        shared.queue.empty.init(slot, spec.warps - 1)
        shared.epilogue.init(slot, EPILOGUE_WARPS if const_expr(spec.is_fc1) else 1)
        shared.due.init(slot, 1)
    if slot < shared.acc.depth:
        shared.acc.full.init(slot, 1)
        shared.acc.empty.init(slot, EPILOGUE_WARPS * spec.tile_ctas)
    if const_expr(spec.cluster_ctas > 1):
        if slot < MAIL_DEPTH:
            shared.mail.full.init(slot, 1)
            shared.mail.empty.init(slot, spec.cluster_ctas - 1)
    cute.arch.mbarrier_init_fence()
