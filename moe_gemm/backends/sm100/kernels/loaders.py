"""The roles that fill the stages, but for the gather of FC1's codes, which is Hopper's too."""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import cluster, ptx
from moe_gemm.backends.cutedsl.kernels.handover import await_tile
from moe_gemm.backends.cutedsl.kernels.ring import Cursor, Ring, first_cursor
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import GATHER_THREADS, Fc1Args, Fc2Args, GemmArgs
from moe_gemm.backends.sm100.kernels.images import hidden_images, scale_offset, stage_count
from moe_gemm.backends.sm100.kernels.shared import Shared
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import (
    IMAGE_SCALE_BYTES,
    PANEL_CODE_BYTES,
    PANEL_IMAGE_BYTES,
    STAGE_STEPS,
)

SCALE_ROWS_AT_ONCE = GATHER_THREADS // STAGE_STEPS
CODE_BYTES_PER_SCALE = 8


def weight_copies(
    spec: Sm100Spec, args: GemmArgs, work: Work, half: Int32
) -> list[tuple[int, Int64, int]]:
    """The first stage's offsets, sources and sizes. An overhanging tile repeats the last panel."""

    def panel(index: Int32 | int) -> Int64:
        own = cutlass.min(work.block * spec.panels + index, args.panels - 1)
        images = Int64(work.expert * args.panels + own) * stage_count(args.k_chunks)
        return args.weights + images * PANEL_IMAGE_BYTES

    copies = [
        (spec.weight_scales_offset + index * IMAGE_SCALE_BYTES, panel(index), IMAGE_SCALE_BYTES)
        for index in range(spec.panels)
    ]
    share = spec.panels * PANEL_CODE_BYTES // spec.tile_ctas
    size = min(share, PANEL_CODE_BYTES)
    for offset in range(0, share, size):
        index, start = divide(half * share + offset, PANEL_CODE_BYTES)
        source = panel(index) + (IMAGE_SCALE_BYTES + start)
        copies.append((spec.weight_codes_offset + offset, source, size))
    return copies


def start_copies(
    stages: Ring, cursor: Cursor, copies: list[tuple[int, Int64, int]], stage: Int32, policy: Int64
) -> None:
    """By one thread."""
    stages.full.arrive_expecting(cursor, Int32(sum(size for _, _, size in copies)))
    for offset, first, size in copies:
        source = first + stage * PANEL_IMAGE_BYTES
        barrier = stages.full.address(cursor)
        ptx.bulk_copy(stages.slot(cursor) + offset, source, Int32(size), barrier, policy)


@cute.jit
def load_weights(spec: Constexpr[Sm100Spec], args: GemmArgs, shared: Shared, rank: Int32) -> None:
    """A warp's role. It asks for the next tile a ring's length early, to hide the round trips."""
    stages, count = shared.stages, stage_count(args.k_chunks)
    due_at = cutlass.max(count - spec.stages, 0)
    place, cursor = first_cursor(), first_cursor()
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        copies = weight_copies(spec, args, work, rank & (spec.tile_ctas - 1))
        policy = ptx.l2_policy(work.expert_tiles == 1)
        for stage in cutlass.range(count, unroll=1):
            stages.acquire(cursor)
            with cute.arch.elect_one():
                start_copies(stages, cursor, copies, stage, policy)
                if stage == due_at:
                    shared.due.arrive(place)
            cursor = stages.after(cursor)
        work, place = next_work(shared.queue, place)
    if const_expr(spec.cluster_ctas > 1):
        # Another CTA's last releases must land before this one exits.
        for _ in cutlass.range(spec.stages, unroll=1):
            stages.acquire(cursor)
            cursor = stages.after(cursor)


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
    stages, place, cursor = shared.stages, first_cursor(), first_cursor()
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        sources = scale_sources(spec, args, fc1, work, row, step)
        for chunks_left in cutlass.range(args.k_chunks, 0, -STAGE_STEPS, unroll=1):
            stages.acquire(cursor)
            target = stages.slot(cursor) + scale_offset(row, step)
            for index in cutlass.range_constexpr(len(sources)):
                offset = scale_offset(index * SCALE_ROWS_AT_ONCE, 0)
                ptx.copy_word(target + offset, sources[index], zeros=step >= chunks_left)
            stages.full.arrive_after_copies(cursor)
            sources = [ptx.advance(source, 4 * STAGE_STEPS) for source in sources]
            cursor = stages.after(cursor)
        work, place = next_work(shared.queue, place)
    ptx.asm("cp.async.wait_all;")


def copy_image(
    spec: Sm100Spec, stages: Ring, cursor: Cursor, source: Int64, size: Int32, rank: Int32
) -> None:
    """By one thread. Two CTAs that need the same image each fetch half of it for both."""
    stages.full.arrive_expecting(cursor, size)
    target, barrier = stages.slot(cursor), stages.full.address(cursor)
    if spec.cluster_n == 1:
        ptx.bulk_copy(target, source, size, barrier)
    else:
        beside, half = divide(rank, spec.tile_ctas)
        ranks, start = Int32(1 | 1 << spec.tile_ctas) << half, beside * (size >> 1)
        cluster.bulk_multicast(target + start, source + start, size >> 1, barrier, ranks)


@cute.jit
def load_hidden(
    spec: Constexpr[Sm100Spec], args: GemmArgs, fc2: Fc2Args, shared: Shared, rank: Int32
) -> None:
    """An FC2 warp's role: stages each token tile as soon as FC1 has finished it."""
    stages, place, cursor = shared.stages, first_cursor(), first_cursor()
    work = receive_work(shared.queue, place)
    while work.rows > 0:
        source, size = hidden_images(args, work)
        await_tile(args, fc2, work)
        for _ in cutlass.range(stage_count(args.k_chunks), unroll=1):
            stages.acquire(cursor)
            with cute.arch.elect_one():
                copy_image(spec, stages, cursor, source, size, rank)
            source += size
            cursor = stages.after(cursor)
        work, place = next_work(shared.queue, place)
