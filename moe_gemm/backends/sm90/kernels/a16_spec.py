"""What wgmma adds to the persistent GEMM on 16-bit activations, and the dense product."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from typing_extensions import override

from moe_gemm.backends.cutedsl.kernels.arch import SM90, Arch
from moe_gemm.backends.cutedsl.kernels.decoders.specs import STEP_K
from moe_gemm.backends.cutedsl.kernels.persistent.a16.spec import A16Spec
from moe_gemm.backends.cutedsl.kernels.specs import Address

BATCH_WGMMAS = 4
"""The size of a commit group, when a CTA has all of an SM's registers."""


@dataclass(frozen=True)
class Sm90Spec(A16Spec):
    """One FC1 or FC2 kernel."""

    arch: ClassVar[Arch] = SM90
    mainloop_module: ClassVar[str] = f"{__package__}.a16_mainloop"

    @property
    @override
    def register_split(self) -> tuple[int, int] | None:
        if self.accumulators <= 64:
            return None
        # The gather holds two registers for every row group.
        return (192, 120) if self.accumulators <= 128 else (224, 56)

    @property
    def batch_steps(self) -> int:
        """K steps whose wgmmas are decoded and started together.

        A stage needs two batches or more. With one, the next stage would be decoded into the very
        registers that are still being multiplied, and ptxas neither prevents nor reports that.
        """
        return min(BATCH_WGMMAS // self.ctas_per_sm // self.warp_units, self.stage_k // STEP_K // 2)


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
        """One token's float32 partial sums, padded so that a warp's stores hit every bank once."""
        return 4 * (self.n_tile + 4)
