"""Multiplies e4m3 tokens by e4m3 weights.

`mma.sync` keeps enough bits to sum all of K. So a sum is only cut short where a scale changes,
and is then scaled and added to the accumulators.
"""

from functools import partial
from itertools import product

from cutlass import Float32, Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import SCALE_SET_BYTES
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared
from moe_gemm.backends.cutedsl.kernels.persistent.weights import weight_offsets
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState
from moe_gemm.backends.sm120.kernels import k_loop, tokens
from moe_gemm.backends.sm120.kernels.spec import WarpA8Spec
from moe_gemm.formats.geometry import FP8_PANEL_CHUNK_BYTES, PANEL_UNITS


def load_weights(
    spec: WarpA8Spec, shared: Shared, stage: Int32, offsets: tuple[Int32, ...], halves: range
) -> list[list[list[Uint32]]]:
    """For each unit, the A operands of the K steps in some halves of the chunk."""
    decoder, table, fragments = spec.decoder.code, shared.staging + spec.table_offset, []
    for unit in range(spec.warp_units):
        places = decoder.load_places(spec, stage, offsets, unit)
        loaded = [decoder.load_half(spec, stage, offsets, table, places, unit, h) for h in halves]
        fragments.append([step for half in loaded for step in decoder.make_fragments(half)])
    return fragments


def load_block_scales(spec: WarpA8Spec, stage: Int32, warp: Int32) -> list[Float32]:
    """The weights' scales for this chunk, if they have any. In FC1, gate and up have one each."""
    if not spec.decoder.has_block_scales:
        return []
    panel = warp * spec.warp_units // PANEL_UNITS * spec.stage_panel_bytes
    return ptx.load(stage + panel + FP8_PANEL_CHUNK_BYTES, 1 + spec.is_fc1, Float32)


def sum_scales(
    spec: WarpA8Spec, scale_set: Int32, rows: list[Float32], groups: range
) -> dict[int, list[Float32]]:
    """For each of a pair of row groups, what its four sums are scaled by, or nothing."""
    if spec.is_fc1:
        return {group: [scale for scale in rows for _ in range(2)] for group in groups}
    own = scale_set + (cute.arch.lane_idx() & 3) * (SCALE_SET_BYTES // 4) + 2 * groups[0]
    word = ptx.load(own, 1, Uint32)[0]
    # A token's scale is the top byte of a float.
    scales = [(word << 24 - 8 * byte & Uint32(0xFF000000)).bitcast(Float32) for byte in range(4)]
    scales = [scale * rows[0] for scale in scales] if rows else scales
    return {group: 2 * scales[2 * index : 2 * index + 2] for index, group in enumerate(groups)}


def add_product(
    sums: list[Float32], a: list[list[Uint32]], b: list[list[Uint32]], scales: list[Float32]
) -> list[Float32]:
    """Adds some K steps of one unit and one row group."""
    part = [Float32(0.0)] * 4 if scales else sums
    for operands in zip(a, b, strict=True):
        part = ptx.multiply_in_warp(part, *operands, "e4m3")
    return [ptx.fma(*terms) for terms in zip(part, scales, sums, strict=True)] if scales else part


def hold_back_loads(shared: Shared, sums: list[Float32]) -> None:
    """Makes later loads wait for these sums, by a store of them that never runs.

    Left alone, ptxas starts all of a stage's partial sums before it adds any, and spills.
    """
    ptx.store_if(shared.staging < 0, shared.staging, *sums)


def multiply_stage(
    spec: WarpA8Spec, shared: Shared, warp: Int32, state: PipelineState, acc: cute.Tensor
) -> None:
    """A stage is one chunk, whose two halves may have different scales in FC2."""
    stage, slot = shared.stages.slot(state), shared.tokens.slot(state)
    starts = [slot + offset for offset in tokens.half_offsets(spec.is_fc1)]
    header, length = (0, 2) if spec.is_fc1 else (spec.hidden_chunk[1], spec.scale_k // HALF_K)
    intervals = [range(first, first + length) for first in range(0, 2, length)]
    pairs, rows = k_loop.group_pairs(acc), load_block_scales(spec, stage, warp)

    def load_tokens(batch: tuple[range, range]) -> dict[int, list[list[Uint32]]]:
        halves, groups = batch
        return {
            g: [step for half in halves for step in tokens.load_steps(starts[half] + header, g)]
            for g in groups
        }

    batches = k_loop.read_ahead(load_tokens, list(product(intervals, pairs)))
    for index, halves in enumerate(intervals):
        a = load_weights(spec, shared, stage, weight_offsets(spec, warp), halves)
        for groups in pairs:
            b = next(batches)
            scales = sum_scales(spec, slot + index * SCALE_SET_BYTES, rows, groups)
            for group, unit in product(groups, range(spec.warp_units)):
                before = k_loop.sums_of(acc, group, unit)
                sums = add_product(before, a[unit], b[group], scales[group])
                k_loop.set_sums(acc, group, unit, sums)
                if scales[group]:
                    hold_back_loads(shared, sums)


def multiply_tile(
    spec: WarpA8Spec, shared: Shared, state: PipelineState, warp: Int32, k_chunks: Int32, width: int
) -> tuple[cute.Tensor, PipelineState]:
    """The sums over all of K."""
    multiply = partial(multiply_stage, spec, shared, warp)
    return k_loop.sum_over_k(spec, multiply, shared.stages, state, k_chunks, width)
