"""FC1 and FC2: one persistent, warp-specialised GEMM with two token loaders and two epilogues.

What depends on the width of the activations is in `spec.roles`.
"""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.gather import gather_tokens
from moe_gemm.backends.cutedsl.kernels.handover import load_hidden
from moe_gemm.backends.cutedsl.kernels.parts import chunk_range, find_part
from moe_gemm.backends.cutedsl.kernels.prefetch import prefetch_weights
from moe_gemm.backends.cutedsl.kernels.ring import first_cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import (
    Work,
    at_fitting_width,
    find_work,
    next_work,
    receive_work,
    send_work,
)
from moe_gemm.backends.cutedsl.kernels.specs import Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.sm90.kernels.outflow import send_rows
from moe_gemm.backends.sm90.kernels.shared import Shared, carve_shared
from moe_gemm.backends.sm90.kernels.spec import Sm90Spec
from moe_gemm.backends.sm90.kernels.weights import (
    MapParameter,
    load_weight_chunks,
    map_address,
    plain_map,
)

# The warps of the feeding warpgroup.
WEIGHT_WARP, HELPER_WARP, FIRST_TOKEN_WARP = 0, 1, 2


def work_of(spec: Sm90Spec, args: GemmArgs, ticket: Int32, blocks: Int32) -> Work:
    """What a ticket stands for."""
    if spec.splits_k:
        return find_part(spec, args, ticket, blocks, spec.pass_chunks)
    return find_work(args, ticket, blocks, spec.token_tile)


@cute.jit
def schedule_and_load_weights(spec: Constexpr[Sm90Spec], args: GemmArgs, shared: Shared) -> None:
    """One thread's role. It draws the next ticket a few stages early, to hide the round trip."""
    blocks = (args.panels + spec.panels - 1) // spec.panels
    early = spec.stages // 2 * spec.stage_chunks
    draw_at = cutlass.max(args.k_chunks - early, 0)
    if const_expr(spec.is_fc1):
        # FC1's CTAs all start together, so their first tickets need no counter.
        counter, dealt = args.counters + specs.FC1_TICKET, cute.arch.grid_dim()[0]
        ticket = cute.arch.block_idx()[0]
    else:
        counter, dealt = args.counters + specs.FC2_TICKET, 0
        ticket = ptx.fetch_increment(counter)
    place, cursor = first_cursor(), first_cursor()
    work = work_of(spec, args, ticket, blocks)
    send_work(shared.queue, place, work)
    while work.rows > 0:
        begin, end = chunk_range(spec, args, work)
        if const_expr(spec.splits_k):
            draw_at = cutlass.max(end - early, begin)
        cursor = load_weight_chunks(spec, args, work, shared.stages, cursor, begin, draw_at)
        ticket = ptx.fetch_increment(counter)
        cursor = load_weight_chunks(spec, args, work, shared.stages, cursor, draw_at, end)
        work = work_of(spec, args, ticket + dealt, blocks)
        place = shared.queue.after(place)
        send_work(shared.queue, place, work)


@cute.jit
def feed(
    spec: Constexpr[Sm90Spec], args: GemmArgs, own: Fc1Args | Fc2Args, shared: Shared, warp: Int32
) -> None:
    """The roles of the feeding warpgroup."""
    if warp == WEIGHT_WARP:
        with cute.arch.elect_one():
            schedule_and_load_weights(spec, args, shared)
    elif warp == HELPER_WARP:
        spec.roles.assist(spec, args, own, shared)
    elif const_expr(spec.is_fc1):
        gather_tokens(spec, args, own, shared.queue, shared.tokens)
    elif warp == FIRST_TOKEN_WARP:
        load_hidden(spec, args, own, shared.queue, shared.tokens, *spec.hidden_chunk)
    elif const_expr(spec.sends_rows):
        send_rows(spec, own, shared)


@cute.jit
def compute(
    spec: Constexpr[Sm90Spec], args: GemmArgs, own: Fc1Args | Fc2Args, shared: Shared, warp: Int32
) -> None:
    """The role of the math warps."""
    place, cursor = first_cursor(), first_cursor()
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        tile = partial(spec.roles.compute_tile, spec, args, own, shared, warp, work, place)
        cursor = at_fitting_width(tile, cursor, work.rows, spec.widths)
        work, place = next_work(shared.queue, place)


@cute.jit
def run(spec: Constexpr[Sm90Spec], args: GemmArgs, own: Fc1Args | Fc2Args) -> None:
    """FC1 waits for the sort before it lets FC2 start, so FC2 may read the sort's tables."""
    shared = carve_shared(spec)
    if const_expr(spec.prefetches):
        if cute.arch.warp_idx() == spec.math_warps + HELPER_WARP:
            prefetch_weights(args, own, spec.panel_chunk_bytes)
    spec.roles.set_up(spec, shared)
    if const_expr(spec.is_fc1):
        cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp < spec.math_warps:
        if const_expr(spec.register_split is not None):
            cute.arch.setmaxregister_increase(spec.register_split[0])
        compute(spec, args, own, shared, warp)
    else:
        if const_expr(spec.register_split is not None):
            cute.arch.setmaxregister_decrease(spec.register_split[1])
        feed(spec, args, own, shared, warp - spec.math_warps)


@cute.kernel
def gemm(spec: Constexpr[Sm90Spec], args: GemmArgs, own: Fc1Args | Fc2Args) -> None:
    """On packed weights."""
    ptx.keep_parameters(args, own)
    run(spec, args, own)


@cute.kernel
def plain_gemm(
    spec: Constexpr[Sm90Spec], args: GemmArgs, own: Fc1Args | Fc2Args, weights: MapParameter
) -> None:
    """On row-major weights."""
    ptx.keep_parameters(args, own)
    run(spec, args._replace(weights=map_address(weights)), own)


def start(
    kernel: Any, spec: Sm90Spec, arguments: tuple, grid: Int32, stream: CUstream, **options: Any
) -> None:
    """Launches a kernel that is laid out by `spec`."""
    kernel.set_name_prefix(spec.name)
    kernel(spec, *arguments).launch(
        grid=(grid, 1, 1),
        block=(spec.threads, 1, 1),
        smem=spec.shared_bytes,
        min_blocks_per_mp=spec.ctas_per_sm,
        stream=stream,
        use_pdl=True,
        preferred_smem_carveout=100,
        **options,
    )


@cute.jit
def launch(
    spec: Constexpr[Sm90Spec], values: tuple, own_values: tuple, grid: Int32, stream: CUstream
) -> None:
    """For plain weights, `values` are `PlainGemmArgs`."""
    args, own = GemmArgs(*values[: len(GemmArgs._fields)]), spec.arguments[1](*own_values)
    if const_expr(spec.decoder.is_plain):
        weights = plain_map(args.weights, *values[len(args) :])
        start(plain_gemm, spec, (args, own, weights), grid, stream)
    else:
        start(gemm, spec, (args, own), grid, stream)
