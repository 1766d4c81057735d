"""Describes each decoder to the host, which must not load the compiler."""

import importlib
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from typing_extensions import override

from moe_gemm.formats.geometry import (
    BLOCK_SCALE_BYTES,
    CHUNK_K,
    CHUNK_ROW_BYTES,
    FP8_CHUNK_K,
    FP8_PANEL_CHUNK_BYTES,
    FP12_UNIT_BYTES,
    MXFP4_FOLDING,
    MXFP4_UNIT_BYTES,
    NVFP4_FOLDING,
    PANEL_CHUNK_BYTES,
    PANEL_ROWS,
    PANEL_UNITS,
    UNIT_ROWS,
    Folding,
    INT4Layout,
    fp8_unit_bytes,
)

STEP_K = 16
"""The K of one MMA on 16-bit operands."""
CHUNK_STEPS = CHUNK_K // STEP_K
HALF_K = FP8_CHUNK_K // 2
"""With 8-bit operands, K is permuted, decoded and multiplied in halves of a chunk."""
TABLE_PLACES = 256
TABLE_PLACE_BYTES = 8


class DecodingSpec(Protocol):
    """What a decoder needs to know of the kernel that calls it."""

    @property
    def decoder(self) -> "Decoder":
        """The decoder's own description."""

    @property
    def warp_units(self) -> int:
        """How many units of weight rows a warp multiplies."""

    @property
    def math_dtype(self) -> str:
        """The type to decode to, for 16-bit operands."""


@dataclass(frozen=True)
class Decoder:
    """A decoder that feeds the 16-bit tensor cores.

    Attributes:
        module: Its device code in this folder: `weight_offsets`, `load_chunk` and `make_fragment`.
        suffix: The end of its kernels' names.
        panel_chunk_bytes: The size of one chunk of one panel.
        weight_scale: Weights are decoded to their value divided by this.
        is_plain: Whether the weights are a row-major tensor with no scales. A tensor map then
            loads them, and a dense product's bias has their dtype.
        chunk_k: The K of a chunk.
    """

    module: str
    suffix: str
    panel_chunk_bytes: int
    weight_scale: float = 1.0
    is_plain: bool = False
    chunk_k: int = CHUNK_K

    has_matrix_scales: ClassVar[bool] = True
    """Whether the packing's scales are one for each matrix."""

    @property
    def strips_module(self) -> str:
        """The module of `direct` that copies and multiplies its weights."""
        return "plain" if self.is_plain else "packed"

    @property
    def table_bytes(self) -> int:
        """The shared memory that its table takes."""
        return 0

    def strip_bytes(self, units: int) -> int:
        """The room that one chunk of so many units takes in a direct kernel's stage."""
        return units * self.panel_chunk_bytes // PANEL_UNITS

    @property
    def code(self) -> Any:
        """The device module. Importing it loads the compiler."""
        return importlib.import_module(f"{__package__}.{self.module}")


@dataclass(frozen=True)
class A8Decoder(Decoder):
    """A decoder that feeds the FP8 tensor cores.

    Its module has `weight_offsets`, `load_places`, `load_half` and `make_fragments`.

    Attributes:
        folding: The table of a 4-bit format.
        has_block_scales: Whether each chunk brings its scales. If not, each row has a factor.
    """

    chunk_k: int = FP8_CHUNK_K
    folding: Folding | None = None
    has_block_scales: bool = False

    has_matrix_scales: ClassVar[bool] = False

    @property
    def unit_bytes(self) -> int:
        """The size of one chunk of one unit, without block scales or factors."""
        return self.folding.unit_bytes if self.folding else UNIT_ROWS * FP8_CHUNK_K

    @property
    @override
    def strips_module(self) -> str:
        return "widened"

    @property
    @override
    def table_bytes(self) -> int:
        return TABLE_PLACES * TABLE_PLACE_BYTES if self.folding else 0

    @override
    def strip_bytes(self, units: int) -> int:
        """The codes are followed by 16 bytes with the block scales, or by each row's factor."""
        return units * self.unit_bytes + (16 if self.has_block_scales else 4 * units * UNIT_ROWS)


@dataclass(frozen=True, kw_only=True)
class INT4Decoder(Decoder):
    """The decoder of one packed form of INT4."""

    layout: INT4Layout


def int4(layout: INT4Layout) -> INT4Decoder:
    """Variants whose groups are a chunk or longer share their kernels."""
    packed, scale = layout.packed, 2.0**37 if layout.has_exact_offsets else 64.0
    size = PANEL_UNITS * packed.unit_bytes
    return INT4Decoder("int4", f"_{packed.name}", size, weight_scale=scale, layout=packed)


NVFP4 = Decoder("nvfp4", "", PANEL_CHUNK_BYTES, weight_scale=256.0)
MXFP4 = Decoder("mxfp4", "_mxfp4", PANEL_UNITS * MXFP4_UNIT_BYTES, weight_scale=0.5)
FP12 = Decoder("fp12", "_fp12", PANEL_UNITS * FP12_UNIT_BYTES)
BF16 = Decoder("bf16", "_plain", PANEL_ROWS * CHUNK_ROW_BYTES, is_plain=True)
FP8_PAIRS = {
    has_rows: Decoder(
        "fp8_pairs", "_fp8" + "_rows" * has_rows, PANEL_UNITS * fp8_unit_bytes(has_rows)
    )
    for has_rows in (False, True)
}
"""By whether each row has a scale of its own."""
FOLDED_NVFP4 = A8Decoder("folded", "_nvfp4", NVFP4_FOLDING.panel_chunk_bytes, folding=NVFP4_FOLDING)
FOLDED_MXFP4 = A8Decoder("folded", "_mxfp4", MXFP4_FOLDING.panel_chunk_bytes, folding=MXFP4_FOLDING)
FP8_BLOCKS = A8Decoder(
    "fp8", "_fp8", FP8_PANEL_CHUNK_BYTES + BLOCK_SCALE_BYTES, has_block_scales=True
)
FP8_ROWS = A8Decoder("fp8", "_fp8_rows", FP8_PANEL_CHUNK_BYTES)
