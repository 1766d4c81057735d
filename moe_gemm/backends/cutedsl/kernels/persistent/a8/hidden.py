"""FC1's output on its way to e4m3.

A scale needs the largest of values that eight math warps hold. They only leave the tile in shared
memory, as bfloat16 core matrices, and go on multiplying. The helper warp quantises and stores it.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import activations, fp8, ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import (
    HALF_SCALES_AT,
    HIDDEN_ROW_PITCH,
    SCALE_SET_BYTES,
    A8Spec,
)
from moe_gemm.backends.cutedsl.kernels.persistent.epilogues import row_pairs, scale_rows
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import (
    CORE_MATRIX_BYTES,
    GROUP_BYTES,
    Fc1Args,
    GemmArgs,
)
from moe_gemm.backends.cutedsl.kernels.tile_sync import hidden_tile
from moe_gemm.formats.geometry import ROW_GROUP

STAGED_HALF_BYTES = 2 * ROW_GROUP * HALF_K
TOP_BYTE_SCALES = 0x7F000000
"""The largest scale that fits a float's top byte. Less a scale's bits, it is the reciprocal."""


def stage_hidden(
    spec: A8Spec,
    fc1: Fc1Args,
    acc: cute.Tensor,
    x_scales: Int32,
    factors: list[Float32],
    biases: list[Float32],
    staging: Int32,
    warp: Int32,
) -> None:
    """FC1's epilogue, as far as the math warps take it."""
    lane, matrices = cute.arch.lane_idx(), spec.tile_channels // (8 * spec.math_warps)
    target = staging + warp * (matrices * CORE_MATRIX_BYTES) + (lane & (8 * matrices - 1)) * 16
    for group in range(acc.shape[0] // 4):
        first, second = ptx.load(x_scales + (lane & 3) * 8 + group * ROW_GROUP * 4, 2, Float32)
        pairs = [[low * first, high * second] for low, high in row_pairs(spec, acc, group)]
        pairs = activations.activate(spec.epilogue, scale_rows(pairs, factors, biases), fc1)
        words = [ptx.pack_pair(low, high, "bfloat16") for low, high in pairs]
        ptx.store_transposed(target + group * 2 * ROW_GROUP * spec.tile_channels, words)


def quantize_group(spec: A8Spec, staged: Int32, codes: Int64, scale_byte: Int64) -> None:
    """The channels of one row group that share scales. Lanes 1 and 16 apart share a token."""
    quarters = range(0, 2 * ROW_GROUP * spec.scale_k, STAGED_HALF_BYTES // 4)
    words = [ptx.load(staged + at, 2, Uint32) for at in quarters]
    largest = fp8.largest_magnitude([pair for two in words for pair in two], "bfloat16")
    for distance in (1, 16):
        largest = cute.arch.fmax(largest, cute.arch.shuffle_sync_bfly(largest, distance))
    least = cutlass.min(fp8.scale_for(largest).bitcast(Int32), TOP_BYTE_SCALES)
    scale = (least + 0xFFFFFF) & TOP_BYTE_SCALES
    copies = spec.scale_k // HALF_K if spec.is_rescaled else 1
    top_bytes = Uint32(scale >> 24) * 0x101 if copies == 2 else Uint32(scale >> 24)
    ptx.store_bytes_if(cute.arch.lane_idx() & 17 == 0, scale_byte, top_bytes, copies)
    factor = (TOP_BYTE_SCALES - scale).bitcast(Float32)
    for half in range(spec.scale_k // HALF_K):
        encoded = [
            fp8.encode([v * factor for p in two for v in ptx.unpack_pair(p, "bfloat16")])
            for two in words[4 * half : 4 * half + 4]
        ]
        ptx.store(codes + half * GROUP_BYTES // 2, *encoded)


def scale_offset(spec: A8Spec, work: Work, half: Int32, first_row: Int32, token: Int32) -> Int32:
    """Where a chunk has a scale. A set keeps together the tokens of each of FC2's threads."""
    if spec.is_rescaled:
        return work.padded_rows * HALF_SCALES_AT + 2 * (first_row + token) + half
    in_set = (token >> 1) * (SCALE_SET_BYTES // 4) + (token & 1)
    return half * SCALE_SET_BYTES + in_set + (first_row >> 2)


@cute.jit
def quantize_tile(spec: Constexpr[A8Spec], args: GemmArgs, work: Work, staging: Int32) -> None:
    """A chunk holds scales and K-major core matrices, in the weights' order of K."""
    lane, halves = cute.arch.lane_idx(), spec.tile_channels // HALF_K
    token, matrix = lane >> 1 & 7, (lane >> 4) * 2 + (lane & 1)
    for first in cutlass.range_constexpr(0, halves, spec.scale_k // HALF_K):
        chunk, half = (work.block * halves + first) >> 1, (work.block * halves + first) & 1
        start = hidden_tile(args, work, HIDDEN_ROW_PITCH)
        start += Int64(chunk * work.padded_rows * HIDDEN_ROW_PITCH)
        codes = spec.hidden_chunk[1] + (4 * half + matrix) * CORE_MATRIX_BYTES + token * 16
        rows = Int32(cutlass.select_(chunk < args.hidden_chunks, work.rows, Int32(0)))
        for row in cutlass.range(0, rows, ROW_GROUP, unroll=1):
            quantize_group(
                spec,
                staging + row * (2 * spec.tile_channels) + first * STAGED_HALF_BYTES + lane * 8,
                start + Int64(codes + row * (GROUP_BYTES // ROW_GROUP)),
                start + Int64(scale_offset(spec, work, half, row, token)),
            )
