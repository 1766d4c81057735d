"""FP8 weights need no decoding: `fp8_fragments` packs them as the MMA's A fragments."""

from typing import TypeAlias

from cutlass import Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import DecodingSpec
from moe_gemm.backends.cutedsl.kernels.specs import WARP

Half: TypeAlias = list[list[Uint32]]

STEP_BYTES = 16 * WARP
UNIT_BYTES = 4 * STEP_BYTES


def weight_offsets(spec: DecodingSpec, panel: Int32, unit: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread's first fragment lies, from its panel's place."""
    return (panel + unit * UNIT_BYTES + cute.arch.lane_idx() * 16,)


def load_places(
    spec: DecodingSpec, stage: Int32, offsets: tuple[Int32, ...], unit: int
) -> list[Uint32]:
    """FP8 needs no table, so there are no places to load."""
    return []


def load_half(
    spec: DecodingSpec,
    stage: Int32,
    offsets: tuple[Int32, ...],
    table: Int32,
    places: list[Uint32],
    unit: int,
    half: int,
) -> Half:
    """Reads half a chunk of one of the warp's units."""
    first = stage + offsets[0] + (unit * UNIT_BYTES + 2 * half * STEP_BYTES)
    return [ptx.load(first + step * STEP_BYTES, 4, Uint32) for step in range(2)]


def make_fragments(half: Half) -> list[list[Uint32]]:
    """The A operands of its two K steps."""
    return half
