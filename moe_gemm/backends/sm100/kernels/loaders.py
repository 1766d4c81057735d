"""The roles that fill the stages, but for the gather of FC1's codes, which is Hopper's too."""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import GATHER_THREADS, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_count, chunk_range
from moe_gemm.backends.cutedsl.kernels.tile_sync import await_tile
from moe_gemm.backends.sm100.kernels.images import hidden_images, scale_offset, stage_count
from moe_gemm.backends.sm100.kernels.schedule import run_tiles, tile_of
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import (
    IMAGE_SCALE_BYTES,
    PANEL_ROWS,
    PANEL_STEP_BYTES,
    STAGE_STEPS,
    STEP_CODE_BYTES,
    STEP_SCALE_BYTES,
)

SCALE_ROWS_AT_ONCE = GATHER_THREADS // STAGE_STEPS
CODE_BYTES_PER_SCALE = 8


def panel_addresses(spec: Sm100Spec, args: GemmArgs, work: Work) -> list[Int64]:
    """Where the work begins in a tile's panels. One that overhangs the matrix repeats the last."""
    own = (cutlass.min(work.block * spec.panels + i, args.panels - 1) for i in range(spec.panels))
    begin = chunk_range(spec, args, work)[0]
    steps = (Int64(work.expert * args.panels + panel) * args.k_chunks + begin for panel in own)
    return [args.weights + before * PANEL_STEP_BYTES for before in steps]


def weight_copies(
    spec: Sm100Spec, images: list[Int64], steps: Int32, half: Int32
) -> list[tuple[Int32 | int, Int64, Int32]]:
    """The offsets in a stage, sources and sizes, for images of so many steps."""
    scale_bytes, code_bytes = steps * STEP_SCALE_BYTES, steps * (PANEL_ROWS * STEP_CODE_BYTES)
    copies = [
        (spec.weight_scales_offset + index * IMAGE_SCALE_BYTES, image, scale_bytes)
        for index, image in enumerate(images)
    ]
    codes = [image + scale_bytes for image in images]
    if spec.tile_ctas == 2 and spec.panels == 2:
        codes = [Int64(cutlass.select_(half == 0, *codes))]
    elif spec.tile_ctas == 2:
        code_bytes >>= 1
        codes = [codes[0] + half * code_bytes]
    offsets = (spec.weight_codes_offset + index * code_bytes for index in range(len(codes)))
    return copies + [(at, source, code_bytes) for at, source in zip(offsets, codes, strict=True)]


def start_copies(
    spec: Sm100Spec,
    stages: Ring,
    state: PipelineState,
    copies: list[tuple[Int32 | int, Int64, Int32]],
    policy: Int64,
) -> None:
    """One thread starts a stage's copies of weights."""
    stages.full.arrive_expecting(state, Int32(sum(size for _, _, size in copies)))
    for offset, source, size in copies:
        barrier = stages.full.address(state)
        ptx.bulk_copy(spec.arch, stages.slot(state) + offset, source, size, barrier, policy)


@cute.jit
def load_weights(spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, rank: Int32) -> None:
    """A warp's role. It asks for the next ticket a ring's length early, to hide the round trips."""
    stages, half = shared.stages, rank & (spec.tile_ctas - 1)
    queue_state, state = initial_state(), initial_state()
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        tiles, chunks = run_tiles(spec, shared, queue_state), chunk_count(spec, args, work)
        until_due = cutlass.max(tiles * stage_count(chunks) - spec.stages, 0)
        policy = ptx.l2_policy(work.expert_tiles == 1)
        for index in cutlass.range(tiles, unroll=1):
            images = panel_addresses(spec, args, tile_of(spec, work, index))
            for chunks_left in cutlass.range(chunks, 0, -STAGE_STEPS, unroll=1):
                copies = weight_copies(spec, images, cutlass.min(chunks_left, STAGE_STEPS), half)
                stages.acquire(state)
                with cute.arch.elect_one():
                    start_copies(spec, stages, state, copies, policy)
                    if until_due == 0:
                        shared.due.arrive(queue_state)
                images = [image + STAGE_STEPS * PANEL_STEP_BYTES for image in images]
                state, until_due = stages.after(state), until_due - 1
        work, queue_state = next_work(shared.queue, queue_state)
    if const_expr(spec.cluster_ctas > 1):
        cluster.await_readers(stages, state)


def scale_sources(
    spec: Sm100Spec, args: GemmArgs, fc1: Fc1Args, work: Work, row: Int32, step: Int32
) -> list[Int64]:
    """Where this thread's first word of each of its rows lies. Padding repeats the last token."""
    firsts = range(0, spec.cta_rows, SCALE_ROWS_AT_ONCE)
    rows = [work.first_row + cutlass.min(first + row, work.rows - 1) for first in firsts]
    tokens = [ptx.load(args.row_tokens + Int64(r) * 4)[0] for r in rows]
    stride = divide(fc1.x_stride_bytes, CODE_BYTES_PER_SCALE)[0]
    return [ptx.row_address(fc1.x_block_scales + Int64(step * 4), t, stride) for t in tokens]


@cute.jit
def gather_scales(spec: Constexpr[Sm100Spec], args: GemmArgs, fc1: Fc1Args, shared: Shared) -> None:
    """The role of `GATHER_THREADS` threads. Four neighbours copy a row's scales of a stage."""
    row, step = divide(cute.arch.thread_idx()[0] & (GATHER_THREADS - 1), STAGE_STEPS)
    stages, queue_state, state = shared.stages, initial_state(), initial_state()
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        begin, end = chunk_range(spec, args, work)
        sources = scale_sources(spec, args, fc1, work, row, begin + step)
        for chunks_left in cutlass.range(end - begin, 0, -STAGE_STEPS, unroll=1):
            stages.acquire(state)
            target = stages.slot(state) + scale_offset(row, step)
            for index in cutlass.range_constexpr(len(sources)):
                offset = scale_offset(index * SCALE_ROWS_AT_ONCE, 0)
                ptx.copy_word(target + offset, sources[index], zeros=step >= chunks_left)
            stages.full.arrive_after_copies(state)
            sources = [ptx.advance(source, 4 * STAGE_STEPS) for source in sources]
            state = stages.after(state)
        work, queue_state = next_work(shared.queue, queue_state)
    ptx.asm("cp.async.wait_all;")


def copy_image(
    spec: Sm100Spec, stages: Ring, state: PipelineState, source: Int64, size: Int32, rank: Int32
) -> None:
    """One thread starts to copy an image. Two CTAs that need it each fetch half for both."""
    stages.full.arrive_expecting(state, size)
    target, barrier = stages.slot(state), stages.full.address(state)
    if spec.cluster_n == 1:
        ptx.bulk_copy(spec.arch, target, source, size, barrier)
    else:
        beside, half = divide(rank, spec.tile_ctas)
        ranks, start = Int32(1 | 1 << spec.tile_ctas) << half, beside * (size >> 1)
        cluster.bulk_multicast(target + start, source + start, size >> 1, barrier, ranks)


@cute.jit
def load_hidden(
    spec: Constexpr[Sm100Spec], args: GemmArgs, fc2: Fc2Args, shared: Shared, rank: Int32
) -> None:
    """An FC2 warp's role: stages each token tile as soon as FC1 has finished it."""
    stages, queue_state, state = shared.stages, initial_state(), initial_state()
    work = receive_work(shared.queue, queue_state)
    while work.rows > 0:
        first, size = hidden_images(spec, args, work)
        begin, end = chunk_range(spec, args, work)
        await_tile(args, fc2, work)
        for _ in cutlass.range(run_tiles(spec, shared, queue_state), unroll=1):
            for stage in cutlass.range(stage_count(begin), stage_count(end), unroll=1):
                stages.acquire(state)
                with cute.arch.elect_one():
                    copy_image(spec, stages, state, first + stage * size, size, rank)
                state = stages.after(state)
        work, queue_state = next_work(shared.queue, queue_state)
