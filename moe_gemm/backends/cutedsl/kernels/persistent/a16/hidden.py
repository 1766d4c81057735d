"""FC1's epilogue, which stores bfloat16 in the form that FC2 stages."""

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import activations, ptx
from moe_gemm.backends.cutedsl.kernels.persistent.a16.rounding import round_matrices
from moe_gemm.backends.cutedsl.kernels.persistent.a16.spec import A16Spec
from moe_gemm.backends.cutedsl.kernels.persistent.epilogues import (
    first_unit,
    load_biases,
    row_pairs,
    scale_rows,
)
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import (
    CORE_MATRIX_BYTES,
    GROUP_BYTES,
    Fc1Args,
    GemmArgs,
)
from moe_gemm.backends.cutedsl.kernels.tile_sync import hidden_tile
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, ROW_GROUP

CHUNK_CORE_MATRICES = GROUP_BYTES // CORE_MATRIX_BYTES


@cute.jit
def store_hidden(
    spec: Constexpr[A16Spec],
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    acc: cute.Tensor,
    scales: list[Float32],
    staging: Int32,
    warp: Int32,
) -> None:
    """A warp's store is one whole core matrix of FC2's operand."""
    alphas = [scale * spec.weight_scale for scale in scales]
    biases = load_biases(spec, args, work, warp)
    encode = activations.load_hidden_encode(fc1) if const_expr(spec.w4a4) else None
    matrix = first_unit(spec, work, warp) * (2 // len(scales))
    chunk = matrix // CHUNK_CORE_MATRICES
    target = hidden_tile(args, work) + (
        chunk * work.padded_rows * CHUNK_ROW_BYTES
        + (matrix & CHUNK_CORE_MATRICES - 1) * CORE_MATRIX_BYTES
        + cute.arch.lane_idx() * 4
    )
    rows = Int32(cutlass.select_(chunk < args.hidden_chunks, work.rows, Int32(0)))
    for group in cutlass.range_constexpr(acc.shape[0] // 4):
        pairs = scale_rows(row_pairs(spec, acc, group), alphas, biases)
        pairs = activations.activate(spec.epilogue, pairs, fc1)
        if const_expr(spec.w4a4):
            pairs = round_matrices(pairs, encode, staging, warp)
        for index in cutlass.range_constexpr(len(pairs)):
            offset = group * GROUP_BYTES + index * CORE_MATRIX_BYTES
            word = ptx.pack_pair(pairs[index][0], pairs[index][1], "bfloat16")
            ptx.store_if(group * ROW_GROUP < rows, target + offset, word)
