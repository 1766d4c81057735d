"""What the math warps do with their sums.

For row group g, `acc[4 * g + 2 * h + t, unit]` is weight row `lane // 4 + 8 * h` of the unit
times token `8 * g + 2 * (lane % 4) + t`.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import activations, ptx
from moe_gemm.backends.cutedsl.kernels.finalize import emit_if, row_factors, row_targets
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared
from moe_gemm.backends.cutedsl.kernels.persistent.spec import STAGED_GROUPS, PersistentSpec
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import (
    Fc2Args,
    GemmArgs,
)
from moe_gemm.backends.cutedsl.kernels.split_k import is_last_split_at, reduce_splits
from moe_gemm.formats.geometry import ROW_GROUP, UNIT_ROWS


def first_unit(spec: PersistentSpec, work: Work, warp: Int32) -> Int32:
    """The index of a warp's first unit among all of the expert's units."""
    return (work.block * spec.math_warps + warp) * spec.warp_units


def whole_tile(
    spec: PersistentSpec,
    args: GemmArgs,
    shared: Shared,
    work: Work,
    queue_state: PipelineState,
    acc: cute.Tensor,
) -> Work:
    """Reduces the splits of K. Only the last of them goes on with rows to store."""
    if shared.is_last_split is None:
        return work
    return reduce_splits(
        spec.is_fc1, args, work, acc, is_last_split_at(shared.is_last_split, queue_state)
    )


def load_biases(spec: PersistentSpec, args: GemmArgs, work: Work, warp: Int32) -> list[Float32]:
    """Loads the biases of this thread's two rows of each unit, if the kernel has any."""
    if not spec.biased:
        return []
    span = spec.warp_units * UNIT_ROWS
    first = activations.bias_address(args, work, first_unit(spec, work, warp) * UNIT_ROWS, span)
    first += (cute.arch.lane_idx() >> 2) * 4
    return [ptx.load(first + row * 4, kind=Float32)[0] for row in range(0, span, 8)]


def row_pairs(spec: PersistentSpec, acc: cute.Tensor, group: int) -> list[list[Float32]]:
    """Returns, for each of this thread's weight rows, its two tokens' sums in a row group."""
    starts = (4 * group, 4 * group + 2)
    return [[acc[at, u], acc[at + 1, u]] for u in range(spec.warp_units) for at in starts]


def scale_rows(
    pairs: list[list[Float32]], alphas: list[Float32], biases: list[Float32]
) -> list[list[Float32]]:
    """Scales the rows by the alphas in turn, and adds the biases. Either list may be empty."""
    if alphas:
        pairs = [[v * alphas[row % len(alphas)] for v in pair] for row, pair in enumerate(pairs)]
    return [[v + biases[row] for v in pair] for row, pair in enumerate(pairs)] if biases else pairs


def weigh_group(
    spec: PersistentSpec,
    acc: cute.Tensor,
    slot: Int32,
    group: int,
    alphas: list[Float32],
    biases: list[Float32],
) -> list[Uint32]:
    """A row group's results times their rows' factors, as 8x8 fragments."""
    own = row_factors(slot) + (cute.arch.lane_idx() & 3) * 8
    first, second = ptx.load(own + group * ROW_GROUP * 4, 2, Float32)
    pairs = scale_rows(row_pairs(spec, acc, group), alphas, biases)
    return [ptx.pack_pair(low * first, high * second, spec.dtype) for low, high in pairs]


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
    spec: Constexpr[PersistentSpec],
    args: GemmArgs,
    fc2: Fc2Args,
    work: Work,
    acc: cute.Tensor,
    alphas: list[Float32],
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
    biases = load_biases(spec, args, work, warp)
    groups = acc.shape[0] // 4
    for first in cutlass.range_constexpr(0, groups, STAGED_GROUPS):
        batch = range(first, min(first + STAGED_GROUPS, groups))
        weighed = [weigh_group(spec, acc, slot, g, alphas, biases) for g in batch]
        pieces = transpose_groups(weighed, staging)
        places = [ptx.load(targets + g * ROW_GROUP * 4)[0] for g in batch]
        for index in cutlass.range_constexpr(len(batch)):
            address = ptx.row_address(out, places[index], fc2.out_width * 2)
            emit_if(spec, batch[index] * ROW_GROUP < rows, address, pieces[index])
