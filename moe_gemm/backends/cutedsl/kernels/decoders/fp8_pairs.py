"""Widens packed FP8 into a 16-bit MMA's A fragment. `packings.fp8_pairs` is the other half.

A weight is rounded once, after its scale is applied. bfloat16 is too coarse for the scale itself,
so that is split in two, and the smaller part's product joins the larger one's fma.
"""

from typing import TypeAlias

from cutlass import Float32, Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp8, ptx
from moe_gemm.backends.cutedsl.kernels.decoders import pairs
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.formats.geometry import FP8_UNIT_CODE_BYTES, PANEL_UNITS, fp8_unit_bytes

Chunk: TypeAlias = list[tuple[list[Uint32], list[Float32]]]
"""A thread's code words and its two rows' scales, for each of its warp's units."""


def _unit_bytes(spec: DecodingSpec) -> int:
    return spec.decoder.panel_chunk_bytes // PANEL_UNITS


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first codes and scales lie, from its panel's place."""
    lane, start = cute.arch.lane_idx(), panel + unit * _unit_bytes(spec)
    row_stride = 8 if _unit_bytes(spec) == fp8_unit_bytes(has_row_scales=True) else 0
    return start + lane * 16, start + FP8_UNIT_CODE_BYTES + (lane >> 2) * row_stride


def load_chunk(spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int) -> Chunk:
    """Reads the chunk that starts `first` bytes into the panel."""
    codes, scales = (stage + offset for offset in offsets)
    return [
        (
            ptx.load(codes + at, 4, Uint32) + ptx.load(codes + at + 16 * WARP, 4, Uint32),
            ptx.load(scales + at, 2, Float32),
        )
        for at in (first + unit * _unit_bytes(spec) for unit in range(spec.warp_units))
    ]


def make_fragment(spec: DecodingSpec, chunk: Chunk, step: int, unit: int) -> list[Uint32]:
    """The A operand of one K step. ptxas works out the scales only once for a chunk."""
    codes, scales = chunk[unit]
    words = codes[2 * step : 2 * step + 2]
    if spec.math_dtype == "float16":
        factors = ptx.pack_pair(scales[0], scales[1], "float16")
        rows = (pair for word in words for pair in enumerate(fp8.widen(word)))
        return [pairs.multiply(pair, factors, row, "float16") for row, pair in rows]
    factors = [(scale * 2.0**fp8.BFLOAT16_DEFICIT).bitcast(Uint32) for scale in scales]
    split = pairs.split_factors(factors)
    rows = (pair for word in words for pair in enumerate(fp8.place_in_bfloat16(word)))
    return [pairs.multiply_split(pair, split, row) for row, pair in rows]
