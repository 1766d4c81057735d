"""What the layer's runners need of a backend. Its tactics and layouts are dataclasses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from autotune import Device, Tactic
from moe_gemm.backends.cutedsl.kernels.specs import GemmKernel
from moe_gemm.jit.cache import Kernel
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.linear import LinearProblem, Multiply
from moe_gemm.ops.moe import Problem

if TYPE_CHECKING:
    from moe_gemm.backends.launch import Call, Launch
    from moe_gemm.formats.storage import Weights
    from moe_gemm.jit.cache import Kernel


class GemmTactic(Tactic, Protocol):
    """One way to run `op`, which is `fc1` or `fc2`."""

    @property
    def n_tile(self) -> int | None:
        """Weight rows per tile, if the backend lets us choose them."""

    def rejection(self, problem: Problem, op: str) -> str | None:
        """Why the hardware or the shape rules it out, or None."""

    def estimate(self, problem: Problem, op: str, tokens: int, sm_count: int) -> float:
        """Microseconds by the cost model."""


class Tiling(Tactic, Protocol):
    """The layer's tactic: what FC1 and FC2 must agree on, their backend included."""

    def tactics(self, problem: Problem, op: str) -> Sequence[GemmTactic]:
        """A GEMM's candidates under this layout, eligible or not."""


class Launcher(Protocol):
    """A layer's weights with one FC1 and one FC2 tactic."""

    def launch(self, call: "Call", device_index: int) -> None:
        """Runs the layer on the current stream."""

    def launches(self, call: "Call") -> "list[Launch]":
        """The same, as data that `launch.run` takes; none if the parts cannot be timed alone."""


class Backend(Protocol):
    """One way to write kernels."""

    def layouts(self, device: Device, problem: Problem) -> Sequence[Tiling]:
        """Its candidates, eligible or not."""

    def rejection(self, device: Device, problem: Problem) -> str | None:
        """Why it cannot run the layer at all, or None."""

    def kernels(self, problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> list[KernelSpec]:
        """All that a call may launch."""

    def launcher(
        self,
        problem: Problem,
        weights: "Weights",
        tactics: tuple[GemmTactic, GemmTactic],
        kernels: "Sequence[Kernel]",
        sm_count: int,
    ) -> Launcher:
        """`kernels` are those of `kernels()`, loaded."""


def gemm_specs(problem: Problem, fc1: GemmTactic, fc2: GemmTactic) -> tuple[GemmKernel, GemmKernel]:
    """The kernels of a pair of CuTeDSL tactics."""
    return fc1.kernel(problem, "fc1"), fc2.kernel(problem, "fc2")  # type: ignore[attr-defined]


class LinearTactic(Tactic, Protocol):
    """A dataclass with an `n_tile`, which may be None."""

    def rejection(self, problem: LinearProblem, device: Device) -> str | None:
        """Why it cannot run, or None."""

    def estimate(self, problem: LinearProblem, tokens: int, sm_count: int) -> float:
        """Microseconds by the cost model."""

    def kernels(self, problem: LinearProblem) -> list[KernelSpec]:
        """All that a call may launch."""

    def bind(self, problem: LinearProblem, kernels: Sequence[Kernel]) -> Multiply:
        """`kernels` are those of `kernels()`, loaded."""
