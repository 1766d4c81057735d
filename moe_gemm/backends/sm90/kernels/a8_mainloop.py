"""The K loop on the FP8 tensor cores.

They drop the low bits of a long sum, and scales change along K. So they only sum a short *interval*
of K for one unit, which is then *promoted*: scaled and added to the float32 totals. Meanwhile the
other warpgroup has the tensor cores. An interval is started in *batches*. With 4-bit weights, one
batch multiplies while the next is decoded and a third is read from shared memory.
"""

from typing import Any, NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import HALF_K
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import SCALE_SET_BYTES
from moe_gemm.backends.cutedsl.kernels.persistent.shared import Shared
from moe_gemm.backends.cutedsl.kernels.persistent.weights import weight_offsets
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState
from moe_gemm.backends.sm90.kernels import wgmma
from moe_gemm.backends.sm90.kernels.a8_spec import Batch, Sm90A8Spec
from moe_gemm.formats.geometry import FP8_PANEL_CHUNK_BYTES, PANEL_UNITS, cdiv

Fragments: TypeAlias = list[list[Uint32]]
Loaded: TypeAlias = list[Any]
"""What the decoder holds of a batch, half by half."""


class Offsets(NamedTuple):
    """Where in a stage a thread finds its weights, and its panel's block scales."""

    weights: tuple[Int32, ...]
    block_scales: Int32


def stages_ahead(
    spec: Sm90A8Spec, shared: Shared, state: PipelineState, chunks_left: Int32, batches: int
) -> list[PipelineState]:
    """The stages of so many batches. Past the end of K the last repeats, to save a branch."""
    states = [state]
    for chunk in range(1, spec.chunks_of(batches)):
        after = shared.stages.after(states[-1])
        if chunk >= spec.pass_chunks:
            choices = zip(after, states[-1], strict=True)
            after = PipelineState(
                *(Int32(cutlass.select_(chunks_left > chunk, *two)) for two in choices)
            )
        states.append(after)
    return states


def await_stages(spec: Sm90A8Spec, shared: Shared, states: list[PipelineState]) -> None:
    """Waits until these stages may be multiplied."""
    for state in states:
        shared.stages.full.wait(state)
    if states and spec.is_fc1:
        # The gather wrote the tokens through the generic proxy.
        cute.arch.fence_view_async_shared()


def load_places(
    spec: Sm90A8Spec, shared: Shared, offsets: Offsets, states: list[PipelineState], index: int
) -> list[Uint32]:
    """What the addresses of a batch's other loads depend on."""
    batch, load = spec.batch(index), spec.decoder.code.load_places
    return load(spec, shared.stages.slot(states[batch.chunk]), offsets.weights, batch.unit)


def load_batch(
    spec: Sm90A8Spec,
    shared: Shared,
    offsets: Offsets,
    states: list[PipelineState],
    index: int,
    places: list[Uint32],
) -> Loaded:
    """Loads a batch's weights from shared memory."""
    batch, load = spec.batch(index), spec.decoder.code.load_half
    stage, table = shared.stages.slot(states[batch.chunk]), shared.staging + spec.table_offset
    halves = range(batch.half, batch.half + spec.batch_halves)
    return [load(spec, stage, offsets.weights, table, places, batch.unit, h) for h in halves]


def decode(spec: Sm90A8Spec, loaded: Loaded) -> Fragments:
    """The A operands of a batch's K steps."""
    return [fragment for half in loaded for fragment in spec.decoder.code.make_fragments(half)]


def start_batch(
    spec: Sm90A8Spec,
    tokens: Int32,
    batch: Batch,
    fragments: Fragments,
    acc: list[Float32],
    never: Boolean,
) -> list[Float32]:
    """Starts a batch's wgmmas.

    If ptxas knew that an interval drops the old sums, it would start it in other registers before
    the last had been added, and spill. So they are kept on a condition that `never` holds.
    """
    descriptor = wgmma.descriptor_base(spec, tokens)
    header = 0 if spec.is_fc1 else spec.hidden_chunk[1]
    warpgroup.fence()
    for step, fragment in enumerate(fragments):
        operand = descriptor + wgmma.descriptor_offset(header, 2 * batch.half + step, spec.is_fc1)
        keep = never if batch.starts_interval and step == 0 else Boolean(True)
        acc = wgmma.multiply_e4m3(acc, keep, fragment, operand, gathered=spec.is_fc1)
    warpgroup.commit_group()
    return acc


class IntervalScales(NamedTuple):
    """The weights' block scales, if any, and a set's byte for each of this thread's tokens."""

    rows: list[Float32]
    token_words: list[Uint32]


def load_scales(
    spec: Sm90A8Spec, shared: Shared, offsets: Offsets, at: PipelineState, batch: Batch, width: int
) -> IntervalScales:
    """Loads the scales of the interval that a batch ends."""
    rows: list[Float32] = []
    if spec.decoder.has_block_scales:
        # Only gate and up, which alternate in FC1, have different ones.
        rows = ptx.load(shared.stages.slot(at) + offsets.block_scales, 1 + spec.is_fc1, Float32)
    if not spec.has_scale_sets:
        return IntervalScales(rows, [])
    first = shared.tokens.slot(at) + batch.half * HALF_K // spec.scale_k * SCALE_SET_BYTES
    first += (cute.arch.lane_idx() & 3) * (SCALE_SET_BYTES // 4)
    words = cdiv(width, 16)
    count = words if words <= 2 else 4
    loads = (ptx.load(first + 4 * word, count, Uint32) for word in range(0, words, 4))
    return IntervalScales(rows, [word for some in loads for word in some])


def top_byte(word: Uint32, byte: int) -> Float32:
    """The float whose top byte is one of a word's."""
    bits = word << 24 if byte == 0 else ptx.permute(word, Uint32(0), Uint32(byte << 12 | 0x444))
    return bits.bitcast(Float32)


def promote(acc: list[Float32], scales: IntervalScales, totals: cute.Tensor, unit: int) -> None:
    """Scales a finished interval's accumulators, and adds them to a unit's totals."""
    rows, words = scales
    if not words:
        for index, value in enumerate(acc):
            # A plain addition would be moved to the end of the pass.
            scale = rows[index // 2 % len(rows)] if rows else Float32(1.0)
            totals[index, unit] = ptx.fma(value, scale, totals[index, unit])
        return
    for token in range(len(acc) // 2):
        scale = top_byte(words[token // 4], token % 4)
        scale = scale * rows[0] if rows else scale
        for index in (token // 2 * 4 + token % 2 + 2 * row for row in range(2)):
            totals[index, unit] = ptx.fma(acc[index], scale, totals[index, unit])


def multiply_pass(
    spec: Sm90A8Spec,
    shared: Shared,
    offsets: Offsets,
    totals: cute.Tensor,
    state: PipelineState,
    fragments: Fragments,
    ahead: list[Loaded],
    acc: list[Float32],
    chunks_left: Int32,
) -> tuple[PipelineState, Fragments, list[Loaded], list[Float32]]:
    """Takes its first batch decoded and any `ahead` of that loaded, and leaves the next pass's so.

    No wgmma outlasts it.
    """
    batches, never = spec.pass_batches, shared.staging < 0
    states = stages_ahead(spec, shared, state, chunks_left, len(batches) + spec.read_ahead)
    last_uses = {batch.chunk: batch for batch in batches}.values()
    for index, batch in enumerate(batches):
        at, to_load = states[batch.chunk], index + spec.read_ahead
        acc = start_batch(spec, shared.tokens.slot(at), batch, fragments, acc, never)
        if not batch.starts_interval:
            warpgroup.wait_group(1)
            if batches[index - 1] in last_uses:
                shared.stages.empty.arrive_for_warp(states[batches[index - 1].chunk])
        decoded = [decode(spec, loaded) for loaded in ahead]
        await_stages(spec, shared, states[spec.chunks_of(to_load) : spec.chunks_of(to_load + 1)])
        places = load_places(spec, shared, offsets, states, to_load)
        if batch.ends_interval:
            scales = load_scales(spec, shared, offsets, at, batch, 2 * len(acc))
            acc = wgmma.finished(acc)
        ahead = [load_batch(spec, shared, offsets, states, to_load, places)]
        fragments = decoded[0] if decoded else decode(spec, ahead.pop())
        if batch.ends_interval:
            promote(acc, scales, totals, batch.unit)
            if batch in last_uses:
                shared.stages.empty.arrive_for_warp(at)
    return shared.stages.after(states[spec.pass_chunks - 1]), fragments, ahead, acc


def load_first_batches(
    spec: Sm90A8Spec, shared: Shared, offsets: Offsets, state: PipelineState, k_chunks: Int32
) -> tuple[Fragments, list[Loaded]]:
    """Loads and decodes what the loop's first iteration takes."""
    states = stages_ahead(spec, shared, state, k_chunks, spec.read_ahead)
    await_stages(spec, shared, states)
    places = [load_places(spec, shared, offsets, states, i) for i in range(spec.read_ahead)]
    first, *ahead = (load_batch(spec, shared, offsets, states, *at) for at in enumerate(places))
    return decode(spec, first), ahead


@cute.jit
def multiply_tile(
    spec: Constexpr[Sm90A8Spec],
    shared: Shared,
    state: PipelineState,
    warp: Int32,
    k_chunks: Int32,
    width: Constexpr[int],
) -> tuple[cute.Tensor, PipelineState]:
    """The sums over all of K."""
    totals = cute.make_rmem_tensor((width // 2, spec.warp_units), Float32)
    totals.fill(0.0)
    panel = warp * spec.warp_units // PANEL_UNITS * spec.stage_panel_bytes
    offsets = Offsets(weight_offsets(spec, warp), panel + FP8_PANEL_CHUNK_BYTES)
    fragments, ahead = load_first_batches(spec, shared, offsets, state, k_chunks)
    acc = [Float32(0.0) for _ in range(width // 2)]
    for left in cutlass.range(k_chunks, 0, -spec.pass_chunks, unroll=1):
        state, fragments, ahead, acc = multiply_pass(
            spec, shared, offsets, totals, state, fragments, ahead, acc, left
        )
    return totals, state
