"""Runs the epilogue that FC2's tactic has chosen."""

from cutlass import Float32, Int32, cute

from moe_gemm.backends.cutedsl.kernels.persistent import bulk_epilogue, epilogues
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import Fc2Args, GemmArgs


def emit_tile(
    spec: PersistentSpec,
    args: GemmArgs,
    fc2: Fc2Args,
    shared: Shared,
    work: Work,
    queue_state: PipelineState,
    slot: Int32,
    acc: cute.Tensor,
    alphas: list[Float32],
    warp: Int32,
) -> None:
    """The tile's rows must have been routed. `alphas` scale a thread's weight rows in turn."""
    if spec.sends_rows:
        bulk_epilogue.stage_rows(spec, args, shared, work, queue_state, acc, alphas, warp)
    else:
        staging = shared.staging + warp * (spec.output_staging_bytes // spec.math_warps)
        epilogues.add_to_output(spec, args, fc2, work, acc, alphas, slot, staging, warp)
