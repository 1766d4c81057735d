"""Multiplies NVFP4 tokens by NVFP4 weights, a chunk with each MMA."""

from functools import partial
from itertools import product
from typing import Any, TypeAlias

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.persistent.weights import weight_offsets
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring
from moe_gemm.backends.sm120.kernels import k_loop
from moe_gemm.backends.sm120.kernels.spec import GROUP_CHUNK_BYTES, WarpW4A4Spec
from moe_gemm.backends.sm120.kernels.w4a4 import layout, mma

Tokens: TypeAlias = dict[int, tuple[list[Uint32], Uint32]]
"""By row group, a lane's codes and scales."""


def load_tokens(spec: WarpW4A4Spec, stage: Int32, batch: tuple[int, range]) -> Tokens:
    """Reads one chunk of a pair of row groups. Every lane of a quad takes its token's scales."""
    (chunk, groups), lane = batch, cute.arch.lane_idx()
    first = chunk * spec.token_tile * spec.chunk_row_bytes + groups[0] * GROUP_CHUNK_BYTES
    own_codes = stage + layout.code_offset((lane >> 1 & 8) + (lane & 7), (lane & 8) * 2)
    own_scales = stage + layout.scale_offset(lane >> 2)
    codes = ptx.load_matrices(own_codes + first, 2 * len(groups))
    starts = (first + index * GROUP_CHUNK_BYTES for index in range(len(groups)))
    scales = [ptx.load(own_scales + start, 1, Uint32)[0] for start in starts]
    return {group: (codes[2 * i : 2 * i + 2], scales[i]) for i, group in enumerate(groups)}


def multiply_stage(
    spec: WarpW4A4Spec,
    stages: Ring,
    offsets: tuple[Int32, ...],
    state: PipelineState,
    acc: cute.Tensor,
) -> None:
    """A chunk of weights meets every row group."""
    stage, chunks, pairs = stages.slot(state), range(spec.stage_chunks), k_loop.group_pairs(acc)
    operand: Any = mma.Emulated if spec.is_emulated else mma.Native
    starts = [chunk * spec.panel_chunk_bytes for chunk in chunks]
    load_weights = partial(spec.decoder.code.load_chunk, spec, stage, offsets)
    batches = k_loop.read_ahead(partial(load_tokens, spec, stage), list(product(chunks, pairs)))
    for weights in k_loop.read_ahead(load_weights, starts):
        units = [operand(*unit) for unit in weights]
        for _ in pairs:
            for group, loaded in next(batches).items():
                b = operand(*loaded)
                for unit, a in enumerate(units):
                    k_loop.set_sums(acc, group, unit, a.times(b, k_loop.sums_of(acc, group, unit)))


def multiply_tile(
    spec: WarpW4A4Spec, stages: Ring, state: PipelineState, warp: Int32, k_chunks: Int32, width: int
) -> tuple[cute.Tensor, PipelineState]:
    """The sums over all of K."""
    multiply = partial(multiply_stage, spec, stages, weight_offsets(spec, warp))
    return k_loop.sum_over_k(spec, multiply, stages, state, k_chunks, width)
