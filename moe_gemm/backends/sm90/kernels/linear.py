"""The dense product, on FC1's loaders and main loop. A cluster shares out one tile's K.

Each CTA leaves its partial sums in its shared memory, where the cluster adds them in a fixed
order. So a split needs no scratch and no second launch, and gives the same bits every time.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.gather import PIECE_BYTES, gather_rows, row_and_piece
from moe_gemm.backends.cutedsl.kernels.persistent.gemm import FIRST_TOKEN_WARP, WEIGHT_WARP, start
from moe_gemm.backends.cutedsl.kernels.persistent.shared import carve_shared, init_barriers
from moe_gemm.backends.cutedsl.kernels.persistent.weights import (
    MapParameter,
    load_weight_chunks,
    map_address,
    plain_map,
)
from moe_gemm.backends.cutedsl.kernels.ring import Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.backends.sm90.kernels.a16_mainloop import multiply_tile
from moe_gemm.backends.sm90.kernels.a16_spec import LinearArgs, Sm90LinearSpec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, ROW_GROUP, UNIT_ROWS

QUAD = 4
"""Columns that a thread adds up and stores."""
LOADS_IN_FLIGHT = 4


def find_share(spec: Sm90LinearSpec, args: LinearArgs) -> tuple[Work, Int32, Int32, Int32]:
    """This CTA's tile, its rank, and its range of chunks."""
    tile, rank = divide(cute.arch.block_idx()[0], args.splits)
    tile, block = divide(tile, (args.panels + spec.panels - 1) // spec.panels)
    first_row, tiles = tile * spec.token_tile, divide(args.tokens - 1, spec.token_tile)[0] + 1
    rows = cutlass.min(args.tokens - first_row, spec.token_tile)
    stages = divide(args.k_chunks, spec.stage_chunks)[0]
    begin, end = (divide(r * stages, args.splits)[0] * spec.stage_chunks for r in (rank, rank + 1))
    return Work(rows, first_row, Int32(0), block, tile, tiles, tile, rows), rank, begin, end


def load_tokens(
    spec: Sm90LinearSpec, args: LinearArgs, work: Work, stages: Ring, begin: Int32, end: Int32
) -> None:
    """The role of `GATHER_THREADS` threads. Padding repeats the last token."""
    row, piece = row_and_piece(spec)
    first_byte = begin * CHUNK_ROW_BYTES
    column = args.x + Int64(first_byte + piece * PIECE_BYTES)
    rows = [cutlass.min(at + row, work.rows - 1) for at in range(0, spec.token_tile, ROW_GROUP)]
    sources = [ptx.row_address(column, work.first_row + r, args.x_stride_bytes) for r in rows]
    row_bytes = cutlass.min(2 * args.k, end * CHUNK_ROW_BYTES) - first_byte
    gather_rows(spec, sources, row_bytes, stages, initial_state())
    ptx.asm("cp.async.wait_all;")


def store_partials(spec: Sm90LinearSpec, acc: cute.Tensor, partial: Int32, warp: Int32) -> None:
    """Stores the accumulators as `[token, weight row]`."""
    lane = cute.arch.lane_idx()
    column = warp * spec.warp_units * UNIT_ROWS + (lane >> 2)
    own = partial + (lane & 3) * (2 * spec.partial_row_bytes) + 4 * column
    for unit in range(spec.warp_units):
        for index in range(spec.token_tile // 2):
            token, row = index // 4 * ROW_GROUP + index % 2, unit * UNIT_ROWS + index // 2 % 2 * 8
            ptx.store(own + (token * spec.partial_row_bytes + 4 * row), acc[index, unit])


def load_from_rank_if(wanted: Boolean, rank: Int32, address: Int32) -> list[Float32]:
    """A quad of another CTA's partial sums, or zeros."""
    text = f"@$8 ld.shared::cluster.v4.b32 {ptx.operands(0, QUAD)}, [$9];"
    remote = cluster.address_in(Int32(cutlass.select_(wanted, rank, Int32(0))), address)
    return ptx.asm(text, [*[Float32(0)] * QUAD, wanted, remote], [Float32] * QUAD, tied=QUAD)


def load_bias(spec: Sm90LinearSpec, args: LinearArgs, column: Int32) -> list[Float32]:
    """Loads a quad's biases, or zeros if there are none."""
    if not spec.decoder.is_plain:
        return ptx.load_if(args.bias != 0, args.bias + Int64(column) * 4, [Float32(0)] * QUAD)
    words = ptx.load_if(args.bias != 0, args.bias + Int64(column) * 2, [Uint32(0)] * 2)
    return [value for word in words for value in ptx.unpack_pair(word, "bfloat16")]


@cute.jit
def finish_quad(
    spec: Constexpr[Sm90LinearSpec],
    args: LinearArgs,
    address: Int32,
    alpha: Float32,
    token: Int32,
    column: Int32,
) -> None:
    """Adds up every split's sums of one quad, and stores it."""
    biases, total = load_bias(spec, args, column), [Float32(0)] * QUAD
    for first in cutlass.range(0, args.splits, LOADS_IN_FLIGHT, unroll=1):
        ranks = [first + index for index in range(LOADS_IN_FLIGHT)]
        parts = [load_from_rank_if(rank < args.splits, rank, address) for rank in ranks]
        total = [sum(values[1:], values[0]) for values in zip(total, *parts, strict=True)]
    values = [ptx.fma(value, alpha, bias) for value, bias in zip(total, biases, strict=True)]
    target = args.out + (Int64(token) * args.n + column) * args.out_bytes
    words = [ptx.pack_pair(values[at], values[at + 1], spec.dtype) for at in (0, 2)]
    ptx.store_if(args.out_bytes == 4, target, *values)
    ptx.store_if(args.out_bytes == 2, target, *words)


@cute.jit
def compute(
    spec: Constexpr[Sm90LinearSpec],
    args: LinearArgs,
    work: Work,
    stages: Ring,
    rank: Int32,
    chunks: Int32,
    warp: Int32,
) -> None:
    """The role of the math warps. The partial sums take the stages' place."""
    alpha, threads, quads = Float32(1), spec.math_warps * WARP, spec.n_tile // QUAD
    if const_expr(not spec.decoder.is_plain):
        alpha = ptx.load(args.global_scale, kind=Float32)[0] * spec.weight_scale
    acc, _ = multiply_tile(spec, stages, initial_state(), warp, chunks, spec.token_tile)
    cute.arch.barrier(barrier_id=1, number_of_threads=threads)
    store_partials(spec, acc, stages.data, warp)
    cluster.synchronise()
    # Warps are dealt to the ranks in turn, so that even a few tokens keep many SMs busy.
    first = (warp * args.splits + rank) * WARP + cute.arch.lane_idx()
    for item in cutlass.range(first, work.rows * quads, threads * args.splits, unroll=1):
        token, quad = divide(item, quads)
        column = work.block * spec.n_tile + quad * QUAD
        if column < args.n:
            address = stages.data + token * spec.partial_row_bytes + quad * (4 * QUAD)
            finish_quad(spec, args, address, alpha, work.first_row + token, column)


@cute.jit
def run(spec: Constexpr[Sm90LinearSpec], args: LinearArgs) -> None:
    """Gives each warp its role."""
    shared = carve_shared(spec)
    init_barriers(spec, shared)
    work, rank, begin, end = find_share(spec, args)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp < spec.math_warps:
        if const_expr(spec.register_split is not None):
            cute.arch.setmaxregister_increase(spec.register_split[0])
        compute(spec, args, work, shared.stages, rank, end - begin, warp)
    else:
        if const_expr(spec.register_split is not None):
            cute.arch.setmaxregister_decrease(spec.register_split[1])
        if warp == spec.math_warps + WEIGHT_WARP:
            with cute.arch.elect_one():
                load_weight_chunks(spec, args, work, shared.stages, initial_state(), begin, end)
        elif warp >= spec.math_warps + FIRST_TOKEN_WARP:
            load_tokens(spec, args, work, shared.stages, begin, end)
        cluster.meet()
    # No CTA may leave while another reads its sums.
    cluster.meet()


@cute.kernel
def linear(spec: Constexpr[Sm90LinearSpec], args: LinearArgs) -> None:
    """The entry point for packed weights."""
    ptx.keep_parameters(args)
    run(spec, args)


@cute.kernel
def plain_linear(spec: Constexpr[Sm90LinearSpec], args: LinearArgs, weights: MapParameter) -> None:
    """The entry point for row-major weights."""
    ptx.keep_parameters(args)
    run(spec, args._replace(weights=map_address(weights)))


@cute.jit
def launch(spec: Constexpr[Sm90LinearSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """Launches the kernel."""
    args = LinearArgs(*values)
    clusters = (args.splits, 1, 1)
    if const_expr(spec.decoder.is_plain):
        weights = plain_map(args.weights, 1, args.n, args.k)
        start(plain_linear, spec, (args, weights), grid, stream, cluster=clusters)
    else:
        start(linear, spec, (args,), grid, stream, cluster=clusters)
