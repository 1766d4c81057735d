"""FC1's token loader: gathers the codes and the block scales of rows of x.

Rows of x are padded to whole chunks. Rows beyond a tile's last are left as they are, since each
only spoils its own column of the sums.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.gather import PIECE_BYTES
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring, initial_state
from moe_gemm.backends.cutedsl.kernels.scheduler import Work, divide, next_work, receive_work
from moe_gemm.backends.cutedsl.kernels.specs import GATHER_THREADS, Fc1Args, GemmArgs
from moe_gemm.backends.cutedsl.kernels.split_k import chunk_range
from moe_gemm.backends.sm120.kernels.spec import ROW_CODE_BYTES, ROW_SCALE_BYTES, WarpW4A4Spec
from moe_gemm.backends.sm120.kernels.w4a4 import layout


class Part(NamedTuple):
    """The codes or the scales: their bytes in a chunk of a row, and how those are copied."""

    row_bytes: int
    piece_bytes: int
    opcode: str

    def firsts(self, spec: WarpW4A4Spec) -> range:
        """The first row of each pass. Neighbouring threads share a row of a stage."""
        rows = GATHER_THREADS * self.piece_bytes // (spec.stage_chunks * self.row_bytes)
        return range(0, spec.token_tile, rows)

    def row_and_byte(self, spec: WarpW4A4Spec) -> tuple[Int32, Int32]:
        """The piece that this thread copies in the first pass."""
        thread = cute.arch.thread_idx()[0] & (GATHER_THREADS - 1)
        return divide(thread * self.piece_bytes, spec.stage_chunks * self.row_bytes)


CODES = Part(ROW_CODE_BYTES, PIECE_BYTES, "cp.async.cg.shared.global.L2::256B")
SCALES = Part(ROW_SCALE_BYTES, ROW_SCALE_BYTES, "cp.async.ca.shared.global")


def first_sources(
    spec: WarpW4A4Spec, args: GemmArgs, fc1: Fc1Args, work: Work, part: Part
) -> list[Int64]:
    """Where this thread's first piece of each pass lies."""
    row, byte = part.row_and_byte(spec)
    rows = [cutlass.min(first + row, work.rows - 1) for first in part.firsts(spec)]
    tokens = [ptx.load(args.row_tokens + Int64(work.first_row + r) * 4)[0] for r in rows]
    byte += chunk_range(spec, args, work)[0] * part.row_bytes
    column = (fc1.x if part is CODES else fc1.x_block_scales) + Int64(byte)
    stride = divide(fc1.x_stride_bytes, CODES.row_bytes // part.row_bytes)[0]
    return [ptx.row_address(column, token, stride) for token in tokens]


def copy_stage(
    spec: WarpW4A4Spec, part: Part, sources: list[Int64], rows: Int32, stage: Int32
) -> list[Int64]:
    """Starts one stage's copies, and returns the sources of the next."""
    row, byte = part.row_and_byte(spec)
    chunk, byte = divide(byte, part.row_bytes)
    offset = (layout.code_offset if part is CODES else layout.scale_offset)(row, byte)
    target = stage + (chunk * (spec.token_tile * spec.chunk_row_bytes) + offset)
    for first, source in zip(part.firsts(spec), sources, strict=True):
        operands = [first < rows - row, target + first * spec.chunk_row_bytes, source]
        ptx.asm(f"@$0 {part.opcode} [$1], [$2], {part.piece_bytes};", operands)
    return [ptx.advance(source, spec.stage_chunks * part.row_bytes) for source in sources]


@cute.jit
def gather_tile(
    spec: Constexpr[WarpW4A4Spec],
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    stages: Ring,
    state: PipelineState,
) -> PipelineState:
    """Stages its range of K."""
    codes = first_sources(spec, args, fc1, work, CODES)
    scales = first_sources(spec, args, fc1, work, SCALES)
    begin, end = chunk_range(spec, args, work)
    for _ in cutlass.range(begin, end, spec.stage_chunks, unroll=1):
        stages.acquire(state)
        codes = copy_stage(spec, CODES, codes, work.rows, stages.slot(state))
        scales = copy_stage(spec, SCALES, scales, work.rows, stages.slot(state))
        stages.full.arrive_after_copies(state)
        state = stages.after(state)
    return state


@cute.jit
def gather_tokens(
    spec: Constexpr[WarpW4A4Spec], args: GemmArgs, fc1: Fc1Args, queue: Ring, stages: Ring
) -> None:
    """The role of `GATHER_THREADS` threads."""
    queue_state, state = initial_state(), initial_state()
    work = receive_work(queue, queue_state)
    while work.rows > 0:
        state = gather_tile(spec, args, fc1, work, stages, state)
        work, queue_state = next_work(queue, queue_state)
    ptx.asm("cp.async.wait_all;")
