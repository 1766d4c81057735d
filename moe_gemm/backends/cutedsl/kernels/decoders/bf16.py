"""Plain bfloat16 weights need no decoding: `ldmatrix` reads them from a swizzled stage."""

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, UNIT_ROWS


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage the piece lies that this thread fetches, from its panel's place."""
    lane = cute.arch.lane_idx()
    row = unit * UNIT_ROWS + (lane & 15)
    return (panel + row * CHUNK_ROW_BYTES + (((lane >> 4) ^ (lane & 7)) << 4),)


def load_chunk(spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int) -> Int32:
    """Returns only the chunk's address, since weights are read when they are multiplied."""
    return stage + offsets[0] + first


def make_fragment(spec: DecodingSpec, chunk: Int32, step: int, unit: int) -> list[Uint32]:
    """The A operand of one K step."""
    return ptx.load_matrices((chunk ^ (step << 5)) + unit * UNIT_ROWS * CHUNK_ROW_BYTES)
