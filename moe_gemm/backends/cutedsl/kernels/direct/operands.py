"""How a warp of a direct kernel copies its operands, and multiplies them."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.direct.spec import MAX_TOKENS, DirectArgs, DirectSpec
from moe_gemm.backends.cutedsl.kernels.direct.steps import Piece
from moe_gemm.backends.cutedsl.kernels.gather import PIECE_BYTES, PIECES
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.specs import GROUP_BYTES, WARP
from moe_gemm.formats.geometry import CHUNK_K, CHUNK_ROW_BYTES

LANE_ACCS = 4


def stream(
    target: Int32, base: Int64, index: Int32, stride: int, size: int, wanted: Boolean
) -> None:
    """Starts to copy `size` bytes from `base + index * stride`. L2 evicts them first."""
    own, policy = cute.arch.lane_idx() * PIECE_BYTES, ptx.l2_policy(Boolean(True))
    text = "@$0 cp.async.cg.shared.global.L2::cache_hint.L2::128B [$1], [$2], 16, $3;"
    source = ptx.row_address(base + Int64(own), index, Int32(stride))
    for first in range(0, size, WARP * PIECE_BYTES):
        left = size - first
        is_copied = wanted & (own < left) if left < WARP * PIECE_BYTES else wanted
        ptx.asm(text, [is_copied, target + own + first, source + first, policy])


def token_address(spec: DirectSpec, stage: Int32, token: Int32, part: Int32) -> Int32:
    """Tokens are swizzled, so that the same 16 bytes of eight fall into different banks."""
    return stage + (spec.token_offset + token * CHUNK_ROW_BYTES + (part ^ token) * PIECE_BYTES)


def copy_tokens(spec: DirectSpec, args: DirectArgs, piece: Piece, stage: Int32) -> None:
    """Ends a `cp.async` group. Other experts' tokens are zeros, as is all beyond a row's end."""
    token, part = divide(cute.arch.lane_idx(), PIECES)
    for index in range(spec.decoder.chunk_k // CHUNK_K):
        offset = piece.chunk * (2 * spec.decoder.chunk_k) + (index * PIECES + part) * PIECE_BYTES
        routed = Int32(cutlass.select_(offset < args.row_bytes, piece.tokens >> token, Int32(0)))
        row = token if spec.is_fc1 else piece.expert_slot * MAX_TOKENS + token
        column = ptx.row_address(args.rows, offset, Int32(1))
        for more in range(0, MAX_TOKENS, WARP // PIECES):
            source = ptx.row_address(column, row + more, args.row_stride_bytes)
            target = token_address(spec, stage, token + more, part) + index * GROUP_BYTES
            ptx.copy_piece(target, source, zeros=routed & 1 << more == 0)
    ptx.asm("cp.async.commit_group;")


def multiply(
    spec: DirectSpec, acc: list[Float32], weights: list[Uint32], tokens: list[Uint32]
) -> list[Float32]:
    """Adds one K step of one unit."""
    return ptx.multiply_in_warp(acc, weights, tokens, spec.math_dtype)
