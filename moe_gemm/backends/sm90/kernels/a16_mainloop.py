"""The K loop of the math warps: decode one batch of fragments while the last one multiplies."""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import CHUNK_STEPS
from moe_gemm.backends.cutedsl.kernels.persistent.weights import weight_offsets
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring
from moe_gemm.backends.sm90.kernels import wgmma
from moe_gemm.backends.sm90.kernels.a16_spec import Sm90Spec
from moe_gemm.formats.geometry import (
    CHUNK_ROW_BYTES,
)


def load_chunk(spec: Sm90Spec, stage: Int32, offsets: tuple[Int32, ...], chunk: int) -> Any:
    """What the decoder holds of one chunk of a stage."""
    return spec.decoder.code.load_chunk(spec, stage, offsets, chunk * spec.panel_chunk_bytes)


def multiply_batch(
    spec: Sm90Spec,
    acc: cute.Tensor,
    weights: Any,
    descriptor: Int32,
    first_step: int,
    width: int,
) -> list[list[Uint32]]:
    """Decodes and starts a few K steps, waits for the batch before, and returns the fragments."""
    chunk, first_step = divmod(first_step, CHUNK_STEPS)
    chunk_offset, dtype = chunk * spec.token_tile * CHUNK_ROW_BYTES, spec.math_dtype
    fragments = {
        (step, unit): spec.decoder.code.make_fragment(spec, weights, step, unit)
        for step in range(first_step, first_step + spec.batch_steps)
        for unit in range(spec.warp_units)
    }
    warpgroup.fence()
    for (step, unit), fragment in fragments.items():
        tokens = descriptor + wgmma.descriptor_offset(chunk_offset, step, spec.is_fc1)
        wgmma.multiply(acc, unit, fragment, tokens, width, dtype, gathered=spec.is_fc1)
    warpgroup.commit_group()
    warpgroup.wait_group(1)
    return list(fragments.values())


def mention(fragments: list[list[Uint32]], never: Boolean, address: Int32) -> None:
    """Reads the fragments that were in flight across the loop's back edge, in name only.

    ptxas keeps those registers alive up to the next wait. If they have no value on the first
    pass, it reserves them through the whole kernel, for every width, runs out, and serialises
    all wgmmas. A store that never runs makes their first value count.
    """
    for fragment in fragments:
        ptx.store_if(never, address, *fragment)


@cute.jit
def multiply_tile(
    spec: Constexpr[Sm90Spec],
    stages: Ring,
    state: PipelineState,
    warp: Int32,
    k_chunks: Int32,
    width: Constexpr[int],
) -> tuple[cute.Tensor, PipelineState]:
    """The sums over all of K. A stage is freed once the first batch of the next is under way."""
    acc = cute.make_rmem_tensor((width // 2, spec.warp_units), Float32)
    acc.fill(0.0)
    offsets = weight_offsets(spec, warp)
    in_flight = [[Uint32(0) for _ in range(4)] for _ in range(spec.batch_steps * spec.warp_units)]
    previous, steps = state, spec.stage_chunks * CHUNK_STEPS
    for first_chunk in cutlass.range(0, k_chunks, spec.stage_chunks, unroll=1):
        stages.full.wait(state)
        stage = stages.slot(state)
        chunks = [load_chunk(spec, stage, offsets, 0)]
        if const_expr(spec.is_fc1):
            # The gather wrote the tokens through the generic proxy.
            cute.arch.fence_view_async_shared()
        descriptor = wgmma.descriptor_base(spec, stage)
        for step in cutlass.range_constexpr(0, steps, spec.batch_steps):
            if const_expr(len(chunks) * CHUNK_STEPS == step + spec.batch_steps < steps):
                chunks.append(load_chunk(spec, stage, offsets, len(chunks)))
            in_flight = multiply_batch(
                spec, acc, chunks[step // CHUNK_STEPS], descriptor, step, width
            )
            if const_expr(step == 0):
                if (first_chunk > 0) & (cute.arch.lane_idx() == 0):
                    stages.empty.arrive(previous)
        previous = state
        state = stages.after(state)
    wgmma.wait_for_acc(acc, width, spec.warp_units)
    mention(in_flight, stages.data < 0, stages.data)
    stages.empty.arrive_for_warp(previous)
    return acc, state
