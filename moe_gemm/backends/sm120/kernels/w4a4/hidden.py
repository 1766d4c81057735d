"""FC1's epilogue, which stores NVFP4 in the form that FC2 stages.

A thread's sums are one channel of two tokens in each *matrix* of 8 channels and 8 tokens. A warp
turns four matrices at a time in shared memory, after which each lane has all 8 channels of one
token, which make one word of codes. A scale block is two matrices.
"""

from functools import reduce

import cutlass
from cutlass import Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import activations, fp4, ptx
from moe_gemm.backends.cutedsl.kernels.persistent import epilogues
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide
from moe_gemm.backends.cutedsl.kernels.specs import WARP, Fc1Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.tile_sync import hidden_tile
from moe_gemm.backends.sm120.kernels.spec import STAGED_MATRICES, STAGED_MATRIX_BYTES, WarpW4A4Spec
from moe_gemm.backends.sm120.kernels.w4a4 import layout
from moe_gemm.formats.geometry import CHUNK_K, ROW_GROUP

CHUNK_MATRICES = CHUNK_K // fp4.CODES_PER_WORD
CHANNEL_BYTES = 4 * ROW_GROUP
WARP_STAGING_BYTES = STAGED_MATRICES * STAGED_MATRIX_BYTES


def own_column(staging: Int32) -> Int32:
    """Lane `8 * m + r` takes token r of matrix m."""
    lane = cute.arch.lane_idx()
    return staging + (lane >> 3) * STAGED_MATRIX_BYTES + (lane & 7) * 4


def transpose(matrices: list[list[Float32]], staging: Int32) -> list[Float32]:
    """Returns this lane's 8 channels. Those of a matrix that is missing are garbage."""
    cute.arch.sync_warp()
    for index, pair in enumerate(matrices):
        ptx.store(staging + cute.arch.lane_idx() * 8 + index * STAGED_MATRIX_BYTES, *pair)
    cute.arch.sync_warp()
    channels = range(fp4.CODES_PER_WORD)
    return [ptx.load(own_column(staging) + c * CHANNEL_BYTES, kind=Float32)[0] for c in channels]


def swap_with_next_warp(value: Float32, staging: Int32, warp: Int32) -> Float32:
    """A warp that has only one matrix of each row group shares its blocks with a neighbour."""

    def meet() -> None:
        cute.arch.barrier(barrier_id=1 + (warp >> 1), number_of_threads=2 * WARP)

    place = own_column(staging) + fp4.CODES_PER_WORD * CHANNEL_BYTES
    ptx.store(place, value)
    meet()
    other = ptx.load(place + (1 - 2 * (warp & 1)) * WARP_STAGING_BYTES, kind=Float32)[0]
    meet()
    return other


def store_hidden(
    spec: WarpW4A4Spec,
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    acc: cute.Tensor,
    alphas: list[Float32],
    staging: Int32,
    warp: Int32,
) -> None:
    """`staging` is the warp's own."""
    lane, group_matrices = cute.arch.lane_idx(), 2 * spec.warp_units // len(alphas)
    group, matrix = divide(lane >> 3, group_matrices)
    matrix += epilogues.first_unit(spec, work, warp) * (2 // len(alphas))
    (chunk, word), row = divide(matrix, CHUNK_MATRICES), group * ROW_GROUP + (lane & 7)
    start = hidden_tile(args, work, spec.chunk_row_bytes)
    start += Int64(chunk * work.padded_rows * spec.chunk_row_bytes)
    codes_at = start + Int64(layout.code_offset(row, 4 * word))
    scale_at = start + Int64(layout.scale_offset(row, word >> 1))
    rows = Int32(cutlass.select_(chunk < args.hidden_chunks, work.rows - row, Int32(0)))
    biases = epilogues.load_biases(spec, args, work, warp)
    encode = activations.load_hidden_encode(fc1)
    groups, step = range(acc.shape[0] // 4), STAGED_MATRICES // group_matrices
    for first in groups[::step]:
        sums = [pair for g in groups[first:][:step] for pair in epilogues.row_pairs(spec, acc, g)]
        scaled = epilogues.scale_rows(sums, alphas, biases * step)
        matrices = activations.activate(spec.epilogue, scaled, fc1)
        values = [value * encode for value in transpose(matrices, staging)]
        own = reduce(fp4.larger_magnitude, values)
        if group_matrices == 1:
            other = swap_with_next_warp(own, staging, warp)
        else:
            other = cute.arch.shuffle_sync_bfly(own, ROW_GROUP)
        scale = fp4.block_scale(fp4.larger_magnitude(own, other))
        codes = fp4.pack_codes([scale.divide(value) for value in values], not spec.is_emulated)
        is_stored, offset = first * ROW_GROUP < rows, first * ROW_GROUP * spec.chunk_row_bytes
        ptx.store_if(is_stored, codes_at + offset, codes)
        ptx.store_bytes_if(is_stored & (word & 1 == 0), scale_at + offset, scale.byte, 1)
