"""The GEMM's compile-time choices and its budgets, in plain integers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from moe_gemm.kernels.specs import (
    CHUNK_K,
    CHUNK_ROW_BYTES,
    ROW_GROUP,
    WARP,
    WORK_BYTES,
    Fc1Args,
    Fc2Args,
    GemmArgs,
)

# The packed weights, described in docs/architecture.md.
UNIT_ROWS = 16
UNIT_CODE_BYTES = UNIT_ROWS * CHUNK_K // 2
UNIT_BYTES = UNIT_CODE_BYTES + UNIT_ROWS * CHUNK_K // 16
PANEL_ROWS = 128
PANEL_UNITS = PANEL_ROWS // UNIT_ROWS
PANEL_CHUNK_BYTES = PANEL_UNITS * UNIT_BYTES
DECODE_SCALE = 256.0
"""Weights are decoded to their value divided by this."""

SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024
WARPGROUP_WARPS = 4
QUEUE_DEPTH = 4
MAX_STAGES = 24
STAGED_GROUPS = 2
"""Row groups that a warp of FC2 transposes at a time."""
BARRIER_AREA_BYTES = 512


@dataclass(frozen=True)
class GemmSpec:
    """One FC1 or FC2 kernel.

    `epilogue` is FC1's activation, or FC2's `atomic` or `ordered`. `dtype` is that of x for FC1
    and that of the stored rows for FC2; between the two, values are always bfloat16.
    """

    epilogue: str
    dtype: str
    n_tile: int
    token_tile: int
    stage_k: int
    ctas_per_sm: int = 1
    math_warpgroups: int = 2
    width_step: int = 16
    batch: int = 4
    flags: str = ""

    module: ClassVar[str] = "moe_gemm.kernels.sm90.gemm"

    @property
    def name(self) -> str:
        """See `KernelSpec`."""
        return (
            f"{'fc1' if self.is_fc1 else 'fc2'}_{self.epilogue}_{self.dtype}"
            f"_n{self.n_tile}_t{self.token_tile}_k{self.stage_k}_c{self.ctas_per_sm}"
            f"_w{self.math_warpgroups}_s{self.width_step}_b{self.batch}{self.flags}"
        )

    @property
    def arguments(self) -> tuple[type, ...]:
        """See `KernelSpec`."""
        return GemmArgs, Fc1Args if self.is_fc1 else Fc2Args

    @property
    def is_fc1(self) -> bool:
        """Whether tokens are gathered from x, rather than taken from FC1."""
        return self.epilogue not in ("atomic", "ordered")

    @property
    def math_dtype(self) -> str:
        """The type of both wgmma operands."""
        return self.dtype if self.is_fc1 else "bfloat16"

    @property
    def math_warps(self) -> int:
        """The warps that decode and multiply. One more warpgroup feeds them."""
        return self.math_warpgroups * WARPGROUP_WARPS

    @property
    def threads(self) -> int:
        """Per CTA."""
        return (self.math_warps + WARPGROUP_WARPS) * WARP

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
        if self.math_warpgroups == 4:
            return (112, 32) if self.accumulators > 32 else None
        if self.accumulators <= 64:
            return None
        return (224, 56) if self.accumulators <= 128 else (232, 40)

    @property
    def panels(self) -> int:
        """Per tile."""
        return self.n_tile // PANEL_ROWS

    @property
    def stage_chunks(self) -> int:
        """Chunks of K per stage."""
        return self.stage_k // CHUNK_K

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The wgmma widths that the kernel holds. Each tile takes the narrowest that fits."""
        fine_from = self.token_tile // 2
        return tuple(
            width
            for width in range(ROW_GROUP, self.token_tile + 1, ROW_GROUP)
            if width == self.token_tile
            or (width % self.width_step == 0 if width > fine_from else width % 32 == 0 or width == 16)
        )

    @property
    def stage_token_bytes(self) -> int:
        """The start of a stage; its weights follow."""
        return self.stage_chunks * self.token_tile * CHUNK_ROW_BYTES

    @property
    def stage_panel_bytes(self) -> int:
        """One panel's weights in a stage."""
        return self.stage_chunks * PANEL_CHUNK_BYTES

    @property
    def stage_bytes(self) -> int:
        """A multiple of the swizzle's period."""
        return -(-(self.stage_token_bytes + self.panels * self.stage_panel_bytes) // 1024) * 1024

    @property
    def queue_slot_bytes(self) -> int:
        """The work, and for FC2 a factor and a target per row."""
        return WORK_BYTES + (0 if self.is_fc1 else 8 * self.token_tile)

    @property
    def warp_staging_bytes(self) -> int:
        """Where an FC2 math warp transposes its results."""
        return 0 if self.is_fc1 else STAGED_GROUPS * ROW_GROUP * self.warp_units * UNIT_ROWS * 2

    @property
    def fixed_shared_bytes(self) -> int:
        """All but the stages."""
        staging = self.math_warps * self.warp_staging_bytes
        return staging + QUEUE_DEPTH * self.queue_slot_bytes + BARRIER_AREA_BYTES

    @property
    def stages(self) -> int:
        """As many as fit."""
        free = SM_SHARED_BYTES // self.ctas_per_sm - RESERVED_SHARED_BYTES - self.fixed_shared_bytes
        return min(free // self.stage_bytes, MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        """Per CTA."""
        return self.stages * self.stage_bytes + self.fixed_shared_bytes
