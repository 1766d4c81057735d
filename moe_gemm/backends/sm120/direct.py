"""The direct kernels as this family's tactics."""

from typing import ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.cutedsl.direct import DirectTactic, DirectTiling
from moe_gemm.backends.cutedsl.kernels.arch import SM120, Arch
from moe_gemm.backends.sm120.cost import RTX_5090, Rates, direct_us
from moe_gemm.ops.moe import Problem


class WarpDirectTactic(DirectTactic):
    """A direct kernel in sm_120's shared memory."""

    family: ClassVar[str] = "sm120"
    arch: ClassVar[Arch] = SM120
    rates: ClassVar[Rates] = RTX_5090

    def __str__(self) -> str:
        return f"{super().__str__()}_warp"

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        return direct_us(self.rates, problem, op, self.kernel(problem, op), tokens, device.sm_count)


class WarpDirectTiling(DirectTiling):
    """The tiling of those tactics."""

    family: ClassVar[str] = "sm120"
    tactic: ClassVar[type[DirectTactic]] = WarpDirectTactic

    def __str__(self) -> str:
        return f"{super().__str__()}_warp"
