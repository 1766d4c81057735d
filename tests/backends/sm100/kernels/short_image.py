"""Stages a short image as the GEMM does, and gives its descriptors to wgmma.

A step's 32 bytes of a row are 32 unsigned integers here, so each sum is exact.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.ring import Ring, initial_state
from moe_gemm.backends.sm100.kernels import loaders, tcgen05
from moe_gemm.backends.sm100.kernels.mainloop import step_descriptors
from moe_gemm.formats.geometry import MMA_ROWS, ROW_GROUP
from tests.backends.sm100.kernels.specs import WGMMA_ROWS, ShortImageArgs, ShortImageProbe

VERSION_BIT = 1 << 14
"""Bit 46 of a descriptor, which tcgen05 requires and wgmma does not have."""
STRIDE_FIELD = (1 << 14) - 1


def multiply(a, b, columns):
    """Returns this thread's sums. Each operand is both words of a tcgen05 descriptor."""
    count = columns // 2
    text = (
        f"{{ .reg .b64 a, b; mov.b64 a, {ptx.operands(count, 2)};\n"
        f"mov.b64 b, {ptx.operands(count + 2, 2)};\n"
        "wgmma.fence.sync.aligned;\n"
        f"wgmma.mma_async.sync.aligned.m64n{columns}k32.s32.u8.u8 "
        f"{ptx.operands(0, count)}, a, b, ${count + 4};\n"
        "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0; }"
    )
    words = [word for low, high in (a, b) for word in (low, high ^ VERSION_BIT)]
    return ptx.asm(text, [*words, Boolean(False)], [Int32] * count)


def multiply_step(spec, args, stage, step):
    """Stores the sums as `[step, row of the M side, row of the N side]`."""
    tokens, (low, high) = step_descriptors(spec.gemm, stage, step, args.steps)
    weights = low, high + (args.stride_error >> 4)
    (start, layout), n_side = (weights, tokens) if spec.gemm.swapped else (tokens, weights)
    # wgmma has half of tcgen05's rows, so a second CTA takes the others.
    thread, first = cute.arch.thread_idx()[0], cute.arch.block_idx()[0] * WGMMA_ROWS
    m_side = start + first // ROW_GROUP * (layout & STRIDE_FIELD), layout
    sums = multiply(m_side, n_side, spec.columns)
    row = step * MMA_ROWS + first + (thread >> 5) * 16 + (thread >> 2 & 7)
    place = args.sums + Int64(row * spec.columns + (thread & 3) * 2) * 4
    for at in range(0, len(sums), 2):
        offset = at // 2 % 2 * ROW_GROUP * spec.columns + at // 4 * 8
        ptx.store(place + offset * 4, *sums[at : at + 2])


def fill(gemm, args, stages):
    images = [args.weights + panel * args.panel_bytes for panel in range(gemm.panels)]
    copies = loaders.weight_copies(gemm, images, args.steps, args.half)
    copies.append((0, args.tokens, Int32(gemm.weight_scales_offset)))
    loaders.start_copies(gemm, stages, initial_state(), copies, ptx.l2_policy(args.half == 0))


@cute.kernel
def short_image(spec: Constexpr[ShortImageProbe], args: ShortImageArgs):
    ptx.keep_parameters(args)
    base, thread = ptx.shared_base(), cute.arch.thread_idx()[0]
    stages = Ring.at(base, base + spec.gemm.stage_bytes, 1, spec.gemm.stage_bytes)
    if thread == 0:
        stages.full.init(Int32(0), 1)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if thread == 0:
        fill(spec.gemm, args, stages)
    cute.arch.sync_warp()
    stages.full.wait(initial_state())
    for step in cutlass.range(args.steps, unroll=1):
        multiply_step(spec, args, tcgen05.descriptor_base(base), step)


@cute.jit
def launch(spec: Constexpr[ShortImageProbe], values: tuple, grid: Int32, stream: CUstream):
    short_image(spec, ShortImageArgs(*values)).launch(
        grid=(grid, 1, 1), block=(spec.threads, 1, 1), smem=spec.shared_bytes, stream=stream
    )
