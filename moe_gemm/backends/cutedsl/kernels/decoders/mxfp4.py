"""Exact decoding of packed MXFP4 into the MMA's A fragment. `mxfp4_fragments` is the other half."""

from typing import TypeAlias

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.nvfp4 import decode_fragment
from moe_gemm.backends.cutedsl.kernels.decoders.pairs import rotate_left
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.formats.geometry import MXFP4_UNIT_BYTES, UNIT_CODE_BYTES

Chunk: TypeAlias = list[tuple[list[Uint32], Uint32]]
"""A thread's code words and its scale word, for each of its warp's units."""

BFLOAT16_EXPONENTS = 0x7F807F80


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first codes and scales lie, from its panel's place."""
    lane, start = cute.arch.lane_idx(), panel + unit * MXFP4_UNIT_BYTES
    return start + lane * 16, start + UNIT_CODE_BYTES + (lane >> 2) * 4


def load_chunk(spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int) -> Chunk:
    """Reads the chunk that starts `first` bytes into the panel."""
    codes, scales = (stage + offset for offset in offsets)
    starts = [first + unit * MXFP4_UNIT_BYTES for unit in range(spec.warp_units)]
    return [(ptx.load(codes + at, 4, Uint32), ptx.load(scales + at, 1, Uint32)[0]) for at in starts]


def make_fragment(spec: DecodingSpec, chunk: Chunk, step: int, unit: int) -> list[Uint32]:
    """The A operand of one K step. Two steps share a scale."""
    codes, scales = chunk[unit]
    step_scales = rotate_left(scales, 8 * (step // 2)) & Uint32(BFLOAT16_EXPONENTS)
    return decode_fragment(codes[step], step_scales, "bfloat16")
