"""What `mma.sync` adds to the persistent GEMM, for each width of the activations."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.arch import SM120, Arch
from moe_gemm.backends.cutedsl.kernels.decoders.specs import A8Decoder, Decoder
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8Spec
from moe_gemm.backends.cutedsl.kernels.persistent.a16.spec import A16Spec
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.formats.geometry import CHUNK_K, PANEL_CHUNK_BYTES, ROW_GROUP, SCALE_BLOCK

NVFP4_CODES = Decoder("nvfp4_codes", "_codes", PANEL_CHUNK_BYTES)

# One chunk of a row group of NVFP4 tokens holds the eight rows' codes, and then their scales.
ROW_CODE_BYTES = CHUNK_K // 2
ROW_SCALE_BYTES = CHUNK_K // SCALE_BLOCK
GROUP_CODE_BYTES = ROW_GROUP * ROW_CODE_BYTES
GROUP_CHUNK_BYTES = GROUP_CODE_BYTES + ROW_GROUP * ROW_SCALE_BYTES

STAGED_MATRICES = 4
"""How many matrices of 8 channels and 8 tokens a warp quantises at a time."""
STAGED_MATRIX_BYTES = 4 * (8 + 1) * ROW_GROUP
"""A ninth row holds each token's maximum, and moves the next matrix to other banks."""


@dataclass(frozen=True)
class WarpSpec(PersistentSpec):
    """The budgets that all of the family's GEMMs share."""

    arch: ClassVar[Arch] = SM120

    @property
    @override
    def name(self) -> str:
        return f"{super().name}_warp"

    @property
    @override
    def register_split(self) -> tuple[int, int] | None:
        return None if self.accumulators <= 64 else (216, 72)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """Row groups are multiplied in pairs. Only small tiles often have a single one."""
        pairs = range(2 * ROW_GROUP, self.token_tile + 1, 2 * ROW_GROUP)
        return (ROW_GROUP, *pairs) if self.token_tile <= 32 else tuple(pairs)


@dataclass(frozen=True)
class WarpA16Spec(WarpSpec, A16Spec):
    """One FC1 or FC2 kernel on 16-bit activations."""

    mainloop_module: ClassVar[str] = f"{__package__}.a16_mainloop"


@dataclass(frozen=True)
class WarpA8Spec(WarpSpec, A8Spec):
    """One FC1 or FC2 kernel on 8-bit activations."""

    decoder: A8Decoder

    mainloop_module: ClassVar[str] = f"{__package__}.a8_mainloop"


@dataclass(frozen=True)
class WarpW4A4Spec(WarpSpec, A16Spec):
    """One FC1 or FC2 kernel on NVFP4 activations, in stages that are laid out as for 16 bits.

    Attributes:
        is_emulated: Whether float16 MMAs stand in for the block-scaled one, and integer
            arithmetic for the conversion to 4 bits.
    """

    is_emulated: bool = False

    hidden_module: ClassVar[str] = f"{__package__}.w4a4.hidden"
    mainloop_module: ClassVar[str] = f"{__package__}.w4a4.mainloop"
    gather_module: ClassVar[str] = f"{__package__}.w4a4.gather"
    chunk_row_bytes: ClassVar[int] = GROUP_CHUNK_BYTES // ROW_GROUP
    has_ragged_x: ClassVar[bool] = False

    @property
    @override
    def name(self) -> str:
        return super().name + "_emulated" * self.is_emulated

    @property
    @override
    def staging_bytes(self) -> int:
        if self.is_fc1:
            return self.math_warps * STAGED_MATRICES * STAGED_MATRIX_BYTES
        return self.output_staging_bytes
