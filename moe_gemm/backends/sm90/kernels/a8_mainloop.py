"""The K loop on the FP8 tensor cores.

They drop the low bits of a long sum, and scales change along K. So they only sum a short *run* of K
for one unit, which is then scaled and added to the float32 totals. Meanwhile the other warpgroup
has the tensor cores. A *batch* is half a chunk, and the next is decoded while one multiplies.
"""

from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.ring import Cursor
from moe_gemm.backends.sm90.kernels import wgmma
from moe_gemm.backends.sm90.kernels.a8_spec import HALF_K, SCALE_SET_BYTES, A8Spec
from moe_gemm.backends.sm90.kernels.mainloop import weight_offsets
from moe_gemm.backends.sm90.kernels.shared import Shared
from moe_gemm.formats.geometry import FP8_PANEL_CHUNK_BYTES, PANEL_UNITS, cdiv

Fragments: TypeAlias = list[list[Uint32]]


class Batch(NamedTuple):
    """Within one pass of the loop."""

    chunk: int
    unit: int
    half: int
    starts_run: bool = True
    ends_run: bool = False


def plan_pass(spec: A8Spec) -> list[Batch]:
    """The batches in order."""
    length = spec.sum_k // HALF_K
    return [
        Batch((first + at) // 2, unit, (first + at) % 2, at == 0, at == length - 1)
        for first in range(0, 2 * spec.pass_chunks, length)
        for unit in range(spec.warp_units)
        for at in range(length)
    ]


class Offsets(NamedTuple):
    """Where in a stage a thread finds its weights, and its panel's block scales."""

    weights: tuple[Int32, ...]
    block_scales: Int32


def await_stage(spec: A8Spec, shared: Shared, cursor: Cursor) -> None:
    """Waits until a stage may be multiplied."""
    shared.stages.full.wait(cursor)
    if spec.is_fc1:
        # The gather wrote the tokens through the generic proxy.
        cute.arch.fence_view_async_shared()


def load_batch(spec: A8Spec, shared: Shared, offsets: Offsets, at: Cursor, batch: Batch) -> object:
    """What the decoder holds of a batch."""
    stage, table = shared.stages.slot(at), shared.staging + spec.table_offset
    return spec.decoder.code.load_half(spec, stage, offsets.weights, table, batch.unit, batch.half)


def start_batch(
    spec: A8Spec,
    tokens: Int32,
    batch: Batch,
    fragments: Fragments,
    sums: list[Float32],
    never: Boolean,
) -> list[Float32]:
    """Starts its wgmmas.

    If ptxas knew that a run drops the old sums, it would start the run in other registers before
    the last had been added, and spill. So they are kept on a condition that `never` holds.
    """
    descriptor, header = wgmma.descriptor_base(tokens), 0 if spec.is_fc1 else spec.hidden_chunk[1]
    warpgroup.fence()
    for step, fragment in enumerate(fragments, 2 * batch.half):
        operand = descriptor + wgmma.descriptor_offset(header, step, spec.is_fc1)
        keep = never if batch.starts_run and step % 2 == 0 else Boolean(True)
        sums = wgmma.multiply_e4m3(sums, keep, fragment, operand, gathered=spec.is_fc1)
    warpgroup.commit_group()
    return sums


def load_token_scales(spec: A8Spec, tokens: Int32, batch: Batch, width: int) -> list[Uint32]:
    """In FC2, a byte for each of this thread's tokens."""
    first = tokens + batch.half * HALF_K // spec.scale_k * SCALE_SET_BYTES
    first += (cute.arch.lane_idx() & 3) * (SCALE_SET_BYTES // 4)
    words = cdiv(width, 16)
    count = words if words <= 2 else 4
    return [word for at in range(0, words, 4) for word in ptx.load(first + 4 * at, count, Uint32)]


def top_byte(word: Uint32, byte: int) -> Float32:
    """The float whose top byte is one of a word's."""
    bits = word << 24 if byte == 0 else ptx.permute(word, Uint32(0), Uint32(byte << 12 | 0x444))
    return bits.bitcast(Float32)


def add_run(
    spec: A8Spec,
    shared: Shared,
    offsets: Offsets,
    at: Cursor,
    batch: Batch,
    sums: list[Float32],
    totals: cute.Tensor,
) -> list[Float32]:
    """Waits for the run that a batch ends, adds it to the totals, and returns its sums."""
    rows: list[Float32] = []
    if spec.decoder.has_block_scales:
        # Only gate and up, which alternate in FC1, have different ones.
        rows = ptx.load(shared.stages.slot(at) + offsets.block_scales, 1 + spec.is_fc1, Float32)
    if spec.is_fc1:
        sums = wgmma.finished(sums)
        for index, value in enumerate(sums):
            # A plain addition would be moved to the end of the pass.
            scale = rows[index // 2 % 2] if rows else Float32(1.0)
            totals[index, batch.unit] = ptx.fma(value, scale, totals[index, batch.unit])
        return sums
    words = load_token_scales(spec, shared.tokens.slot(at), batch, 2 * len(sums))
    sums = wgmma.finished(sums)
    for token in range(len(sums) // 2):
        scale = top_byte(words[token // 4], token % 4)
        scale = scale * rows[0] if rows else scale
        for index in (token // 2 * 4 + token % 2 + 2 * row for row in range(2)):
            totals[index, batch.unit] = ptx.fma(sums[index], scale, totals[index, batch.unit])
    return sums


def multiply_pass(
    spec: A8Spec,
    shared: Shared,
    offsets: Offsets,
    totals: cute.Tensor,
    cursor: Cursor,
    fragments: Fragments,
    sums: list[Float32],
    chunks_left: Int32,
) -> tuple[Cursor, Fragments, list[Float32]]:
    """Takes its first batch decoded, and returns the next pass's. No wgmma outlasts it."""
    is_last, never = chunks_left == spec.pass_chunks, shared.staging < 0
    cursors, batches = [cursor], plan_pass(spec)
    for _ in range(spec.pass_chunks):
        cursors.append(shared.stages.after(cursors[-1]))
    cursor = cursors[-1]
    # With nothing to follow, it decodes its own last stage again, which needs no branch.
    choices = zip(cursors[-2], cursor, strict=True)
    cursors[-1] = Cursor(*(Int32(cutlass.select_(is_last, *both)) for both in choices))
    last_uses = {batch.chunk: batch for batch in batches}.values()
    awaited, following = 0, [*batches[1:], Batch(spec.pass_chunks, 0, 0)]
    for index, (batch, upcoming) in enumerate(zip(batches, following, strict=True)):
        at = cursors[batch.chunk]
        sums = start_batch(spec, shared.tokens.slot(at), batch, fragments, sums, never)
        if upcoming.chunk > awaited:
            awaited = upcoming.chunk
            await_stage(spec, shared, cursors[awaited])
        loaded = load_batch(spec, shared, offsets, cursors[upcoming.chunk], upcoming)
        if not batch.starts_run:
            warpgroup.wait_group(1)
            if batches[index - 1] in last_uses:
                shared.stages.empty.arrive_for_warp(cursors[batches[index - 1].chunk])
        fragments = spec.decoder.code.make_fragments(loaded)
        if batch.ends_run:
            sums = add_run(spec, shared, offsets, at, batch, sums, totals)
            if batch in last_uses:
                shared.stages.empty.arrive_for_warp(at)
    return cursor, fragments, sums


@cute.jit
def multiply_tile(
    spec: Constexpr[A8Spec],
    shared: Shared,
    cursor: Cursor,
    warp: Int32,
    k_chunks: Int32,
    width: Constexpr[int],
) -> tuple[cute.Tensor, Cursor]:
    """The sums over all of K."""
    totals = cute.make_rmem_tensor((width // 2, spec.warp_units), Float32)
    totals.fill(0.0)
    panel = warp * spec.warp_units // PANEL_UNITS * spec.stage_panel_bytes
    offsets = Offsets(weight_offsets(spec, warp), panel + FP8_PANEL_CHUNK_BYTES)
    await_stage(spec, shared, cursor)
    first = load_batch(spec, shared, offsets, cursor, Batch(0, 0, 0))
    fragments = spec.decoder.code.make_fragments(first)
    sums = [Float32(0.0) for _ in range(width // 2)]
    for left in cutlass.range(k_chunks, 0, -spec.pass_chunks, unroll=1):
        cursor, fragments, sums = multiply_pass(
            spec, shared, offsets, totals, cursor, fragments, sums, left
        )
    return totals, cursor
