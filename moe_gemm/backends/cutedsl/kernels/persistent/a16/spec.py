"""How the persistent GEMM lays out its stages when the activations have 16 bits."""

import importlib
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.specs import Address
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import ROW_GROUP, cdiv

SWIZZLE_PERIOD_BYTES = 1024


@dataclass(frozen=True)
class A16Spec(PersistentSpec):
    """A stage holds its tokens and then its weights.

    Attributes:
        w4a4: Whether FC1 takes and gives NVFP4 codes times their block scales.
    """

    w4a4: bool = False

    roles_module: ClassVar[str] = f"{__package__}.roles"
    hidden_module: ClassVar[str] = f"{__package__}.hidden"
    has_ragged_x: ClassVar[bool] = True

    @property
    def hidden(self) -> Any:
        """The device module with FC1's epilogue, `store_hidden`."""
        return importlib.import_module(self.hidden_module)

    @property
    @override
    def name(self) -> str:
        return super().name + "_w4a4" * self.w4a4

    @property
    @override
    def hidden_chunk(self) -> tuple[int, int]:
        return self.chunk_row_bytes, 0

    @property
    @override
    def tokens_apart_bytes(self) -> int:
        return 0

    @property
    @override
    def stage_token_bytes(self) -> int:
        return self.stage_chunks * self.token_tile * self.chunk_row_bytes

    @property
    @override
    def stage_bytes(self) -> int:
        used = self.stage_token_bytes + self.panels * self.stage_panel_bytes
        return cdiv(used, SWIZZLE_PERIOD_BYTES) * SWIZZLE_PERIOD_BYTES

    @property
    @override
    def staging_bytes(self) -> int:
        """Under W4A4, FC1's warps share each block's maximum there."""
        if self.is_fc1:
            return self.math_warps * ROW_GROUP * 4 if self.w4a4 else 0
        return self.output_staging_bytes


class ExpandArgs(NamedTuple):
    """Arguments of the decoder that turns an NVFP4 input into bfloat16."""

    codes: Address
    block_scales: Address
    values: Address
    blocks: int


@dataclass(frozen=True)
class ExpandSpec(CuteSpec):
    """Expands NVFP4 to code times block scale, which bfloat16 holds exactly."""

    module: ClassVar[str] = f"{__package__}.expand"
    threads: ClassVar[int] = 256
    shared_bytes: ClassVar[int] = 0
    name: ClassVar[str] = "expand"
    arguments: ClassVar[tuple[type, ...]] = (ExpandArgs,)
    compile_effort: ClassVar[float] = 1
