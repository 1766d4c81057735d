"""The GEMM's compile-time choices and its budgets, in plain integers."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from moe_gemm.backends.cutedsl.kernels.specs import (
    RESERVED_SHARED_BYTES,
    SM_SHARED_BYTES,
    VERDICT_BYTES,
    WARP,
    WORK_BYTES,
    Address,
    Fc1Args,
    Fc2Args,
    GemmArgs,
)
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.backends.sm90.kernels.decoders import DECODERS, Decoder
from moe_gemm.formats.geometry import (
    CHUNK_ROW_BYTES,
    PANEL_ROWS,
    ROW_GROUP,
    UNIT_ROWS,
    cdiv,
)

WARPGROUP_WARPS = 4
STEP_K = 16
BATCH_WGMMAS = 4
"""Per commit group, when a CTA has all of an SM's registers."""
QUEUE_DEPTH = 4
MAX_STAGES = 24
BARRIER_AREA_BYTES = 512
STAGED_GROUPS = 2
"""Row groups that a warp of FC2 transposes at a time."""

_PLAIN_FIELDS = [*GemmArgs.__annotations__.items(), ("experts", int), ("n", int), ("k", int)]
PlainGemmArgs = NamedTuple("PlainGemmArgs", _PLAIN_FIELDS)  # type: ignore[misc]
"""With the shape of row-major weights, from which the launch makes their tensor map."""


class LinearArgs(NamedTuple):
    """Arguments of the dense product. No bias is address 0."""

    weights: Address
    global_scale: Address
    bias: Address
    x: Address
    out: Address
    x_stride_bytes: int
    tokens: int
    n: int
    k: int
    panels: int
    k_chunks: int
    splits: int
    out_bytes: int


@dataclass(frozen=True)
class Sm90Spec(CuteSpec):
    """One FC1 or FC2 kernel.

    `epilogue` is FC1's activation, or FC2's `atomic` or `ordered`. `dtype` is that of x for FC1
    and that of the stored rows for FC2; between the two, values are always bfloat16. A `w4a4`
    FC1 takes and gives NVFP4 codes times their block scales. An FC2 that `sends_rows` ends as
    `outflow` describes.
    """

    epilogue: str
    dtype: str
    n_tile: int
    token_tile: int
    stage_k: int
    ctas_per_sm: int = 1
    biased: bool = False
    w4a4: bool = False
    decoder: Decoder = DECODERS["nvfp4"]
    splits_k: bool = False
    sends_rows: bool = False

    tile_ctas: ClassVar[int] = 1
    cluster_ctas: ClassVar[int] = 1
    has_ragged_x: ClassVar[bool] = True
    module: ClassVar[str] = "moe_gemm.backends.sm90.kernels.gemm"
    roles_module: ClassVar[str] = "roles"
    math_warps: ClassVar[int] = 2 * WARPGROUP_WARPS
    """They decode and multiply. One more warpgroup feeds them."""
    threads: ClassVar[int] = (math_warps + WARPGROUP_WARPS) * WARP

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return (
            f"{'fc1' if self.is_fc1 else 'fc2'}_{self.epilogue}_{self.dtype}"
            f"_n{self.n_tile}_k{self.stage_k}_t{self.token_tile}_c{self.ctas_per_sm}"
            f"{'_bias' * self.biased}{'_w4a4' * self.w4a4}{self.decoder.suffix}"
            f"{'_split' * self.splits_k}{'_bulk' * self.sends_rows}"
        )

    @property
    def roles(self) -> Any:
        """The device module with `set_up`, `assist` and `compute_tile`."""
        return importlib.import_module(f"{__package__}.{self.roles_module}")

    @property
    def arguments(self) -> tuple[type, ...]:
        """The named tuples that a launch takes."""
        shared = PlainGemmArgs if self.decoder.is_plain else GemmArgs
        return shared, Fc1Args if self.is_fc1 else Fc2Args

    def map_arguments(self, data_shape: tuple[int, ...]) -> tuple[int, ...]:
        """What follows `GemmArgs`: the shape of row-major weights."""
        return tuple(data_shape) if self.decoder.is_plain else ()

    @property
    def chunk_k(self) -> int:
        """The K of a chunk."""
        return self.decoder.chunk_k

    @property
    def compile_effort(self) -> float:
        """The effort grows with the main loops and epilogues of all widths."""
        return 1 + sum(self.stage_k / 256 + width * self.warp_units / 200 for width in self.widths)

    @property
    def is_fc1(self) -> bool:
        """Whether tokens are gathered from x, rather than taken from FC1."""
        return self.epilogue not in ("atomic", "ordered")

    @property
    def prefetches(self) -> bool:
        """Whether it fetches weights while the sort runs. For larger tiles they would not last."""
        return self.is_fc1 and self.token_tile <= 32 and not self.decoder.is_plain

    @property
    def pass_chunks(self) -> int:
        """Chunks per pass of the main loop."""
        return self.stage_chunks

    @property
    def cta_rows(self) -> int:
        """The most rows of a tile that one CTA takes."""
        return self.token_tile

    @property
    def math_dtype(self) -> str:
        """The type of both wgmma operands."""
        return self.dtype if self.is_fc1 else "bfloat16"

    @property
    def weight_scale(self) -> float:
        """What the weights that are multiplied must be scaled by."""
        return self.decoder.weight_scale

    @property
    def panel_chunk_bytes(self) -> int:
        """One chunk of one panel."""
        return self.decoder.panel_chunk_bytes

    @property
    def warp_units(self) -> int:
        """Units of weight rows per math warp, and so wgmmas per K step."""
        return self.n_tile // (UNIT_ROWS * self.math_warps)

    @property
    def accumulators(self) -> int:
        """Per math thread."""
        return self.warp_units * self.token_tile // 2

    @property
    def register_split(self) -> tuple[int, int] | None:
        """Registers per math thread and per feeding thread, where an even split is too few."""
        if self.accumulators <= 64:
            return None
        # The gather holds two registers for every row group.
        return (192, 120) if self.accumulators <= 128 else (224, 56)

    @property
    def panels(self) -> int:
        """Per tile."""
        return self.n_tile // PANEL_ROWS

    @property
    def stage_chunks(self) -> int:
        """Chunks of K per stage."""
        return self.stage_k // self.chunk_k

    @property
    def batch_steps(self) -> int:
        """K steps whose wgmmas are decoded and started together.

        A stage needs two batches or more. With one, the next stage would be decoded into the very
        registers that are still being multiplied, and ptxas neither prevents nor reports that.
        """
        return min(BATCH_WGMMAS // self.ctas_per_sm // self.warp_units, self.stage_k // STEP_K // 2)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The wgmma widths that the kernel holds. Each tile takes the narrowest that fits."""
        # Most tiles are over half full, so the steps are finer there.
        half = self.token_tile // 2
        coarse = 16 if self.token_tile <= 160 else 32
        fine = ROW_GROUP if 32 < self.token_tile <= 96 else 16
        return (*range(coarse, half + 1, coarse), *reversed(range(self.token_tile, half, -fine)))

    @property
    def hidden_chunk(self) -> tuple[int, int]:
        """In a chunk of FC1's output, the room for each row and the bytes before the first."""
        return CHUNK_ROW_BYTES, 0

    @property
    def tokens_apart_bytes(self) -> int:
        """A stage's tokens, if they do not lie with its weights."""
        return 0

    @property
    def stage_token_bytes(self) -> int:
        """The start of a stage; its weights follow."""
        return self.stage_chunks * self.token_tile * CHUNK_ROW_BYTES

    @property
    def stage_panel_bytes(self) -> int:
        """One panel's weights in a stage."""
        return self.stage_chunks * self.panel_chunk_bytes

    @property
    def stage_bytes(self) -> int:
        """A multiple of the swizzle's period."""
        return cdiv(self.stage_token_bytes + self.panels * self.stage_panel_bytes, 1024) * 1024

    @property
    def queue_slot_bytes(self) -> int:
        """The work, and for FC2 a factor and a target per row."""
        return WORK_BYTES + (0 if self.is_fc1 else 8 * self.token_tile)

    @property
    def staging_bytes(self) -> int:
        """Where FC2's math warps transpose their results, or FC1's share a block's maximum."""
        if self.is_fc1:
            return self.math_warps * ROW_GROUP * 4 if self.w4a4 else 0
        if self.sends_rows:
            return self.token_tile * self.staged_row_bytes
        return STAGED_GROUPS * ROW_GROUP * self.n_tile * 2

    @property
    def staged_row_bytes(self) -> int:
        """A token's results in a tile, padded so that eight rows fall into different banks."""
        return 2 * self.n_tile + 16

    @property
    def fixed_shared_bytes(self) -> int:
        """All but the stages."""
        slot_bytes = self.queue_slot_bytes + VERDICT_BYTES * self.splits_k
        return self.staging_bytes + QUEUE_DEPTH * slot_bytes + BARRIER_AREA_BYTES

    @property
    def stages(self) -> int:
        """As many as fit."""
        free = SM_SHARED_BYTES // self.ctas_per_sm - RESERVED_SHARED_BYTES - self.fixed_shared_bytes
        return min(free // (self.stage_bytes + self.tokens_apart_bytes), MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        """Per CTA."""
        return self.stages * (self.stage_bytes + self.tokens_apart_bytes) + self.fixed_shared_bytes


@dataclass(frozen=True)
class Sm90LinearSpec(Sm90Spec):
    """The dense product. Its tokens are gathered like FC1's."""

    module: ClassVar[str] = "moe_gemm.backends.sm90.kernels.linear"

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return super().name.removeprefix("fc1_")

    @property
    def arguments(self) -> tuple[type, ...]:
        """The named tuples that a launch takes."""
        return (LinearArgs,)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The token count is known to the host, which picks a tile to suit."""
        return (self.token_tile,)

    @property
    def partial_row_bytes(self) -> int:
        """Of one token's float32 sums, padded so that a warp's stores hit every bank once."""
        return 4 * (self.n_tile + 4)


class ExpandArgs(NamedTuple):
    """Arguments of the decoder that gives Hopper an NVFP4 input in bfloat16."""

    codes: Address
    block_scales: Address
    values: Address
    blocks: int


@dataclass(frozen=True)
class ExpandSpec(CuteSpec):
    """From NVFP4 to code times block scale, which bfloat16 holds exactly."""

    module: ClassVar[str] = "moe_gemm.backends.sm90.kernels.expand"
    threads: ClassVar[int] = 256
    shared_bytes: ClassVar[int] = 0
    name: ClassVar[str] = "expand"
    arguments: ClassVar[tuple[type, ...]] = (ExpandArgs,)
    compile_effort: ClassVar[float] = 1
