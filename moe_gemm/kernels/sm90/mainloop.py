"""The K loop of the math warps: decode one batch of fragments while the last one multiplies."""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from moe_gemm.kernels import ptx
from moe_gemm.kernels.ring import Cursor, Ring
from moe_gemm.kernels.sm90 import wgmma
from moe_gemm.kernels.sm90.decode import decode_fragment, decode_scales
from moe_gemm.kernels.sm90.spec import (
    PANEL_CHUNK_BYTES,
    PANEL_UNITS,
    STEP_K,
    UNIT_BYTES,
    UNIT_CODE_BYTES,
    GemmSpec,
)
from moe_gemm.kernels.specs import CHUNK_K, CHUNK_ROW_BYTES

CHUNK_STEPS = CHUNK_K // STEP_K
Packed = list[tuple[list[Uint32], list[Uint32]]]
"""A thread's code words and scale words of one chunk, for each of its warp's units."""


def packed_offsets(spec: GemmSpec, warp: Int32) -> tuple[Int32, Int32]:
    """Where in a stage this thread's first codes and scales lie."""
    lane, unit = cute.arch.lane_idx(), warp * spec.warp_units
    start = (unit // PANEL_UNITS) * spec.stage_panel_bytes + (unit % PANEL_UNITS) * UNIT_BYTES
    start += spec.stage_token_bytes
    return start + lane * 16, start + UNIT_CODE_BYTES + (lane >> 2) * 8


def load_packed(spec: GemmSpec, stage: Int32, offsets: tuple[Int32, Int32], chunk: int) -> Packed:
    """Reads one chunk of a stage."""
    codes, scales = (stage + offset for offset in offsets)
    starts = [chunk * PANEL_CHUNK_BYTES + unit * UNIT_BYTES for unit in range(spec.warp_units)]
    return [(ptx.load(codes + at, 4, Uint32), ptx.load(scales + at, 2, Uint32)) for at in starts]


def multiply_batch(
    spec: GemmSpec,
    sums: cute.Tensor,
    packed: Packed,
    descriptor: Int32,
    first_step: int,
    width: int,
) -> list[list[Uint32]]:
    """Decodes and starts a few K steps, waits for the batch before, and returns the fragments."""
    chunk, first_step = divmod(first_step, CHUNK_STEPS)
    chunk_offset = chunk * spec.token_tile * CHUNK_ROW_BYTES
    dtype, fragments = spec.math_dtype, {}
    for step in range(first_step, first_step + spec.batch_steps):
        for unit, (codes, scales) in enumerate(packed):
            step_scales = decode_scales(scales[step // 2], step % 2 == 1, dtype)
            fragments[step, unit] = decode_fragment(codes[step], step_scales, dtype)
    warpgroup.fence()
    for (step, unit), fragment in fragments.items():
        tokens = descriptor + wgmma.descriptor_offset(chunk_offset, step, spec.is_fc1)
        wgmma.multiply(sums, unit, fragment, tokens, width, dtype, gathered=spec.is_fc1)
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
    spec: Constexpr[GemmSpec],
    stages: Ring,
    cursor: Cursor,
    warp: Int32,
    k_chunks: Int32,
    width: Constexpr[int],
) -> tuple[cute.Tensor, Cursor]:
    """The sums over all of K. A stage is freed once the first batch of the next is under way."""
    sums = cute.make_rmem_tensor((width // 2, spec.warp_units), Float32)
    sums.fill(0.0)
    offsets = packed_offsets(spec, warp)
    in_flight = [[Uint32(0) for _ in range(4)] for _ in range(spec.batch_steps * spec.warp_units)]
    previous, steps = cursor, spec.stage_chunks * CHUNK_STEPS
    for first_chunk in cutlass.range(0, k_chunks, spec.stage_chunks, unroll=1):
        stages.full.wait(cursor)
        stage = stages.slot(cursor)
        packed = [load_packed(spec, stage, offsets, 0)]
        if const_expr(spec.is_fc1):
            # The gather wrote the tokens through the generic proxy.
            cute.arch.fence_view_async_shared()
        descriptor = wgmma.descriptor_base(stage)
        for step in cutlass.range_constexpr(0, steps, spec.batch_steps):
            if const_expr(len(packed) * CHUNK_STEPS == step + spec.batch_steps < steps):
                packed.append(load_packed(spec, stage, offsets, len(packed)))
            in_flight = multiply_batch(
                spec, sums, packed[step // CHUNK_STEPS], descriptor, step, width
            )
            if const_expr(step == 0):
                if (first_chunk > 0) & (cute.arch.lane_idx() == 0):
                    stages.empty.arrive(previous)
        previous = cursor
        cursor = stages.after(cursor)
    wgmma.wait_for_sums(sums, width, spec.warp_units)
    mention(in_flight, stages.data < 0, stages.data)
    stages.empty.arrive_for_warp(previous)
    return sums, cursor
