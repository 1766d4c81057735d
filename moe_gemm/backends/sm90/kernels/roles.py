"""What the helper warp and the math warps do when the activations have 16 bits."""

from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels.activations import load_fc1_alphas
from moe_gemm.backends.cutedsl.kernels.finalize import clear_output, fc2_alpha, route_rows
from moe_gemm.backends.cutedsl.kernels.handover import announce_tiles
from moe_gemm.backends.cutedsl.kernels.parts import chunk_count
from moe_gemm.backends.cutedsl.kernels.ring import Cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.sm90.kernels import epilogues, outflow
from moe_gemm.backends.sm90.kernels.mainloop import multiply_tile
from moe_gemm.backends.sm90.kernels.shared import Shared, init_barriers
from moe_gemm.backends.sm90.kernels.spec import Sm90Spec

set_up = init_barriers


def assist(spec: Sm90Spec, args: GemmArgs, own: Fc1Args | Fc2Args, shared: Shared) -> None:
    """The helper warp's role."""
    if spec.is_fc1:
        clear_output(args, own)
        announce_tiles(args, shared.queue, shared.epilogue, shared.verdicts)
    else:
        route_rows(spec, args, own, shared.queue, shared.epilogue)


@cute.jit
def compute_tile(
    spec: Constexpr[Sm90Spec],
    args: GemmArgs,
    own: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
    work: Work,
    place: Cursor,
    cursor: Cursor,
    width: Constexpr[int],
) -> Cursor:
    """Each width has its own epilogue: with a shared one, the sums would be held twice."""
    staging = shared.staging + warp * (spec.staging_bytes // spec.math_warps)
    chunks = chunk_count(spec, args, work)
    if const_expr(spec.is_fc1):
        assert isinstance(own, Fc1Args)
        alphas = load_fc1_alphas(spec.epilogue, args, own, work, w4a4=spec.w4a4)
        sums, cursor = multiply_tile(spec, shared.stages, cursor, warp, chunks, width)
        work = epilogues.whole_sums(spec, args, shared, work, place, sums)
        epilogues.store_hidden(spec, args, own, work, sums, alphas, staging, warp)
        shared.epilogue.arrive_for_warp(place)
    else:
        assert isinstance(own, Fc2Args)
        sums, cursor = multiply_tile(spec, shared.stages, cursor, warp, chunks, width)
        work = epilogues.whole_sums(spec, args, shared, work, place, sums)
        shared.epilogue.wait(place)
        slot = shared.queue.slot(place)
        alphas = [fc2_alpha(args, own, work)] if const_expr(spec.biased) else []
        if const_expr(spec.sends_rows):
            outflow.stage_rows(spec, args, shared, work, place, sums, alphas, warp)
        else:
            epilogues.add_to_output(spec, args, own, work, sums, alphas, slot, staging, warp)
    return cursor
