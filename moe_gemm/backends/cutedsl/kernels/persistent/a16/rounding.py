"""W4A4 on 16-bit tensor cores: rounds FC1's output to NVFP4, whose blocks span many threads."""

from functools import reduce

from cutlass import Float32, Int32, cute

from moe_gemm.backends.cutedsl.kernels import fp4, ptx
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.formats.geometry import ROW_GROUP

_CHANNEL_LANES = (4, 8, 16)
_WARP_STAGING_BYTES = ROW_GROUP * 4


def _largest_in_warp(values: list[Float32]) -> Float32:
    largest = reduce(fp4.larger_magnitude, values)
    for distance in _CHANNEL_LANES:
        largest = fp4.larger_magnitude(largest, cute.arch.shuffle_sync_bfly(largest, distance))
    return largest


def _largest_in_two_warps(own: list[Float32], staging: Int32, warp: Int32) -> list[Float32]:
    def meet() -> None:
        cute.arch.barrier(barrier_id=1 + (warp >> 1), number_of_threads=2 * WARP)

    lane = cute.arch.lane_idx()
    place = staging + (lane & 3) * 8
    ptx.store_if(lane < 4, place, *own)
    meet()
    others = ptx.load(place + (1 - 2 * (warp & 1)) * _WARP_STAGING_BYTES, 2, Float32)
    meet()
    return [fp4.larger_magnitude(*both) for both in zip(own, others, strict=True)]


def round_matrices(
    pairs: list[list[Float32]], encode: Float32, staging: Int32, warp: Int32
) -> list[list[Float32]]:
    """Code times block scale, for two tokens of each 8-channel core matrix.

    A block is two matrices. A warp that has only one shares the block with its neighbour.
    """
    rounded = []
    for first in range(0, len(pairs), 2):
        block = [[value * encode for value in pair] for pair in pairs[first : first + 2]]
        largest = [_largest_in_warp([pair[token] for pair in block]) for token in (0, 1)]
        if len(block) == 1:
            largest = _largest_in_two_warps(largest, staging, warp)
        scales = [fp4.block_scale(value) for value in largest]
        for pair in block:
            codes = [fp4.encode_code(scales[t].divide(pair[t])) for t in (0, 1)]
            rounded.append([fp4.decode_code(codes[t]) * scales[t].value for t in (0, 1)])
    return rounded
