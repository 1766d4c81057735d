"""The sizes that packings and kernels agree on. Compile workers import it, so it needs no torch."""

from typing import Any, TypeVar

Number = TypeVar("Number", bound=Any)

ROW_GROUP = 8
"""Each expert's sorted rows start at a multiple of this."""
CHUNK_K = 64
"""K is padded to, and staged in, chunks of this many elements."""
CHUNK_ROW_BYTES = 2 * CHUNK_K
FP8_CHUNK_K = CHUNK_ROW_BYTES
"""With 8-bit activations, a chunk has as many bytes and so twice the elements."""
SCALE_BLOCK = 16
"""Values under one NVFP4 block scale."""
PANEL_ROWS = 128
"""Weight rows are padded to, and packed in, panels of this many."""

# The packed weights, described in docs/hopper.md.
UNIT_ROWS = 16
UNIT_CODE_BYTES = UNIT_ROWS * CHUNK_K // 2
UNIT_BYTES = UNIT_CODE_BYTES + UNIT_ROWS * CHUNK_K // 16
PANEL_UNITS = PANEL_ROWS // UNIT_ROWS
PANEL_CHUNK_BYTES = PANEL_UNITS * UNIT_BYTES

# An image is what one stage holds of up to 128 rows, as docs/blackwell.md describes.
STAGE_STEPS = 4
"""MMAs per stage, each over one chunk of K."""
STEP_CODE_BYTES = CHUNK_ROW_BYTES // STAGE_STEPS
STEP_SCALE_BYTES = 512
IMAGE_SCALE_BYTES = STAGE_STEPS * STEP_SCALE_BYTES
PANEL_CODE_BYTES = PANEL_ROWS * CHUNK_ROW_BYTES
PANEL_IMAGE_BYTES = IMAGE_SCALE_BYTES + PANEL_CODE_BYTES
MMA_ROWS = 128
"""Per CTA: the lanes of tensor memory."""
STRIP = 32
"""The weight rows that an epilogue thread handles together. Gated: 16 of gate, then 16 of up."""

# The sort's tables, at the start of every call's scratch.
COUNTER_BYTES = 512
TILE_ENTRY_BYTES = 16
"""One token tile's entry: its expert, and that expert's first row, row count and first tile."""


def cdiv(numerator: Number, denominator: int) -> Number:
    """Divides, and rounds up."""
    quotient: Number = -(-numerator // denominator)
    return quotient
