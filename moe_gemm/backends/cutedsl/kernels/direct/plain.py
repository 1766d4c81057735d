"""Strips of row-major bfloat16 weights, which are staged with the swizzle of a tensor map."""

import cutlass
from cutlass import Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.direct import packed
from moe_gemm.backends.cutedsl.kernels.direct.spec import DirectArgs, DirectSpec
from moe_gemm.backends.cutedsl.kernels.direct.steps import Piece
from moe_gemm.backends.cutedsl.kernels.gather import PIECE_BYTES, PIECES
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, UNIT_ROWS

multiply_piece = packed.multiply_piece


def locate(
    spec: DirectSpec, args: DirectArgs, expert: Int32, strip: Int32, chunk: Int32
) -> tuple[Int32, ...]:
    """Each unit's first row among all experts'. A unit beyond the matrix repeats the last one."""
    rows = args.out_width * spec.alphas
    firsts = ((strip * spec.warp_units + unit) * UNIT_ROWS for unit in range(spec.warp_units))
    return tuple(expert * rows + cutlass.min(first, rows - UNIT_ROWS) for first in firsts)


def copy_weights(spec: DirectSpec, args: DirectArgs, piece: Piece, stage: Int32) -> None:
    """All beyond a row's end is zeros."""
    own_row, part = divide(cute.arch.lane_idx(), PIECES)
    offset = piece.chunk * CHUNK_ROW_BYTES + part * PIECE_BYTES
    is_beyond = (piece.tokens == 0) | (offset >= args.row_bytes)
    for unit, first in enumerate(piece.weights):
        for more in range(0, UNIT_ROWS, WARP // PIECES):
            row = own_row + more
            target = (unit * UNIT_ROWS + row) * CHUNK_ROW_BYTES + (part ^ row & 7) * PIECE_BYTES
            source = ptx.row_address(args.weights + Int64(offset), first + row, args.row_bytes)
            ptx.stream_piece(stage + target, source, zeros=is_beyond)
