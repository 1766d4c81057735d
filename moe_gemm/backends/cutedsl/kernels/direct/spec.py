"""The compile-time choices and the budgets of the direct kernels, which need no sort."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from moe_gemm.backends.cutedsl.kernels.arch import Arch
from moe_gemm.backends.cutedsl.kernels.decoders.specs import Decoder
from moe_gemm.backends.cutedsl.kernels.specs import (
    ACTIVATION_INPUTS,
    WARP,
    Address,
)
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, PANEL_UNITS, ROW_GROUP, UNIT_ROWS, cdiv

MAX_TOKENS = ROW_GROUP
"""The N of one MMA."""
MAX_TOP_K = 16
MAX_ROUTES = MAX_TOKENS * MAX_TOP_K
WARP_COUNTS = (16, 8)
"""More warps hide more latency, but each has less shared memory."""
MIN_STAGES = 2
OVER_HALF_BYTES = 1024
"""FC2 takes this much more than half an SM, so that two of its CTAs never share one."""


class DirectArgs(NamedTuple):
    """FC1 multiplies `rows` of x into `out`, and FC2 multiplies those into the layer's output.

    Between them, the row of a token for the a-th active expert is `a * MAX_TOKENS + token`. The ids
    are read as in `SortArgs`.
    """

    weights: Address
    global_scales: Address
    biases: Address
    panels: int
    k_chunks: int
    row_bytes: int
    out_width: int
    limit: float
    alpha: float
    beta: float
    top_k: int
    local_experts: int
    rows: Address
    row_stride_bytes: int
    out: Address
    ids: Address
    route_weights: Address
    expert_map: Address
    mapped_ids: int
    expert_offset: int
    id_bytes: int
    routes: int
    overlaps_fc2: int


@dataclass(frozen=True)
class DirectSpec(CuteSpec):
    """FC1, whose `epilogue` is its activation, or FC2, whose is `sum`.

    `dtype` is that of x for FC1, and that of the output for FC2.
    """

    epilogue: str
    dtype: str
    warp_units: int
    biased: bool
    decoder: Decoder
    arch: Arch

    module: ClassVar[str] = f"{__package__}.gemm"
    arguments: ClassVar[tuple[type, ...]] = (DirectArgs,)
    compile_effort: ClassVar[float] = 2

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return (
            f"{'fc1' if self.is_fc1 else 'fc2'}_{self.epilogue}_{self.dtype}_direct"
            f"_r{self.warp_units * UNIT_ROWS}{'_bias' * self.biased}{self.decoder.suffix}"
            f"_w{self.warps}_s{self.stages}"
        )

    @property
    def is_fc1(self) -> bool:
        """Whether it reads x."""
        return self.epilogue != "sum"

    @property
    def math_dtype(self) -> str:
        """The type of both operands of the MMA."""
        return self.dtype if self.is_fc1 else "bfloat16"

    @property
    def alphas(self) -> int:
        """How many global scales an expert has."""
        return ACTIVATION_INPUTS[self.epilogue] if self.is_fc1 else 1

    @property
    def panel_strips(self) -> int:
        """A strip is the units that one warp multiplies."""
        return PANEL_UNITS // self.warp_units

    @property
    def strips(self) -> Any:
        """The device module with `locate`, `copy_weights` and `multiply_piece`."""
        return importlib.import_module(f"{__package__}.{self.decoder.strips_module}")

    @property
    def strip_bytes(self) -> int:
        """The size of one chunk of one strip."""
        return self.decoder.strip_bytes(self.warp_units)

    @property
    def token_offset(self) -> int:
        """Where a stage's tokens start. `cp.async` is slower into rows that are not aligned."""
        return cdiv(self.strip_bytes, CHUNK_ROW_BYTES) * CHUNK_ROW_BYTES

    @property
    def warp_stage_bytes(self) -> int:
        """A warp's stage holds a chunk of a strip, and then that chunk of each token."""
        return self.token_offset + MAX_TOKENS * 2 * self.decoder.chunk_k

    @property
    def stage_bytes(self) -> int:
        """The size of one stage of all warps together."""
        return self.warps * self.warp_stage_bytes

    @property
    def table_bytes(self) -> int:
        """The size of the decoder's table, if it has one."""
        return self.decoder.table_bytes

    @property
    def list_bytes(self) -> int:
        """The size of the list of active experts."""
        words = 1 + self.alphas + (0 if self.is_fc1 else 2 + MAX_TOKENS)
        return 4 * (WARP + words * MAX_ROUTES)

    @property
    def _ring_room(self) -> int:
        """What is left for the stages, when the other kernel has the rest of the SM."""
        return self.arch.cta_shared_bytes(2) - OVER_HALF_BYTES - self.list_bytes - self.table_bytes

    @cached_property
    def warps(self) -> int:
        """The most warps that still get `MIN_STAGES`."""
        most = self._ring_room // (MIN_STAGES * self.warp_stage_bytes)
        return next((warps for warps in WARP_COUNTS if warps <= most), WARP_COUNTS[-1])

    @property
    def threads(self) -> int:
        """How many threads a CTA has."""
        return self.warps * WARP

    @property
    def stages(self) -> int:
        """The ring has as many stages as fit."""
        return self._ring_room // self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        """All of a CTA's shared memory."""
        used = self.stages * self.stage_bytes + self.list_bytes + self.table_bytes
        return used if self.is_fc1 else self.arch.cta_shared_bytes(2) + OVER_HALF_BYTES
