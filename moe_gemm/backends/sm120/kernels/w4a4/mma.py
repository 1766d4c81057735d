"""The block-scaled MMA, and its emulation on the same registers for GPUs that lack it.

With g = lane // 4 and t = lane % 4, A's register r has eight codes of row `g + 8 * (r % 2)` from
K = `8 * t + 32 * (r // 2)`. B's has those of column g from K = `8 * t + 32 * r`. A word holds the
four block scales of a row. The lanes with t = 0 give those of row g and of column g, and the lanes
with t = 1 those of row g + 8.
"""

from typing import NamedTuple

from cutlass import Float32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp8, ptx

OPCODE = (
    "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col"
    ".f32.e2m1.e2m1.f32.ue4m3"
)
TWO_TO_THE_14 = 0x74007400
"""As a pair of float16. A code's bits in that format's fields read as the code over this."""


class Native(NamedTuple):
    """One lane's share of A or of B."""

    codes: list[Uint32]
    scales: Uint32

    def times(self, b: "Native", acc: list[Float32]) -> list[Float32]:
        """Returns `acc + self @ b`."""
        text = (
            f"{OPCODE} {ptx.operands(0, 4)}, {ptx.operands(8, 4)}, {ptx.operands(12, 2)}, "
            f"{ptx.operands(4, 4)}, $14, {{0, 0}}, $15, {{0, 0}};"
        )
        return ptx.asm(text, [*acc, *self.codes, *b.codes, self.scales, b.scales], [Float32] * 4)


def _multiply_pairs(first: Uint32, second: Uint32) -> Uint32:
    return ptx.asm("mul.f16x2 $0, $1, $2;", [first, second], [Uint32])[0]


def _own_scales(scales: Uint32, source: int) -> list[Uint32]:
    """From one lane of the quad, the scales of this lane's two runs of K, each as a pair."""
    lane = cute.arch.lane_idx()
    word = Uint32(cute.arch.shuffle_sync(scales, (lane & 28) + source))
    return fp8.widen(ptx.permute(word, word, Uint32(0x2200 + (lane >> 1 & 1) * 0x1111)))


def _decode(codes: Uint32, scale: Uint32) -> list[Uint32]:
    """Four pairs of code times scale, which float16 holds exactly."""
    pairs = []
    for shift in range(0, 16, 4):
        signs = codes << 12 - shift & Uint32(0x80008000)
        bits = signs | codes >> shift << 9 & Uint32(0x0E000E00)
        pairs.append(_multiply_pairs(_multiply_pairs(bits, Uint32(TWO_TO_THE_14)), scale))
    return pairs


class Emulated:
    """The same share, decoded for four float16 MMAs. A and B take K in the same new order."""

    def __init__(self, codes: list[Uint32], scales: Uint32) -> None:
        rows = len(codes) // 2
        own = [_own_scales(scales, row) for row in range(rows)]
        pairs = [_decode(word, own[r % rows][r // rows]) for r, word in enumerate(codes)]
        self.steps = [
            [pairs[half * rows + row][first + index] for index in range(2) for row in range(rows)]
            for half in range(2)
            for first in (0, 2)
        ]

    def times(self, b: "Emulated", acc: list[Float32]) -> list[Float32]:
        """Returns `acc + self @ b`."""
        for operands in zip(self.steps, b.steps, strict=True):
            acc = ptx.multiply_in_warp(acc, *operands, "float16")
        return acc
