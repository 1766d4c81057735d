"""What the helper warp and the math warps do when the activations have 16 bits."""

from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels.activations import load_fc1_alphas
from moe_gemm.backends.cutedsl.kernels.finalize import clear_output, fc2_alpha, route_rows
from moe_gemm.backends.cutedsl.kernels.persistent import epilogues
from moe_gemm.backends.cutedsl.kernels.persistent.a16.spec import A16Spec
from moe_gemm.backends.cutedsl.kernels.persistent.fc2_epilogue import emit_tile
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared, init_barriers
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_count
from moe_gemm.backends.cutedsl.kernels.tile_sync import announce_tiles

set_up = init_barriers


def assist(spec: A16Spec, args: GemmArgs, op_args: Fc1Args | Fc2Args, shared: Shared) -> None:
    """The helper warp's role."""
    if spec.is_fc1:
        clear_output(args, op_args)
        announce_tiles(args, shared.queue, shared.epilogue, shared.is_last_split)
    else:
        route_rows(spec, args, op_args, shared.queue, shared.epilogue)


@cute.jit
def compute_tile(
    spec: Constexpr[A16Spec],
    args: GemmArgs,
    op_args: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
    work: Work,
    queue_state: PipelineState,
    state: PipelineState,
    width: Constexpr[int],
) -> PipelineState:
    """Each width has its own epilogue: with a shared one, the sums would be held twice."""
    staging = shared.staging + warp * (spec.staging_bytes // spec.math_warps)
    chunks = chunk_count(spec, args, work)
    if const_expr(spec.is_fc1):
        assert isinstance(op_args, Fc1Args)
        alphas = load_fc1_alphas(spec.epilogue, args, op_args, work, w4a4=spec.w4a4)
        acc, state = spec.mainloop.multiply_tile(spec, shared.stages, state, warp, chunks, width)
        work = epilogues.whole_tile(spec, args, shared, work, queue_state, acc)
        spec.hidden.store_hidden(spec, args, op_args, work, acc, alphas, staging, warp)
        shared.epilogue.arrive_for_warp(queue_state)
    else:
        assert isinstance(op_args, Fc2Args)
        acc, state = spec.mainloop.multiply_tile(spec, shared.stages, state, warp, chunks, width)
        work = epilogues.whole_tile(spec, args, shared, work, queue_state, acc)
        shared.epilogue.wait(queue_state)
        slot = shared.queue.slot(queue_state)
        alphas = [fc2_alpha(args, op_args, work)] if const_expr(spec.biased) else []
        emit_tile(spec, args, op_args, shared, work, queue_state, slot, acc, alphas, warp)
    return state
