"""The block-scaled MMA takes NVFP4 as it is. `nvfp4_operands` packs it as that MMA's registers."""

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.formats.geometry import UNIT_BYTES, UNIT_CODE_BYTES


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first codes and scales lie, from its panel's place.

    A quad's even lanes take the scales of its upper row, and its odd lanes those of the lower.
    """
    lane, start = cute.arch.lane_idx(), panel + unit * UNIT_BYTES
    return start + lane * 16, start + UNIT_CODE_BYTES + (lane >> 2) * 8 + (lane & 1) * 4


def load_chunk(
    spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int
) -> list[tuple[list[Uint32], Uint32]]:
    """For each of the warp's units, the A operand of a whole chunk, and its scales."""
    codes, scales = (stage + offset for offset in offsets)
    starts = range(first, first + spec.warp_units * UNIT_BYTES, UNIT_BYTES)
    return [(ptx.load(codes + at, 4, Uint32), ptx.load(scales + at, 1, Uint32)[0]) for at in starts]
