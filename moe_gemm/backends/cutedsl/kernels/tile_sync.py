"""How FC2 follows FC1 tile by tile, instead of waiting for the whole kernel to end.

FC2's CTAs are launched only when all of FC1's are running, so waiting for those cannot deadlock.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.ring import Barriers, PipelineState, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import Fc2Args, GemmArgs, TileShape
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_range, is_last_split_at
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES


def start_fc2_if(overlaps_fc2: Int32) -> None:
    """Lets FC2 start before FC1 ends, unless it would take SMs that the caller wants left free."""
    ptx.asm("@$0 griddepcontrol.launch_dependents;", [overlaps_fc2 != 0])


def hidden_tile(args: GemmArgs, work: Work, row_pitch: int = CHUNK_ROW_BYTES) -> Int64:
    """Where a token tile of FC1's output starts: chunk after chunk, as FC2 stages it."""
    return args.hidden + Int64(work.first_row) * (args.hidden_chunks * row_pitch)


def progress_counter(args: GemmArgs, work: Work) -> Int64:
    """Counts the blocks of a token tile that FC1 has stored."""
    return args.tile_progress + Int64(work.tile) * 4


def await_tile(args: GemmArgs, fc2: Fc2Args, work: Work) -> None:
    """Waits until bulk copies may read a token tile of FC1's output."""
    ptx.await_count(progress_counter(args, work), fc2.fc1_blocks)
    ptx.asm("fence.proxy.async.global;")


@cute.jit
def announce_tile(
    args: GemmArgs, work: Work, queue_state: PipelineState, is_last_split: Int32 | None
) -> None:
    """Where K is split, only the split that stored the tile announces it."""
    with cute.arch.elect_one():
        # Apart, since CuTeDSL traces a condition that mixes in `const_expr` as a run-time one.
        if const_expr(is_last_split is None):  # noqa: SIM114
            ptx.publish(progress_counter(args, work))
        elif ptx.load(is_last_split_at(is_last_split, queue_state))[0] != 0:
            ptx.publish(progress_counter(args, work))


@cute.jit
def announce_tiles(
    args: GemmArgs, queue: Ring, stored: Barriers, is_last_split: Int32 | None = None
) -> None:
    """An FC1 warp's role. It takes the wait for a device-wide fence off the math warps."""
    queue_state = initial_state()
    work = receive_work(queue, queue_state)
    while work.rows > 0:
        stored.wait(queue_state)
        announce_tile(args, work, queue_state, is_last_split)
        work, queue_state = next_work(queue, queue_state)


@cute.jit
def load_hidden(
    spec: Constexpr[TileShape],
    args: GemmArgs,
    fc2: Fc2Args,
    queue: Ring,
    stages: Ring,
    row_pitch: Constexpr[int],
    header_bytes: Constexpr[int],
    row_bytes: Constexpr[int],
) -> None:
    """An FC2 warp's role: stages each token tile as soon as FC1 has finished it.

    A chunk has room for `row_pitch` bytes a row, and holds a header and then `row_bytes` of each.
    """
    queue_state, state = initial_state(), initial_state()
    work = receive_work(queue, queue_state)
    while work.rows > 0:
        chunk_bytes = header_bytes + work.padded_rows * row_bytes
        chunk_pitch = work.padded_rows * row_pitch
        begin, end = chunk_range(spec, args, work)
        source = hidden_tile(args, work, row_pitch) + begin * chunk_pitch
        await_tile(args, fc2, work)
        for _ in cutlass.range(begin, end, spec.stage_chunks, unroll=1):
            stages.acquire_for_bulk_copy(state)
            with cute.arch.elect_one():
                stages.full.arrive_expecting(state, chunk_bytes * spec.stage_chunks)
                for chunk in cutlass.range_constexpr(spec.stage_chunks):
                    ptx.bulk_copy(
                        spec.arch,
                        stages.slot(state) + chunk * spec.cta_rows * row_bytes,
                        source + chunk * chunk_pitch,
                        chunk_bytes,
                        stages.full.address(state),
                    )
            source += chunk_pitch * spec.stage_chunks
            state = stages.after(state)
        work, queue_state = next_work(queue, queue_state)
