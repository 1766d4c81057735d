"""Exact decoding of packed FP12 into the MMA's A fragment. `fp12_fragments` is the other half."""

from typing import NamedTuple

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders import pairs
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.formats.geometry import FP12_UNIT_BYTES, UNIT_CODE_BYTES

SIGN_AND_EXPONENT = 0x87878787
ROW_SELECTORS = (0x5140, 0x7362)
"""Each picks two low bytes and their high bytes."""


class Unit(NamedTuple):
    """What a thread holds of one chunk of one unit."""

    low: list[Uint32]
    high: list[Uint32]
    exponents: Uint32


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first low bytes and its rows' exponents lie."""
    lane, start = cute.arch.lane_idx(), panel + unit * FP12_UNIT_BYTES
    return start + lane * 16, start + 3 * UNIT_CODE_BYTES + (lane >> 2) * 2


def _load_unit(own: Int32, exponents: Int32) -> Unit:
    early, high, late = (ptx.load(own + at * UNIT_CODE_BYTES, 4, Uint32) for at in (0, 2, 1))
    return Unit(early + late, high, pairs.load_two_bytes(exponents))


def load_chunk(
    spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], first: int
) -> list[Unit]:
    """Reads the chunk that starts `first` bytes into the panel."""
    own, exponents = (stage + offset for offset in offsets)
    starts = [first + unit * FP12_UNIT_BYTES for unit in range(spec.warp_units)]
    return [_load_unit(own + at, exponents + at) for at in starts]


def make_fragment(spec: DecodingSpec, chunk: list[Unit], step: int, unit: int) -> list[Uint32]:
    """The A operand of one K step."""
    low, high, exponents = chunk[unit]
    factors = ptx.permute(exponents, Uint32(0), Uint32(0x4140)) << 7
    fragment = []
    for half in range(2):
        high_bytes = pairs.rotate_left(high[step], 4 * half) & Uint32(SIGN_AND_EXPONENT)
        for row, selectors in enumerate(ROW_SELECTORS):
            pair = ptx.permute(low[2 * step + half], high_bytes, Uint32(selectors))
            fragment.append(pairs.multiply(pair, factors, row))
    return fragment
