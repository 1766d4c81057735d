"""The direct kernels as Hopper's tactics."""

from typing import ClassVar

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.cutedsl.direct import DirectTactic, DirectTiling
from moe_gemm.backends.cutedsl.kernels.arch import SM90, Arch
from moe_gemm.backends.sm90.cost import direct_us
from moe_gemm.ops.moe import Problem


class Sm90DirectTactic(DirectTactic):
    """A direct kernel in Hopper's shared memory, with Hopper's cost model."""

    family: ClassVar[str] = "sm90"
    arch: ClassVar[Arch] = SM90

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        return direct_us(problem, op, self.kernel(problem, op), tokens, device)


class Sm90DirectTiling(DirectTiling):
    """The layout `direct` on Hopper."""

    family: ClassVar[str] = "sm90"
    tactic: ClassVar[type[DirectTactic]] = Sm90DirectTactic
