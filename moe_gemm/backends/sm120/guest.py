"""The same family on the other GPUs that can run it, where `backend="warp_mma"` asks for it.

It is there so that the kernels can be tested, and timed against others, without an sm_120 card.
"""

from typing import ClassVar

from typing_extensions import override

from moe_gemm.backends.cutedsl.direct import DirectTactic
from moe_gemm.backends.sm120.cost import H100, Rates
from moe_gemm.backends.sm120.direct import WarpDirectTactic, WarpDirectTiling
from moe_gemm.backends.sm120.family import Sm120Family
from moe_gemm.backends.sm120.tactics import WarpTactic, WarpTiling

NAME = "warp_mma"


class GuestTactic(WarpTactic):
    """A tactic for GPUs that lack the block-scaled `mma.sync`."""

    backend: ClassVar[str] = NAME
    family: ClassVar[str] = NAME
    rates: ClassVar[Rates] = H100
    is_emulated: ClassVar[bool] = True


class GuestTiling(WarpTiling):
    """A tiling of those tactics."""

    backend: ClassVar[str] = NAME
    family: ClassVar[str] = NAME
    tactic: ClassVar[type[WarpTactic]] = GuestTactic


class GuestDirectTactic(WarpDirectTactic):
    """A direct kernel that keeps to sm_120's shared memory, although the GPU has more."""

    backend: ClassVar[str] = NAME
    family: ClassVar[str] = NAME
    rates: ClassVar[Rates] = H100


class GuestDirectTiling(WarpDirectTiling):
    """The tiling of those tactics."""

    backend: ClassVar[str] = NAME
    family: ClassVar[str] = NAME
    tactic: ClassVar[type[DirectTactic]] = GuestDirectTactic


class GuestFamily(Sm120Family):
    """It needs bulk copies, which came with Hopper."""

    name = backend = NAME
    title, archs = "Hopper and Blackwell", ("sm_90", "sm_100", "sm_103")
    other_backends, is_automatic = (), False
    tiling: ClassVar[type[WarpTiling]] = GuestTiling
    direct_tiling: ClassVar[type[WarpDirectTiling]] = GuestDirectTiling

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        return False

    @override
    def route_tactic(self) -> None:
        return None
