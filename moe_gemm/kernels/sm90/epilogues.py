"""What the math warps do with their sums.

For row group g, `sums[4 * g + 2 * h + t, unit]` is weight row `lane // 4 + 8 * h` of the unit
times token `8 * g + 2 * (lane % 4) + t`.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute

from moe_gemm.kernels import activations, ptx
from moe_gemm.kernels.finalize import row_factors, row_targets
from moe_gemm.kernels.handover import hidden_tile
from moe_gemm.kernels.scheduler import Work
from moe_gemm.kernels.sm90.spec import DECODE_SCALE, STAGED_GROUPS, UNIT_ROWS, GemmSpec
from moe_gemm.kernels.sm90.wgmma import CORE_MATRIX_BYTES
from moe_gemm.kernels.specs import (
    CHUNK_ROW_BYTES,
    GROUP_BYTES,
    ROW_GROUP,
    Fc1Args,
    Fc2Args,
    GemmArgs,
)

CHUNK_CORE_MATRICES = GROUP_BYTES // CORE_MATRIX_BYTES


def first_unit(spec: GemmSpec, work: Work, warp: Int32) -> Int32:
    """Among all of the expert's units."""
    return (work.block * spec.math_warps + warp) * spec.warp_units


def load_fc1_scales(spec: GemmSpec, args: GemmArgs, work: Work) -> list[Float32]:
    """The global scales of gate and up, or of up alone."""
    count = 2 if spec.epilogue in activations.GATED else 1
    return ptx.load(args.global_scales + Int64(work.expert) * (4 * count), count, Float32)


def activate_group(
    spec: GemmSpec, fc1: Fc1Args, sums: cute.Tensor, alphas: list[Float32], group: int
) -> list[Uint32]:
    """This thread's word of each 8-channel by 8-token core matrix of a row group."""
    pairs = []
    for unit in range(spec.warp_units):
        values = [sums[4 * group + index, unit] for index in range(4)]
        if spec.epilogue in activations.GATED:
            activate = activations.GATED[spec.epilogue]
            gates, ups = values[:2], values[2:]
            pairs.append([activate(gates[t] * alphas[0], ups[t] * alphas[1], fc1) for t in (0, 1)])
        else:
            values = [activations.relu2(value * alphas[0]) for value in values]
            pairs += [values[:2], values[2:]]
    return [ptx.pack_pair(low, high, "bfloat16") for low, high in pairs]


@cute.jit
def store_hidden(
    spec: Constexpr[GemmSpec],
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    sums: cute.Tensor,
    scales: list[Float32],
    warp: Int32,
) -> None:
    """FC1's epilogue. A warp's store is one whole core matrix of FC2's operand."""
    alphas = [scale * DECODE_SCALE for scale in scales]
    matrix = first_unit(spec, work, warp) * (2 // len(scales))
    chunk = matrix // CHUNK_CORE_MATRICES
    target = hidden_tile(args, work) + (
        chunk * work.padded_rows * CHUNK_ROW_BYTES
        + (matrix % CHUNK_CORE_MATRICES) * CORE_MATRIX_BYTES
        + cute.arch.lane_idx() * 4
    )
    rows = Int32(cutlass.select_(chunk < args.hidden_chunks, work.rows, Int32(0)))
    for group in cutlass.range_constexpr(sums.shape[0] // 4):
        words = activate_group(spec, fc1, sums, alphas, group)
        for index in cutlass.range_constexpr(len(words)):
            offset = group * GROUP_BYTES + index * CORE_MATRIX_BYTES
            ptx.store_if(group * ROW_GROUP < rows, target + offset, words[index])


def weigh_group(spec: GemmSpec, sums: cute.Tensor, slot: Int32, group: int) -> list[Uint32]:
    """A row group's sums times their rows' factors, as 8x8 fragments."""
    pair = row_factors(slot) + (cute.arch.lane_idx() & 3) * 8
    factors = ptx.load(pair + group * ROW_GROUP * 4, 2, Float32)
    return [
        ptx.pack_pair(sums[at, unit] * factors[0], sums[at + 1, unit] * factors[1], spec.dtype)
        for unit in range(spec.warp_units)
        for at in (4 * group, 4 * group + 2)
    ]


def transpose_groups(groups: list[list[Uint32]], staging: Int32) -> list[list[Uint32]]:
    """In each row group, gives lane l the l % 4-th quarter of the columns of token l // 4."""
    lane, count = cute.arch.lane_idx(), len(groups[0])
    row_bytes, shift = 16 * count, 1 if count == 4 else 2

    def address(token: Int32, byte: Int32) -> Int32:
        # Swizzled, so that the eight rows of a fragment fall into different banks.
        return staging + token * row_bytes + ((byte ^ ((token >> shift) << 4)) & (row_bytes - 1))

    target = address(lane & 7, (lane >> 3) << 4)
    source = address(lane >> 2, (lane & 3) * (4 * count))
    offsets = [index * ROW_GROUP * row_bytes for index in range(len(groups))]
    cute.arch.sync_warp()
    for offset, fragments in zip(offsets, groups, strict=True):
        ptx.store_transposed(target + offset, fragments)
    cute.arch.sync_warp()
    return [ptx.load(source + offset, count, Uint32) for offset in offsets]


@cute.jit
def add_to_output(
    spec: Constexpr[GemmSpec],
    fc2: Fc2Args,
    work: Work,
    sums: cute.Tensor,
    slot: Int32,
    staging: Int32,
    warp: Int32,
) -> None:
    """FC2's epilogue. Each warp works alone, and touches whole sectors of the output."""
    lane = cute.arch.lane_idx()
    row = lane >> 2
    column = first_unit(spec, work, warp) * UNIT_ROWS + (lane & 3) * (4 * spec.warp_units)
    rows = Int32(cutlass.select_(column < fc2.out_width, work.rows - row, Int32(0)))
    out = fc2.out + Int64(column) * 2
    targets = row_targets(slot, spec.token_tile) + row * 4
    groups = sums.shape[0] // 4
    for first in cutlass.range_constexpr(0, groups, STAGED_GROUPS):
        batch = range(first, min(first + STAGED_GROUPS, groups))
        pieces = transpose_groups([weigh_group(spec, sums, slot, g) for g in batch], staging)
        places = [ptx.load(targets + g * ROW_GROUP * 4)[0] for g in batch]
        for index in cutlass.range_constexpr(len(batch)):
            wanted = batch[index] * ROW_GROUP < rows
            address = ptx.row_address(out, places[index], fc2.out_width * 2)
            if const_expr(spec.epilogue == "atomic"):
                ptx.add_pairs_if(wanted, address, pieces[index], spec.dtype)
            else:
                ptx.store_if(wanted, address, *pieces[index])
