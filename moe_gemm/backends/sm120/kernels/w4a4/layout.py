"""Where a token's codes and scales lie in one chunk of a tile, in a stage and in FC1's output."""

from cutlass import Int32

from moe_gemm.backends.sm120.kernels.spec import (
    GROUP_CHUNK_BYTES,
    GROUP_CODE_BYTES,
    ROW_CODE_BYTES,
    ROW_SCALE_BYTES,
)


def code_offset(row: Int32, byte: Int32) -> Int32:
    """A group's last four rows swap their halves, so that `ldmatrix` meets no bank conflict."""
    return (row >> 3) * GROUP_CHUNK_BYTES + (row & 7) * ROW_CODE_BYTES + (byte ^ (row & 4) << 2)


def scale_offset(row: Int32, byte: Int32 | int = 0) -> Int32:
    """The scales follow their row group's codes."""
    return (row >> 3) * GROUP_CHUNK_BYTES + GROUP_CODE_BYTES + (row & 7) * ROW_SCALE_BYTES + byte
