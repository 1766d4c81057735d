"""FC1 and FC2: one persistent, warp-specialised GEMM with two token loaders and two epilogues."""

from dataclasses import replace

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.finalize import clear_output, route_rows
from moe_gemm.backends.cutedsl.kernels.gather import gather_tokens
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.tile_sync import announce_tiles, start_fc2_if
from moe_gemm.backends.sm100.kernels import loaders, tcgen05
from moe_gemm.backends.sm100.kernels.drain import Drain
from moe_gemm.backends.sm100.kernels.mainloop import multiply_tiles, report_stages
from moe_gemm.backends.sm100.kernels.schedule import schedule
from moe_gemm.backends.sm100.kernels.shared import Shared, carve_shared, init_barriers
from moe_gemm.backends.sm100.kernels.spec import (
    EPILOGUE_WARPS,
    FIRST_SCALE_WARP,
    HELPER_WARP,
    MMA_WARP,
    SCHEDULER_WARP,
    WEIGHT_WARP,
    Sm100Spec,
)
from moe_gemm.formats.geometry import IMAGE_SCALE_BYTES, STEP_CODE_BYTES


def synchronise(ctas: int) -> None:
    """Orders the uses of tensor memory in so many CTAs; in one, all other accesses too."""
    tcgen05.fence_before_sync()
    if ctas > 1:
        cluster.meet()
    else:
        cute.arch.sync_threads()
    tcgen05.fence_after_sync()


@cute.jit
def feed(
    spec: Constexpr[Sm100Spec],
    args: GemmArgs,
    op_args: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
    rank: Int32,
) -> None:
    """The roles that do not touch tensor memory."""
    if warp == SCHEDULER_WARP:
        with cute.arch.elect_one():
            schedule(spec, args, shared, rank)
    elif warp == WEIGHT_WARP:
        loaders.load_weights(spec, args, shared, rank)
    elif const_expr(spec.is_fc1):
        if warp == HELPER_WARP:
            clear_output(args, op_args)
            announce_tiles(args, shared.queue, shared.epilogue, shared.is_last_split)
        elif warp < FIRST_SCALE_WARP:
            codes = replace(shared.stages, data=shared.stages.data + IMAGE_SCALE_BYTES)
            gather_tokens(spec, args, op_args, shared.queue, codes, STEP_CODE_BYTES)
        else:
            loaders.gather_scales(spec, args, op_args, shared)
    elif warp == HELPER_WARP:
        route_rows(spec, args, op_args, shared.queue, shared.epilogue)
    else:
        loaders.load_hidden(spec, args, op_args, shared, rank)


@cute.kernel
def gemm(spec: Constexpr[Sm100Spec], args: GemmArgs, op_args: Fc1Args | Fc2Args) -> None:
    """FC1 waits for the sort before it lets FC2 start, so FC2 may read the sort's tables."""
    ptx.keep_parameters(args, op_args)
    shared = carve_shared(spec)
    warp = Int32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
    rank = cluster.own_rank() if const_expr(spec.cluster_ctas > 1) else Int32(0)
    init_barriers(spec, shared, rank)
    if const_expr(spec.cluster_ctas > 1):
        # The CTAs use each other's barriers, and a pair allocates together.
        cluster.meet()
    if warp == MMA_WARP:
        tcgen05.allocate(shared.tmem_address, spec.tmem_columns, spec.tile_ctas)
    synchronise(1)
    tmem = Int32(cute.arch.make_warp_uniform(ptx.load(shared.tmem_address)[0]))
    if const_expr(spec.is_fc1):
        cute.arch.griddepcontrol_wait()
        assert isinstance(op_args, Fc1Args)
        start_fc2_if(op_args.overlaps_fc2)
    else:
        cute.arch.griddepcontrol_launch_dependents()

    if warp < EPILOGUE_WARPS:
        Drain(spec, args, op_args, shared, tmem + (warp * WARP << 16), warp, rank).drain_tiles()
    elif warp != MMA_WARP:
        feed(spec, args, op_args, shared, warp, rank)
    elif rank & (spec.tile_ctas - 1) == 0:
        multiply_tiles(spec, args, shared, tmem, rank)
    elif const_expr(spec.tile_ctas == 2):
        report_stages(spec, args, shared, rank)

    cute.arch.sync_warp()
    synchronise(spec.cluster_ctas)
    if warp == MMA_WARP:
        tcgen05.free(tmem, spec.tmem_columns, spec.tile_ctas)


@cute.jit
def launch(
    spec: Constexpr[Sm100Spec], values: tuple, op_values: tuple, grid: Int32, stream: CUstream
) -> None:
    """Launches the kernel."""
    gemm.set_name_prefix(spec.name)
    gemm(spec, GemmArgs(*values), spec.arguments[1](*op_values)).launch(
        grid=(grid, 1, 1),
        block=(spec.threads, 1, 1),
        cluster=(spec.cluster_ctas, 1, 1),
        smem=spec.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
        preferred_smem_carveout=100,
    )
