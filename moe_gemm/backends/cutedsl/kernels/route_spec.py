"""What the host and the routing kernel agree on. Needs no compiler."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moe_gemm.backends.cutedsl.kernels.specs import WARP, Address
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import cdiv


class RouteArgs(NamedTuple):
    """Arguments of the routing kernel. Tensors are dense, of 32-bit values; no bias is 0."""

    logits: Address
    bias: Address
    selection_bias: Address
    ids: Address
    weights: Address
    tokens: int
    top_k: int
    top_groups: int
    renormalize: int
    scale: float


@dataclass(frozen=True)
class RouteSpec(CuteSpec):
    """From logits to top-k ids and weights. A warp holds one token's scores in registers."""

    scoring: str
    experts: int
    groups: int

    module: ClassVar[str] = "moe_gemm.backends.cutedsl.kernels.route"
    threads: ClassVar[int] = 128
    tokens_per_cta: ClassVar[int] = threads // WARP
    max_experts: ClassVar[int] = 1024
    max_groups: ClassVar[int] = WARP
    max_top_k: ClassVar[int] = WARP
    arguments: ClassVar[tuple[type, ...]] = (RouteArgs,)
    compile_effort: ClassVar[float] = 1

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return f"route_{self.scoring}_e{self.experts}_g{self.groups}"

    @property
    def group_size(self) -> int:
        """How many experts a group has."""
        return self.experts // self.groups

    @property
    def group_lanes(self) -> int:
        """The lanes that share a group: a power of two, so that they can pair off."""
        return WARP >> (self.groups - 1).bit_length()

    @property
    def lane_experts(self) -> int:
        """The most experts that one lane holds."""
        return cdiv(self.group_size, self.group_lanes)
