"""FC1 and FC2: one persistent, warp-specialised GEMM with two token loaders and two epilogues.

What depends on the width of the activations is in `spec.roles`.
"""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx, specs
from moe_gemm.backends.cutedsl.kernels.persistent.bulk_epilogue import send_rows
from moe_gemm.backends.cutedsl.kernels.persistent.pair import (
    PAIR_BAND_TILES,
    Pair,
    Partner,
    draw_tickets,
    own_ticket,
)
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared, carve_shared
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.persistent.weights import (
    MapParameter,
    load_weight_chunks,
    map_address,
    plain_map,
)
from moe_gemm.backends.cutedsl.kernels.prefetch import prefetch_weights
from moe_gemm.backends.cutedsl.kernels.ring import initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import (
    Work,
    at_fitting_width,
    find_work,
    next_work,
    receive_work,
    send_work,
)
from moe_gemm.backends.cutedsl.kernels.specs import Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_range, find_split
from moe_gemm.backends.cutedsl.kernels.tile_sync import load_hidden, start_fc2_if

# The warps of the feeding warpgroup.
WEIGHT_WARP, HELPER_WARP, FIRST_TOKEN_WARP = 0, 1, 2


def work_of(spec: PersistentSpec, args: GemmArgs, ticket: Int32, blocks: Int32) -> Work:
    """What a ticket stands for."""
    if spec.splits_k:
        return find_split(spec, args, ticket, blocks, spec.pass_chunks)
    if spec.multicasts:
        return find_work(args, ticket, blocks, spec.token_tile, PAIR_BAND_TILES)
    return find_work(args, ticket, blocks, spec.token_tile)


def partner_of(
    spec: PersistentSpec,
    args: GemmArgs,
    pair: Pair | None,
    work: Work,
    ticket: Int32,
    blocks: Int32,
) -> Any:
    """The `Partner` for some work, or None for a CTA on its own."""
    return pair and Partner.of(pair, work, work_of(spec, args, ticket ^ 1, blocks))


@cute.jit
def schedule_and_load_weights(
    spec: Constexpr[PersistentSpec], args: GemmArgs, shared: Shared
) -> None:
    """One thread's role. It draws the next ticket a few stages early, to hide the round trip."""
    blocks = (args.panels + spec.panels - 1) // spec.panels
    early = spec.stages // 2 * spec.stage_chunks
    draw_at = cutlass.max(args.k_chunks - early, 0)
    pair, mail_state = shared.pair, initial_state()
    if const_expr(spec.is_fc1):
        # FC1's CTAs all start together, so their first tickets need no counter.
        counter, dealt = args.counters + specs.FC1_TICKET, cute.arch.grid_dim()[0]
        ticket = cute.arch.block_idx()[0]
    else:
        counter, dealt = args.counters + specs.FC2_TICKET, 0
        ticket, mail_state = own_ticket(pair, mail_state, draw_tickets(pair, counter))
    queue_state, state = initial_state(), initial_state()
    work = work_of(spec, args, ticket, blocks)
    send_work(shared.queue, queue_state, work)
    while work.rows > 0:
        partner = partner_of(spec, args, pair, work, ticket, blocks)
        begin, end = chunk_range(spec, args, work)
        if const_expr(spec.splits_k):
            draw_at = cutlass.max(end - early, begin)
        state = load_weight_chunks(spec, args, work, shared.stages, state, begin, draw_at, partner)
        drawn = draw_tickets(pair, counter)
        state = load_weight_chunks(spec, args, work, shared.stages, state, draw_at, end, partner)
        ticket, mail_state = own_ticket(pair, mail_state, drawn)
        ticket += dealt
        work = work_of(spec, args, ticket, blocks)
        queue_state = shared.queue.after(queue_state)
        send_work(shared.queue, queue_state, work)
    if const_expr(spec.multicasts):
        partner_of(spec, args, pair, work, ticket, blocks).finish(mail_state)


@cute.jit
def feed(
    spec: Constexpr[PersistentSpec],
    args: GemmArgs,
    op_args: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
) -> None:
    """The roles of the feeding warpgroup."""
    if warp == WEIGHT_WARP:
        with cute.arch.elect_one():
            schedule_and_load_weights(spec, args, shared)
    elif warp == HELPER_WARP:
        spec.roles.assist(spec, args, op_args, shared)
    elif const_expr(spec.is_fc1):
        spec.gather.gather_tokens(spec, args, op_args, shared.queue, shared.tokens)
    elif warp == FIRST_TOKEN_WARP:
        rings = shared.queue, shared.tokens
        load_hidden(spec, args, op_args, *rings, *spec.hidden_chunk, spec.chunk_row_bytes)
    elif const_expr(spec.sends_rows):
        send_rows(spec, op_args, shared)


@cute.jit
def compute(
    spec: Constexpr[PersistentSpec],
    args: GemmArgs,
    op_args: Fc1Args | Fc2Args,
    shared: Shared,
    warp: Int32,
) -> None:
    """The role of the math warps."""
    queue_state, state = initial_state(), initial_state()
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        tile = partial(
            spec.roles.compute_tile, spec, args, op_args, shared, warp, work, queue_state
        )
        state = at_fitting_width(tile, state, work.rows, spec.widths)
        work, queue_state = next_work(shared.queue, queue_state)


@cute.jit
def run(spec: Constexpr[PersistentSpec], args: GemmArgs, op_args: Fc1Args | Fc2Args) -> None:
    """FC1 waits for the sort before it lets FC2 start, so FC2 may read the sort's tables."""
    shared = carve_shared(spec)
    if const_expr(spec.prefetches):
        if cute.arch.warp_idx() == spec.math_warps + HELPER_WARP:
            prefetch_weights(args, op_args, spec.panel_chunk_bytes)
    spec.roles.set_up(spec, shared)
    if const_expr(spec.is_fc1):
        cute.arch.griddepcontrol_wait()
        assert isinstance(op_args, Fc1Args)
        start_fc2_if(op_args.overlaps_fc2)
    else:
        cute.arch.griddepcontrol_launch_dependents()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp < spec.math_warps:
        if const_expr(spec.register_split is not None):
            cute.arch.setmaxregister_increase(spec.register_split[0])
        compute(spec, args, op_args, shared, warp)
    else:
        if const_expr(spec.register_split is not None):
            cute.arch.setmaxregister_decrease(spec.register_split[1])
        feed(spec, args, op_args, shared, warp - spec.math_warps)


@cute.kernel
def gemm(spec: Constexpr[PersistentSpec], args: GemmArgs, op_args: Fc1Args | Fc2Args) -> None:
    """The entry point for packed weights."""
    ptx.keep_parameters(args, op_args)
    run(spec, args, op_args)


@cute.kernel
def plain_gemm(
    spec: Constexpr[PersistentSpec],
    args: GemmArgs,
    op_args: Fc1Args | Fc2Args,
    weights: MapParameter,
) -> None:
    """The entry point for row-major weights, which come through a tensor map."""
    ptx.keep_parameters(args, op_args)
    run(spec, args._replace(weights=map_address(weights)), op_args)


def start(
    kernel: Any,
    spec: PersistentSpec,
    arguments: tuple,
    grid: Int32,
    stream: CUstream,
    **options: Any,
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
    spec: Constexpr[PersistentSpec], values: tuple, op_values: tuple, grid: Int32, stream: CUstream
) -> None:
    """For plain weights, `values` are `PlainGemmArgs`."""
    args, op_args = GemmArgs(*values[: len(GemmArgs._fields)]), spec.arguments[1](*op_values)
    options = {"cluster": (spec.cluster_ctas, 1, 1)} if const_expr(spec.multicasts) else {}
    if const_expr(spec.decoder.is_plain):
        weights = plain_map(args.weights, *values[len(args) :])
        start(plain_gemm, spec, (args, op_args, weights), grid, stream, **options)
    else:
        start(gemm, spec, (args, op_args), grid, stream, **options)
