"""A pass between FC1 and FC2 that brings all chunks of a token to one scale, in place.

FC1 cannot do so itself, since many CTAs share a token's channels. With one scale, FC2 scales its
sums once and not at every chunk. The scales are powers of two, so a code only changes its exponent,
unless it becomes subnormal. Each warp takes one row group, as soon as FC1 has finished its tile.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp8, ptx
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import (
    HALF_SCALES_AT,
    HIDDEN_ROW_PITCH,
    TOKEN_SCALES_AT,
    RescaleSpec,
)
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, find_in_slab
from moe_gemm.backends.cutedsl.kernels.specs import GROUP_BYTES, WARP, GemmArgs
from moe_gemm.backends.cutedsl.kernels.tile_sync import hidden_tile, progress_counter
from moe_gemm.formats.geometry import ROW_GROUP

ROW_LANES = WARP // ROW_GROUP
CHUNKS_IN_FLIGHT = 4
LARGEST_SHIFT = 15
"""In steps of a top byte, which are two binades each. It leaves nothing of any code."""


def token_scales(args: GemmArgs, work: Work) -> Int64:
    """Where the pass leaves a float for each row of a tile."""
    return hidden_tile(args, work, HIDDEN_ROW_PITCH) + Int64(work.padded_rows * TOKEN_SCALES_AT)


def load_top_bytes(args: GemmArgs, scales: Int64, pitch: Int32, chunk: Int32) -> list[Int32]:
    """The scales of both halves of a chunk. Past the end of K, the last chunk repeats."""
    address = ptx.row_address(scales, cutlass.min(chunk, args.hidden_chunks - 1), pitch)
    both = ptx.asm("ld.global.cg.u16 $0, [$1];", [address], [Int32])[0]
    return [both & 0xFF, both >> 8]


def shift_down(codes: list[Uint32], steps: Int32) -> list[Uint32]:
    """Divides codes by 4^`steps`. Products in float16 are exact, or too small for any code."""
    factor = ((127 - 2 * cutlass.min(steps, LARGEST_SHIFT)) << 23).bitcast(Float32)
    factors, text = ptx.pack_pair(factor, factor, "float16"), "mul.f16x2 $0, $1, $2;"
    return [
        fp8.narrow([ptx.asm(text, [pair, factors], [Uint32])[0] for pair in fp8.widen(word)])
        for word in codes
    ]


def rescale_chunks(
    args: GemmArgs, codes: Int64, scales: Int64, pitch: Int32, first: Int32, largest: Int32
) -> None:
    """A lane has 16 codes of each half. Those with the right scale already are not even read."""
    pieces: list[tuple[Boolean, Int64, Int32]] = []
    for chunk in (first + index for index in range(CHUNKS_IN_FLIGHT)):
        for half, own in enumerate(load_top_bytes(args, scales, pitch, chunk)):
            address = ptx.row_address(codes, chunk, pitch) + half * GROUP_BYTES // 2
            pieces.append(((chunk < args.hidden_chunks) & (own < largest), address, largest - own))
    zeros = [Uint32(0)] * 4
    loaded = [ptx.load_if(wanted, at, zeros, is_finished=False) for wanted, at, _ in pieces]
    for (wanted, address, steps), words in zip(pieces, loaded, strict=True):
        ptx.store_if(wanted, address, *shift_down(words, steps))


@cute.jit
def rescale_group(args: GemmArgs, work: Work, first_row: Int32) -> None:
    """Lanes 8 and 16 apart share a token."""
    lane, pitch = cute.arch.lane_idx(), work.padded_rows * HIDDEN_ROW_PITCH
    tile, row = hidden_tile(args, work, HIDDEN_ROW_PITCH), first_row + (lane & ROW_GROUP - 1)
    scales = tile + Int64(work.padded_rows * HALF_SCALES_AT + 2 * row)
    largest = Int32(0)
    for first in cutlass.range(0, args.hidden_chunks, ROW_LANES * CHUNKS_IN_FLIGHT, unroll=1):
        for index in cutlass.range_constexpr(CHUNKS_IN_FLIGHT):
            chunk = first + index * ROW_LANES + (lane >> 3)
            low, high = load_top_bytes(args, scales, pitch, chunk)
            largest = cutlass.max(largest, cutlass.max(low, high))
    largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, ROW_GROUP))
    largest = cutlass.max(largest, cute.arch.shuffle_sync_bfly(largest, 2 * ROW_GROUP))
    ptx.store_if(lane < ROW_GROUP, token_scales(args, work) + Int64(4 * row), largest << 24)
    codes = tile + Int64(first_row * (GROUP_BYTES // ROW_GROUP) + lane * 16)
    for first in cutlass.range(0, args.hidden_chunks, CHUNKS_IN_FLIGHT, unroll=1):
        rescale_chunks(args, codes, scales, pitch, first, largest)


@cute.kernel
def rescale(spec: Constexpr[RescaleSpec], args: GemmArgs) -> None:
    """It takes FC1's arguments, whose one slab has all blocks. Its CTAs count as more of those."""
    ptx.keep_parameters(args)
    cute.arch.griddepcontrol_launch_dependents()
    cta, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    work = find_in_slab(args, cta, Int32(spec.blocks), spec.token_tile)
    if work.rows > 0:
        if thread == 0:
            ptx.await_count(progress_counter(args, work), args.slab_blocks)
        cute.arch.sync_threads()
        first_row = (work.block * spec.warps + thread // WARP) * ROW_GROUP
        if first_row < work.rows:
            rescale_group(args, work, first_row)
        cute.arch.sync_threads()
        if thread == 0:
            ptx.publish(progress_counter(args, work))
    # Whoever waits for this kernel may then count on FC1 having ended too.
    if cta == cute.arch.grid_dim()[0] - 1:
        cute.arch.griddepcontrol_wait()


@cute.jit
def launch(spec: Constexpr[RescaleSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """The grid has `spec.blocks` CTAs for each tile that the routing may need."""
    rescale.set_name_prefix(spec.name)
    rescale(spec, GemmArgs(*values)).launch(
        grid=(grid, 1, 1), block=(spec.threads, 1, 1), stream=stream, use_pdl=True
    )
