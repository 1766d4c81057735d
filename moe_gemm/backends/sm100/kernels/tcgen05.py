"""Tensor memory and the block-scaled MMA. `ctas` is 2 for a CTA pair, whose first CTA issues."""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.formats.geometry import ROW_GROUP, STEP_CODE_BYTES

_ADDRESS_BITS = 0x3FFFF
_VERSION, _SWIZZLE_128, _SWIZZLE_32 = 1 << 14, 2 << 29, (6 << 29) - (1 << 32)
_SCALES_HIGH_WORD = 128 >> 4 | _VERSION
_UNUSED_LEADING_OFFSET = 1 << 16
_E2M1_OPERANDS = 1 << 7 | 1 << 10


def allocate(result: Int32, columns: int, ctas: int) -> None:
    """A whole warp of each CTA allocates tensor memory. `result` gets the address."""
    ptx.asm(
        f"tcgen05.alloc.cta_group::{ctas}.sync.aligned.shared::cta.b32 [$0], {columns};", [result]
    )
    ptx.asm(f"tcgen05.relinquish_alloc_permit.cta_group::{ctas}.sync.aligned;")


def free(address: Int32, columns: int, ctas: int) -> None:
    """The warp that allocated the tensor memory frees it."""
    ptx.asm(f"tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 $0, {columns};", [address])


def fence_before_sync() -> None:
    """Orders this thread's tensor memory accesses before its next arrival."""
    ptx.asm("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    """Orders them after its last wait."""
    ptx.asm("tcgen05.fence::after_thread_sync;")


def descriptor_base(address: Int32) -> Int32:
    """A matrix descriptor's low word. Adding `offset >> 4` moves it on by `offset` bytes."""
    return (address & _ADDRESS_BITS) >> 4 | _UNUSED_LEADING_OFFSET


def codes_layout(steps: Int32 | int, *, whole: bool) -> Int32:
    """A matrix descriptor's high word, for the codes of a whole image or a short one."""
    group_stride = steps * (ROW_GROUP * STEP_CODE_BYTES >> 4)
    return Int32(group_stride | _VERSION | (_SWIZZLE_128 if whole else _SWIZZLE_32))


class Operand(NamedTuple):
    """One side of an MMA: both words of its codes' descriptor, and the column of its scales."""

    codes: Int32
    layout: Int32
    scales: Int32


def copy_scales(column: Int32, descriptor: Int32, ctas: int) -> None:
    """Moves one step's scales of 128 rows from shared to tensor memory."""
    text = (
        f"{{ .reg .b64 scales; mov.b64 scales, {{$1, {_SCALES_HIGH_WORD}}};\n"
        f"tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [$0], scales; }}"
    )
    ptx.asm(text, [column, descriptor])


def multiply(
    acc: Int32,
    m_side: Operand,
    n_side: Operand,
    accumulate: Boolean,
    shape: tuple[int, int],
    ctas: int,
) -> None:
    """Starts the MMA of one K step."""
    instruction = _E2M1_OPERANDS | shape[1] >> 3 << 17 | shape[0] >> 7 << 27
    text = (
        "{ .reg .b64 a, b; mov.b64 a, {$1, $2}; mov.b64 b, {$4, $5};\n"
        f"tcgen05.mma.cta_group::{ctas}.kind::mxf4nvf4.block_scale.block16.collector::a::discard "
        "[$0], a, b, $7, [$3], [$6], $8; }"
    )
    ptx.asm(text, [acc, *m_side, *n_side, Int32(instruction), accumulate])


def commit(barrier: Int32, ranks: Int32 | None, ctas: int) -> None:
    """Arrives once this thread's MMAs are done: here, or in each CTA whose bit is in `ranks`."""
    opcode = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster"
    if ranks is None:
        ptx.asm(f"{opcode}.b64 [$0];", [barrier])
    else:
        opcode += ".multicast::cluster.b64"
        text = f"{{ .reg .b16 mask; cvt.u16.u32 mask, $1;\n{opcode} [$0], mask; }}"
        ptx.asm(text, [barrier, ranks])


def load_acc(address: Int32, columns: int) -> list[Float32]:
    """Consecutive columns of each thread's own lane."""
    text = (
        f"tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {ptx.operands(0, columns)}, [${columns}];\n"
        "tcgen05.wait::ld.sync.aligned;"
    )
    return ptx.asm(text, [address], [Float32] * columns)
