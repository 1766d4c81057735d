"""Multiplies 16-bit tokens by weights that the shared decoders bring to 16 bits."""

from functools import partial
from itertools import product
from typing import Any

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.persistent.weights import weight_offsets
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring
from moe_gemm.backends.sm120.kernels import k_loop, tokens
from moe_gemm.backends.sm120.kernels.spec import WarpA16Spec


def multiply_stage(
    spec: WarpA16Spec,
    stages: Ring,
    offsets: tuple[Int32, ...],
    halves: list[Int32],
    state: PipelineState,
    acc: cute.Tensor,
) -> None:
    """Weights are decoded half a chunk at a time, and then meet every row group."""
    stage, decoder, units = stages.slot(state), spec.decoder.code, range(spec.warp_units)
    chunks, pairs = range(spec.stage_chunks), k_loop.group_pairs(acc)

    def load_weights(chunk: int) -> Any:
        return decoder.load_chunk(spec, stage, offsets, chunk * spec.panel_chunk_bytes)

    def load_tokens(batch: tuple[int, Int32, range]) -> dict[int, list[list[Uint32]]]:
        chunk, half, groups = batch
        first = stage + half + chunk * spec.token_tile * spec.chunk_row_bytes
        # FC1 stores a channel's tokens together.
        return {g: tokens.load_steps(first, g, transposed=not spec.is_fc1) for g in groups}

    batches = k_loop.read_ahead(load_tokens, list(product(chunks, halves, pairs)))
    for weights in k_loop.read_ahead(load_weights, chunks):
        for steps in ((0, 1), (2, 3)):
            a = [[decoder.make_fragment(spec, weights, step, u) for u in units] for step in steps]
            for _ in pairs:
                b = next(batches)
                for step, group, unit in product(range(2), b, units):
                    before = k_loop.sums_of(acc, group, unit)
                    sums = ptx.multiply_in_warp(
                        before, a[step][unit], b[group][step], spec.math_dtype
                    )
                    k_loop.set_sums(acc, group, unit, sums)


def multiply_tile(
    spec: WarpA16Spec, stages: Ring, state: PipelineState, warp: Int32, k_chunks: Int32, width: int
) -> tuple[cute.Tensor, PipelineState]:
    """The sums over all of K."""
    own = weight_offsets(spec, warp), tokens.half_offsets(spec.is_fc1)
    multiply = partial(multiply_stage, spec, stages, *own)
    return k_loop.sum_over_k(spec, multiply, stages, state, k_chunks, width)
