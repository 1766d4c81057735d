"""How the persistent GEMM lays out its stages when the activations have 8 bits."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.decoders.specs import (
    A8Decoder,
)
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.specs import (
    ACTIVATION_INPUTS,
    WARP,
    Address,
    GemmArgs,
    SortArgs,
    SortSpec,
)
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, FP8_CHUNK_K, ROW_GROUP, cdiv

SCALE_SET_BYTES = 128
"""A set of scales has a byte for each row of a tile, which limits the token tile."""
HIDDEN_ROW_PITCH = CHUNK_ROW_BYTES + 32
"""This pitch leaves room for two sets of scales even in a tile of 8 rows."""
HALF_SCALES_AT, TOKEN_SCALES_AT = CHUNK_ROW_BYTES, CHUNK_ROW_BYTES + 2
"""Times a tile's rows. A chunk that is to be rescaled has its codes first, then a byte for each
half of each row, and in the first chunk then the float that the pass gives each row."""


@dataclass(frozen=True)
class A8Spec(PersistentSpec):
    """A stage is one chunk. Tokens have their own ring, so that the weights need no padding.

    Attributes:
        scale_k: How many channels of FC1's output share a scale.
        is_rescaled: Whether the `rescale` pass runs between the GEMMs.
    """

    decoder: A8Decoder
    scale_k: int = FP8_CHUNK_K
    is_rescaled: bool = False

    roles_module: ClassVar[str] = f"{__package__}.roles"
    has_ragged_x: ClassVar[bool] = False

    @property
    @override
    def name(self) -> str:
        return f"{super().name}_a8_g{self.scale_k}{'_rescaled' * self.is_rescaled}"

    @property
    def has_scale_sets(self) -> bool:
        """Whether each chunk of its tokens brings scales of its own."""
        return not self.is_fc1 and not self.is_rescaled

    @property
    def tile_channels(self) -> int:
        """How many channels of FC1's output a tile gives."""
        return self.n_tile // ACTIVATION_INPUTS[self.epilogue]

    @property
    @override
    def hidden_chunk(self) -> tuple[int, int]:
        sets = 0 if self.is_rescaled else FP8_CHUNK_K // self.scale_k
        return HIDDEN_ROW_PITCH, sets * SCALE_SET_BYTES

    @property
    @override
    def tokens_apart_bytes(self) -> int:
        return self.token_tile * CHUNK_ROW_BYTES + (0 if self.is_fc1 else self.hidden_chunk[1])

    @property
    @override
    def stage_token_bytes(self) -> int:
        return 0

    @property
    @override
    def stage_bytes(self) -> int:
        return self.panels * self.stage_panel_bytes

    @property
    def factor_bytes(self) -> int:
        """Weights with no block scales have a factor for each row of the tile."""
        return 0 if self.decoder.has_block_scales else 4 * self.n_tile

    @property
    @override
    def queue_slot_bytes(self) -> int:
        """FC2's slots end with the factors."""
        return super().queue_slot_bytes + (0 if self.is_fc1 else self.factor_bytes)

    @property
    def result_bytes(self) -> int:
        """The room for the math warps' results. In FC1 that is a whole tile in bfloat16."""
        return (
            2 * self.token_tile * self.tile_channels if self.is_fc1 else self.output_staging_bytes
        )

    @property
    def table_offset(self) -> int:
        """Where a 4-bit format's table is staged: after FC1's results, factors and x's scales."""
        return self.result_bytes + (self.factor_bytes + 4 * self.token_tile) * self.is_fc1

    @property
    @override
    def staging_bytes(self) -> int:
        return self.table_offset + self.decoder.table_bytes


@dataclass(frozen=True)
class RescaleSpec(CuteSpec):
    """The pass that gives FC2's input one scale per token."""

    token_tile: int

    module: ClassVar[str] = f"{__package__}.rescale"
    warps: ClassVar[int] = 4
    threads: ClassVar[int] = warps * WARP
    shared_bytes: ClassVar[int] = 0
    arguments: ClassVar[tuple[type, ...]] = (GemmArgs,)
    compile_effort: ClassVar[float] = 1

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return f"rescale_t{self.token_tile}"

    @property
    def blocks(self) -> int:
        """How many CTAs share a token tile."""
        return cdiv(self.token_tile, self.warps * ROW_GROUP)


class A8QuantizeArgs(NamedTuple):
    """Arguments of the quantiser that gives x one scale per token.

    An x that is in e4m3 already has `x_scales`, with these strides in bytes. With a scale per
    token, the second stride is 0.
    """

    x: Address
    x_scales: Address
    codes: Address
    scales: Address
    tokens: int
    width: int
    x_stride_bytes: int
    scale_row_stride: int
    scale_column_stride: int
    token_warps: int
    sort_ctas: int


@dataclass(frozen=True)
class A8QuantizeSpec(CuteSpec):
    """The routing sort, with further CTAs that quantise x to e4m3 meanwhile."""

    dtype: str

    module: ClassVar[str] = f"{__package__}.quantize"
    threads: ClassVar[int] = SortSpec.threads
    shared_bytes: ClassVar[int] = SortSpec.shared_bytes
    piece_values: ClassVar[int] = 8
    lane_pieces: ClassVar[int] = 8
    warp_values: ClassVar[int] = WARP * lane_pieces * piece_values
    max_width: ClassVar[int] = threads // WARP * warp_values
    arguments: ClassVar[tuple[type, ...]] = (SortArgs, A8QuantizeArgs)
    compile_effort: ClassVar[float] = 2

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return f"sort_quantize_a8_{self.dtype}"
