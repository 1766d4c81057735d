"""Decodes an NVFP4 input for an FC1 whose tensor cores take 16-bit tokens."""

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp4, ptx
from moe_gemm.backends.cutedsl.kernels.persistent.a16.spec import ExpandArgs, ExpandSpec
from moe_gemm.formats.geometry import SCALE_BLOCK


def expand_block(args: ExpandArgs, block: Int64) -> None:
    """The global scale is left to FC1's epilogue, so nothing is rounded."""
    byte = ptx.asm("ld.global.u8 $0, [$1];", [args.block_scales + block], [Uint32])[0]
    scale, target = fp4.decode_scale(byte), args.values + block * (2 * SCALE_BLOCK)
    for half, word in enumerate(ptx.load(args.codes + block * (SCALE_BLOCK // 2), 2, Uint32)):
        values = [fp4.decode_code(word >> 4 * i) * scale for i in range(fp4.CODES_PER_WORD)]
        pairs = zip(values[::2], values[1::2], strict=True)
        ptx.store(target + half * SCALE_BLOCK, *(ptx.pack_pair(*p, "bfloat16") for p in pairs))


@cute.kernel
def expand(args: ExpandArgs) -> None:
    """A thread per block."""
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    block = cute.arch.block_idx()[0] * ExpandSpec.threads + cute.arch.thread_idx()[0]
    if block < args.blocks:
        expand_block(args, Int64(block))


@cute.jit
def launch(spec: Constexpr[ExpandSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """Launches the kernel."""
    expand(ExpandArgs(*values)).launch(
        grid=(grid, 1, 1), block=(spec.threads, 1, 1), stream=stream, use_pdl=True
    )
