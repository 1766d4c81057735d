"""The compile-time choices and the budgets of the kernels for 8-bit activations."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moe_gemm.backends.cutedsl.kernels.specs import (
    ACTIVATION_INPUTS,
    WARP,
    Address,
    SortArgs,
    SortSpec,
)
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.backends.sm90.kernels.decoders import A8_DECODERS, A8Decoder
from moe_gemm.backends.sm90.kernels.spec import Sm90Spec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, FP8_CHUNK_K

HALF_K = FP8_CHUNK_K // 2
"""K is permuted, decoded and multiplied in halves of a chunk."""
SCALE_SET_BYTES = 128
"""A byte for each row of a tile, which limits the token tile."""
HIDDEN_ROW_PITCH = CHUNK_ROW_BYTES + 32
"""Leaves room for two sets of scales even in a tile of 8 rows."""
TABLE_PLACES = 256
TABLE_PLACE_BYTES = 8


class Batch(NamedTuple):
    """Wgmmas that are started together. Its chunk counts from the start of a pass."""

    chunk: int
    unit: int
    half: int
    starts_run: bool
    ends_run: bool


@dataclass(frozen=True)
class A8Spec(Sm90Spec):
    """One FC1 or FC2 kernel on the FP8 tensor cores. A stage is one chunk.

    Attributes:
        scale_k: The channels of FC1's output that share a scale.
        sum_k: The K that the tensor cores sum before float32 takes over.
    """

    decoder: A8Decoder = A8_DECODERS["fp8"]
    scale_k: int = FP8_CHUNK_K
    sum_k: int = FP8_CHUNK_K

    roles_module: ClassVar[str] = "a8_roles"
    has_ragged_x: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return f"{super().name}_a8_g{self.scale_k}_s{self.sum_k}"

    @property
    def pass_chunks(self) -> int:
        """Chunks per pass of the main loop."""
        return max(self.sum_k // FP8_CHUNK_K, 1)

    @property
    def batch_halves(self) -> int:
        """Weights that need no decoding are started a whole run at a time."""
        return 1 if self.decoder.folding else self.sum_k // HALF_K

    @property
    def read_ahead(self) -> int:
        """How many batches before its turn a batch is read from shared memory."""
        return 2 if self.decoder.folding else 1

    @property
    def pass_batches(self) -> list[Batch]:
        """Those of one pass, in order."""
        length, step = self.sum_k // HALF_K, self.batch_halves
        return [
            Batch((first + at) // 2, unit, (first + at) % 2, at == 0, at + step == length)
            for first in range(0, 2 * self.pass_chunks, length)
            for unit in range(self.warp_units)
            for at in range(0, length, step)
        ]

    def batch(self, index: int) -> Batch:
        """Counts on into later passes."""
        passes, index = divmod(index, len(self.pass_batches))
        batch = self.pass_batches[index]
        return batch._replace(chunk=batch.chunk + passes * self.pass_chunks)

    def chunks_of(self, batches: int) -> int:
        """How many chunks the first so many batches of a pass reach into."""
        return 1 + max(self.batch(index).chunk for index in range(batches))

    @property
    def accumulators(self) -> int:
        """Per math thread: the totals, and one unit's partial sums."""
        return (self.warp_units + 1) * self.token_tile // 2

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers per math thread and per feeding thread, where an even split is too few."""
        if self.accumulators <= 96:
            return None
        if self.accumulators <= 144:
            return 208, 88
        # The gather holds two registers for every row group.
        return (224, 56) if self.is_fc1 else (232, 40)

    @property
    def tile_channels(self) -> int:
        """What a tile of FC1 gives of FC2's K."""
        return self.n_tile // ACTIVATION_INPUTS[self.epilogue]

    @property
    def hidden_chunk(self) -> tuple[int, int]:
        """In a chunk of FC1's output, the room for each row and the bytes of scales."""
        return HIDDEN_ROW_PITCH, FP8_CHUNK_K // self.scale_k * SCALE_SET_BYTES

    @property
    def tokens_apart_bytes(self) -> int:
        """Apart, the weights need not be padded to the period of the tokens' swizzle."""
        return self.token_tile * CHUNK_ROW_BYTES + (0 if self.is_fc1 else self.hidden_chunk[1])

    @property
    def stage_token_bytes(self) -> int:
        """None lie before the weights."""
        return 0

    @property
    def stage_bytes(self) -> int:
        """Its weights."""
        return self.panels * self.stage_panel_bytes

    @property
    def factor_bytes(self) -> int:
        """A tile's factors, one for each weight row."""
        return 0 if self.decoder.has_block_scales else 4 * self.n_tile

    @property
    def queue_slot_bytes(self) -> int:
        """FC2's slots end with the factors."""
        return super().queue_slot_bytes + (0 if self.is_fc1 else self.factor_bytes)

    @property
    def result_bytes(self) -> int:
        """Where the math warps put their results: for FC1, a whole tile in bfloat16."""
        return 2 * self.token_tile * self.tile_channels if self.is_fc1 else super().staging_bytes

    @property
    def table_offset(self) -> int:
        """In the staging area. Between it and FC1's results lie the factors, then x's scales."""
        return self.result_bytes + (self.factor_bytes + 4 * self.token_tile) * self.is_fc1

    @property
    def staging_bytes(self) -> int:
        """It ends with a 4-bit format's table."""
        return self.table_offset + (TABLE_PLACES * TABLE_PLACE_BYTES if self.decoder.folding else 0)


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

    module: ClassVar[str] = "moe_gemm.backends.sm90.kernels.a8_quantize"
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
