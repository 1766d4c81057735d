"""The sizes that packings and kernels agree on. Compile workers import it, so it needs no torch."""

from itertools import product
from typing import Any, NamedTuple, TypeVar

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

# The packed weights, described in docs/internals/hopper.md.
UNIT_ROWS = 16
UNIT_CODE_BYTES = UNIT_ROWS * CHUNK_K // 2
UNIT_BYTES = UNIT_CODE_BYTES + UNIT_ROWS * CHUNK_K // 16
PANEL_UNITS = PANEL_ROWS // UNIT_ROWS
PANEL_CHUNK_BYTES = PANEL_UNITS * UNIT_BYTES
MXFP4_UNIT_BYTES = UNIT_CODE_BYTES + UNIT_ROWS * CHUNK_K // 32
FP12_UNIT_BYTES = 3 * UNIT_CODE_BYTES + UNIT_ROWS
FP8_UNIT_CODE_BYTES = UNIT_ROWS * CHUNK_K

# The weights that are packed for FP8 tensor cores.
FP8_PANEL_CHUNK_BYTES = PANEL_ROWS * FP8_CHUNK_K
BLOCK_SCALE_BYTES = 128
"""Two floats, padded so that every copy moves whole cache lines."""
MATRIX_SCALE_SLOTS = 4
FOLDED_UNIT_CODE_BYTES = UNIT_ROWS * FP8_CHUNK_K // 2

# An image is what one stage holds of up to 128 rows, as docs/internals/blackwell.md describes.
STAGE_STEPS = 4
"""The number of MMAs in a stage, each over one chunk of K."""
STEP_CODE_BYTES = CHUNK_ROW_BYTES // STAGE_STEPS
STEP_SCALE_BYTES = 512
IMAGE_SCALE_BYTES = STAGE_STEPS * STEP_SCALE_BYTES
PANEL_CODE_BYTES = PANEL_ROWS * CHUNK_ROW_BYTES
PANEL_STEP_BYTES = STEP_SCALE_BYTES + PANEL_ROWS * STEP_CODE_BYTES
MMA_ROWS = 128
"""The weight rows of one CTA's MMA, which are the lanes of tensor memory."""
STRIP = 32
"""The weight rows that an epilogue thread handles together. Gated: 16 of gate, then 16 of up."""

# The sort's tables, at the start of every call's scratch.
COUNTER_BYTES = 1536
TILE_ENTRY_BYTES = 16
"""One token tile's entry: its expert, and that expert's first row, row count and first tile."""


class Folding(NamedTuple):
    """A 4-bit format's table: place p is the scale with float32 bits `(p + bias) << shift`."""

    block: int
    bias: int
    shift: int

    @property
    def unit_bytes(self) -> int:
        """The size of one chunk of one unit: its codes, and a byte for each block."""
        return FOLDED_UNIT_CODE_BYTES + UNIT_ROWS * FP8_CHUNK_K // self.block

    @property
    def panel_chunk_bytes(self) -> int:
        """The size of one chunk of one panel."""
        return PANEL_UNITS * self.unit_bytes


NVFP4_FOLDING = Folding(16, (127 - 13) * 8, 20)
"""Place 0 is 2^-13, under which every code rounds to zero."""
MXFP4_FOLDING = Folding(32, 127 + 6 - 255, 23)
"""Place 255 is 2^6."""


class INT4Layout(NamedTuple):
    """One variant of INT4. A group size of 0 stands for one scale in each row."""

    group_size: int
    has_zero_points: bool
    scale_dtype: str

    @property
    def name(self) -> str:
        """The format's name, such as `int4` or `int4_g128_zp_f16`."""
        group = {32: "", 0: "_channel"}.get(self.group_size, f"_g{self.group_size}")
        dtype = {"bfloat16": "", "float16": "_f16", "float32": "_f32"}[self.scale_dtype]
        return f"int4{group}{'_zp' * self.has_zero_points}{dtype}"

    @property
    def packed(self) -> "INT4Layout":
        """The variant that kernels take it for, since each chunk has its own copy of a scale."""
        return self._replace(group_size=CHUNK_K // self.chunk_groups)

    @property
    def has_exact_offsets(self) -> bool:
        """Whether bfloat16 holds each zero point times its scale."""
        return self.scale_dtype == "bfloat16" and not self.has_zero_points

    @property
    def chunk_groups(self) -> int:
        """The number of scales that a row has in each packed chunk."""
        return 2 if self.group_size == CHUNK_K // 2 else 1

    @property
    def row_pair_scale_bytes(self) -> int:
        """The size of the scales that a thread reads from a unit, for its two rows."""
        return 2 * self.chunk_groups * (4 if self.scale_dtype == "float32" else 2)

    @property
    def zero_points_at(self) -> int:
        """Where a unit's scales end."""
        return UNIT_CODE_BYTES + UNIT_ROWS // 2 * self.row_pair_scale_bytes

    @property
    def unit_bytes(self) -> int:
        """The size of one chunk of one unit."""
        return self.zero_points_at + UNIT_ROWS * self.has_zero_points


INT4_LAYOUTS = tuple(
    INT4Layout(*choice)
    for choice in product((32, 64, 128, 0), (False, True), ("bfloat16", "float16", "float32"))
)


def fp8_unit_bytes(has_row_scales: bool) -> int:
    """The size of one chunk of one unit of FP8 for 16-bit tensor cores, with its scales."""
    return FP8_UNIT_CODE_BYTES + 4 * (UNIT_ROWS if has_row_scales else 4)


def cdiv(numerator: Number, denominator: int) -> Number:
    """Divides, and rounds up."""
    quotient: Number = -(-numerator // denominator)
    return quotient
