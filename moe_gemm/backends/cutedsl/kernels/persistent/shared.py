"""A CTA's shared memory."""

from dataclasses import dataclass, replace

from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.persistent.pair import Pair, PairBarriers
from moe_gemm.backends.cutedsl.kernels.persistent.spec import (
    PAIR_BYTES,
    QUEUE_DEPTH,
    PersistentSpec,
)
from moe_gemm.backends.cutedsl.kernels.ring import BARRIER_BYTES, Barriers, Ring
from moe_gemm.backends.cutedsl.kernels.specs import GATHER_THREADS, WARP


@dataclass(frozen=True)
class Shared:
    """`stages` and `tokens` are one ring, as the weights and as the tokens see it.

    `epilogue` has a barrier per queue slot: in FC1 "the tile is stored", in FC2 "its rows are
    routed". `prepared` is for an FC1 whose epilogue also waits for the helper warp, and for an FC2
    whose rows wait to be sent. Where K is split, `is_last_split` has a word per queue slot, for
    `split_k.reduce_splits`. `pair` is for a kernel that multicasts.
    """

    stages: Ring
    tokens: Ring
    queue: Ring
    epilogue: Barriers
    prepared: Barriers
    staging: Int32
    is_last_split: Int32 | None
    pair: Pair | None


def carve_shared(spec: PersistentSpec) -> Shared:
    """Lays out `spec.shared_bytes`."""
    tokens = ptx.shared_base()
    stages = tokens + spec.stages * spec.tokens_apart_bytes
    staging = stages + spec.stages * spec.stage_bytes
    queue = staging + spec.staging_bytes
    stage_barriers = queue + QUEUE_DEPTH * spec.queue_slot_bytes
    queue_barriers = stage_barriers + 2 * spec.stages * BARRIER_BYTES
    ring = Ring.at(stages, stage_barriers, spec.stages, spec.stage_bytes)
    return Shared(
        replace(ring, full=PairBarriers(stage_barriers)) if spec.multicasts else ring,
        Ring.at(tokens, stage_barriers, spec.stages, spec.tokens_apart_bytes or spec.stage_bytes),
        Ring.at(queue, queue_barriers, QUEUE_DEPTH, spec.queue_slot_bytes),
        Barriers(queue_barriers + 2 * QUEUE_DEPTH * BARRIER_BYTES),
        Barriers(queue_barriers + 3 * QUEUE_DEPTH * BARRIER_BYTES),
        staging,
        queue_barriers + 4 * QUEUE_DEPTH * BARRIER_BYTES if spec.splits_k else None,
        Pair.at(tokens + (spec.shared_bytes - PAIR_BYTES)) if spec.multicasts else None,
    )


@cute.jit
def init_barriers(spec: Constexpr[PersistentSpec], shared: Shared) -> None:
    """Thread s sets up slot s of each ring."""
    slot = cute.arch.thread_idx()[0]
    token_warps = GATHER_THREADS // WARP if const_expr(spec.is_fc1) else 1
    if slot < spec.stages:
        shared.stages.full.init(slot, 1 + (GATHER_THREADS if const_expr(spec.is_fc1) else 1))
        shared.stages.empty.init(slot, spec.math_warps)
    if slot < QUEUE_DEPTH:
        shared.queue.full.init(slot, 1)
        shared.queue.empty.init(slot, spec.math_warps + 1 + token_warps + spec.sends_rows)
        arrivals = spec.math_warps if const_expr(spec.is_fc1) else 1 + spec.sends_rows
        shared.epilogue.init(slot, arrivals)
        if const_expr(spec.sends_rows):
            shared.prepared.init(slot, spec.math_warps)
    if const_expr(spec.multicasts):
        assert shared.pair is not None
        shared.pair.init(slot, spec.stages)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if const_expr(spec.multicasts):
        cluster.meet()
