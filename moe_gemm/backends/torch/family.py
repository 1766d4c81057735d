"""The family of torch's own operators."""

from collections.abc import Sequence
from types import MappingProxyType

from typing_extensions import override

from autotune import Device
from moe_gemm.backends.base import Family, Launcher, LinearTactic, Route, RouteTactic
from moe_gemm.backends.torch.linear import TorchLinear
from moe_gemm.backends.torch.moe import GROUPED, GROUPED_ARCHS, LOOP, Grouped, Loop, TorchTactic
from moe_gemm.backends.torch.scaled import ScaledLinear
from moe_gemm.formats.packings.bf16_rows import BF16_ROWS
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.route import RouteProblem, route_in_torch


class TorchRoute(RouteTactic):
    """It takes every rule, in many launches."""

    backend = "torch"

    @override
    def rejection(self, problem: RouteProblem) -> str | None:
        return None

    @override
    def kernels(self, problem: RouteProblem) -> list[KernelSpec]:
        return []

    @override
    def bind(self, kernels: Sequence[Kernel]) -> Route:
        return route_in_torch


class TorchFamily(Family):
    """Its loop over the experts runs every layer, on any device and in any packing."""

    name = backend = "torch"
    build, linear_search = "portable-r1", 1
    packings = MappingProxyType({("bf16", "bf16"): BF16_ROWS})
    """The packings that `grouped_mm` takes."""

    @override
    def runs_on(self, arch: str) -> bool:
        return True

    @override
    def serves(self, arch: str, problem: Problem) -> bool:
        return True

    @override
    def is_made_for(self, arch: str, precision: str) -> bool:
        """A CPU is for judging accuracy, so it rounds as the GPUs that FP8 is meant for do."""
        return (arch, precision) == ("cpu", "w8a8")

    @override
    def rejection(self, device: Device, problem: Problem) -> str | None:
        return None

    @override
    def tilings(self, device: Device, problem: Problem) -> Sequence[TorchTactic]:
        is_plain = (problem.weights, problem.precision) in self.packings
        return [LOOP, GROUPED] if is_plain and device.arch in GROUPED_ARCHS else [LOOP]

    @override
    def kernels(self, problem: Problem, fc1: TorchTactic, fc2: TorchTactic) -> list[KernelSpec]:
        return []

    @override
    def launcher(
        self,
        problem: Problem,
        weights: Weights,
        tactics: tuple[TorchTactic, TorchTactic],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> Launcher:
        if tactics[0] == LOOP:
            return Loop(problem, weights)
        assert isinstance(weights, PackedWeights)
        return Grouped(problem, weights)

    @override
    def linear_tactics(self, device: Device) -> Sequence[LinearTactic]:
        return [TorchLinear(), ScaledLinear()]

    @override
    def route_tactic(self) -> TorchRoute:
        return TorchRoute()
