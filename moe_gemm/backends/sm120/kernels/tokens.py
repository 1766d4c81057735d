"""Reads 16-bit and 8-bit tokens as B operands. One `ldmatrix` gives a row group's two K steps."""

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.specs import GROUP_BYTES
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES

HALF_ROW_BYTES = CHUNK_ROW_BYTES // 2


def half_offsets(gathered: bool) -> list[Int32]:
    """Where in a row group the 16 bytes lie that this lane names, for each half of a chunk.

    Gathered tokens are rows with the 128-byte swizzle. FC1's output is whole core matrices.
    """
    lane = cute.arch.lane_idx()
    if not gathered:
        return [lane * 16, lane * 16 + GROUP_BYTES // 2]
    first = (lane & 7) * CHUNK_ROW_BYTES + (((lane >> 3) ^ (lane & 7)) << 4)
    return [first, first ^ HALF_ROW_BYTES]


def load_steps(half: Int32, group: int, *, transposed: bool = False) -> list[list[Uint32]]:
    """The operands of both K steps in half a chunk."""
    words = ptx.load_matrices(half + group * GROUP_BYTES, transposed=transposed)
    return [words[:2], words[2:]]
