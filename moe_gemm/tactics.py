"""What the runners need of a tactic, whatever its architecture. Both kinds are dataclasses."""

from collections.abc import Sequence
from typing import Protocol

from autotune import Tactic
from moe_gemm.kernels.specs import GemmKernel
from moe_gemm.problem import Problem

GEMMS = ("fc1", "fc2")


class GemmTactic(Tactic, Protocol):
    """One way to run `op`, which is `fc1` or `fc2`."""

    @property
    def n_tile(self) -> int:
        """Weight rows per tile."""

    def kernel(self, problem: Problem, op: str) -> GemmKernel:
        """The kernel that runs it."""

    def rejection(self, problem: Problem, op: str) -> str | None:
        """Why the hardware or the shape rules it out, or None."""

    def estimate(self, problem: Problem, op: str, tokens: int, sm_count: int) -> float:
        """Microseconds by the cost model."""


class Layout(Tactic, Protocol):
    """The layer's tactic: what FC1 and FC2 must agree on."""

    def tactics(self, problem: Problem, op: str) -> Sequence[GemmTactic]:
        """A GEMM's candidates under this layout, eligible or not."""


def gemm_specs(problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> tuple[GemmKernel, GemmKernel]:
    """The kernels of a pair of tactics."""
    return fc1.kernel(problem, "fc1"), fc2.kernel(problem, "fc2")
