"""The GEMM's compile-time choices and its budgets, in plain integers."""

from dataclasses import dataclass
from typing import ClassVar

from moe_gemm.backends.cutedsl.kernels.arch import SM100, Arch
from moe_gemm.backends.cutedsl.kernels.specs import (
    WARP,
    WORK_BYTES,
    Fc1Args,
    Fc2Args,
    GemmArgs,
)
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import (
    CHUNK_K,
    CHUNK_ROW_BYTES,
    IMAGE_SCALE_BYTES,
    MMA_ROWS,
    PANEL_CODE_BYTES,
    PANEL_ROWS,
    STAGE_STEPS,
    STRIP,
    cdiv,
)

TMEM_COLUMNS = 512
SCALE_COLUMNS = 4
"""Of tensor memory, for one step's scales of 128 rows."""
BATCH = 2 * STRIP
"""Columns per load from tensor memory."""
TURNED_ROW_BYTES = 4 * STRIP + 16
"""Padded, so that neither writing columns nor reading rows has bank conflicts."""
BARRIER_AREA_BYTES = 512

EPILOGUE_WARPS = 4
MMA_WARP, SCHEDULER_WARP, WEIGHT_WARP, HELPER_WARP, FIRST_TOKEN_WARP = range(4, 9)
FIRST_SCALE_WARP = FIRST_TOKEN_WARP + 2


@dataclass(frozen=True)
class Sm100Spec(CuteSpec):
    """One FC1 or FC2 kernel.

    Attributes:
        epilogue: FC1's activation, or FC2's `atomic` or `ordered`.
        dtype: Of the rows that FC2 adds or stores.
        n_tile: Weight rows per tile.
        token_tile: 128 for one CTA, 256 for a pair. With less, the weights are the MMA's M side.
        cluster_n: Tiles side by side in a cluster, which share the load of their tokens.
        biased: Whether each weight row has a bias.
        splits_k: Whether CTAs share the K of the last wave's tiles. Only for a token tile of 16.
    """

    epilogue: str
    dtype: str
    n_tile: int
    token_tile: int
    cluster_n: int = 1
    biased: bool = False
    splits_k: bool = False

    module: ClassVar[str] = "moe_gemm.backends.sm100.kernels.gemm"
    arch: ClassVar[Arch] = SM100
    has_ragged_x: ClassVar[bool] = True
    gather_pieces: ClassVar[int] = 1
    gather_prefetch_bytes: ClassVar[int] = 256
    chunk_k: ClassVar[int] = CHUNK_K
    weight_scale: ClassVar[float] = 1.0
    stage_chunks: ClassVar[int] = 1
    compile_effort: ClassVar[float] = 3

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return (
            f"{'fc1' if self.is_fc1 else 'fc2'}_{self.epilogue}_{self.dtype}"
            f"_n{self.n_tile}_t{self.token_tile}_x{self.cluster_n}{'_bias' * self.biased}"
            f"{'_split' * self.splits_k}"
        )

    @property
    def arguments(self) -> tuple[type, ...]:
        """The named tuples that a launch takes."""
        return GemmArgs, Fc1Args if self.is_fc1 else Fc2Args

    def map_arguments(self, data_shape: tuple[int, ...]) -> tuple[int, ...]:
        """There is no tensor map, since bulk copies load the weights."""
        return ()

    @property
    def is_fc1(self) -> bool:
        """Whether tokens are gathered from x, rather than taken from FC1."""
        return self.epilogue not in ("atomic", "ordered")

    @property
    def has_runs(self) -> bool:
        """Whether a ticket may stand for several tiles."""
        return not (self.is_fc1 or self.splits_k)

    @property
    def swapped(self) -> bool:
        """Whether weights are the MMA's M side and tokens its N side."""
        return self.token_tile < MMA_ROWS

    @property
    def tile_ctas(self) -> int:
        """The CTAs that share a tile's rows."""
        return cdiv(self.token_tile, MMA_ROWS)

    @property
    def cluster_ctas(self) -> int:
        """The grid is a multiple of this."""
        return self.tile_ctas * self.cluster_n

    @property
    def cta_rows(self) -> int:
        """The most rows of a tile that one CTA takes."""
        return self.token_tile // self.tile_ctas

    @property
    def widths(self) -> tuple[int, ...]:
        """Only the gather narrows; the MMA does not."""
        return self.cta_rows // 2, self.cta_rows

    @property
    def panels(self) -> int:
        """How many panels of weight rows a tile has."""
        return self.n_tile // PANEL_ROWS

    @property
    def warps(self) -> int:
        """FC1 has two for the tokens' codes and two for their scales, FC2 one for both."""
        return FIRST_TOKEN_WARP + (4 if self.is_fc1 else 1)

    @property
    def threads(self) -> int:
        """How many threads a CTA has."""
        return self.warps * WARP

    @property
    def mma_shape(self) -> tuple[int, int]:
        """The M and N of one MMA."""
        return (self.n_tile, self.token_tile) if self.swapped else (self.token_tile, self.n_tile)

    @property
    def acc_columns(self) -> int:
        """The columns of tensor memory that one of the two accumulators takes."""
        return max(self.mma_shape[1], STRIP)

    @property
    def accs_overlap(self) -> bool:
        """Whether the accumulators share a batch of columns, to leave room for the scales."""
        return 2 * self.acc_columns == TMEM_COLUMNS

    @property
    def second_acc_column(self) -> int:
        """Where the second accumulator starts."""
        return self.acc_columns - BATCH * self.accs_overlap

    @property
    def token_scale_column(self) -> int:
        """The tokens' scales follow the accumulators in tensor memory."""
        return self.second_acc_column + self.acc_columns

    @property
    def weight_scale_column(self) -> int:
        """The weights' scales follow the tokens' scales."""
        return self.token_scale_column + STAGE_STEPS * SCALE_COLUMNS

    @property
    def tmem_columns(self) -> int:
        """Allocations are powers of two."""
        used = self.weight_scale_column + STAGE_STEPS * SCALE_COLUMNS * self.panels
        return 1 << (used - 1).bit_length()

    @property
    def weight_scales_offset(self) -> int:
        """In a stage, the weights' scales follow the image of the tokens."""
        return IMAGE_SCALE_BYTES + self.cta_rows * CHUNK_ROW_BYTES

    @property
    def weight_codes_offset(self) -> int:
        """Each CTA of a pair needs the scales of the whole tile, but only half of its codes."""
        return self.weight_scales_offset + self.panels * IMAGE_SCALE_BYTES

    @property
    def stage_bytes(self) -> int:
        """A multiple of the swizzle's period."""
        return self.weight_codes_offset + self.panels * PANEL_CODE_BYTES // self.tile_ctas

    @property
    def warp_staging_bytes(self) -> int:
        """Where an epilogue warp turns its sums, and FC2's regroups its results."""
        if self.swapped:
            return WARP * TURNED_ROW_BYTES
        return 0 if self.is_fc1 else WARP * 2 * STRIP

    @property
    def queue_slot_bytes(self) -> int:
        """The work, and for FC2 a factor and a target per row, in whole warps."""
        return WORK_BYTES + (0 if self.is_fc1 else 8 * max(self.cta_rows, WARP))

    def _fixed_shared_bytes(self, queue_depth: int) -> int:
        staging = EPILOGUE_WARPS * self.warp_staging_bytes
        return staging + queue_depth * self.queue_slot_bytes + BARRIER_AREA_BYTES

    def _stages(self, queue_depth: int) -> int:
        free = self.arch.cta_shared_bytes() - self._fixed_shared_bytes(queue_depth)
        return free // self.stage_bytes

    @property
    def queue_depth(self) -> int:
        """The deepest that costs no stage."""
        return max((4, 3, 2), key=self._stages)

    @property
    def stages(self) -> int:
        """The pipeline has as many stages as fit."""
        return self._stages(self.queue_depth)

    @property
    def run_chunks(self) -> int:
        """How much K one of FC2's tickets should cover, for the queue to hold two rings of it."""
        return 2 * self.stages * STAGE_STEPS // self.queue_depth

    @property
    def shared_bytes(self) -> int:
        """All of a CTA's shared memory."""
        return self.stages * self.stage_bytes + self._fixed_shared_bytes(self.queue_depth)
