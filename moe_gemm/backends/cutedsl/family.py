"""What the CuTeDSL families share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from typing_extensions import override

from autotune import Device
from moe_gemm._checks import alternatives
from moe_gemm.backends.base import Family, GemmTactic, Launcher, Tiling
from moe_gemm.backends.cutedsl.kernels.direct.spec import MAX_TOKENS
from moe_gemm.backends.cutedsl.kernels.specs import ACTIVATION_INPUTS, CuteGemm, SortSpec
from moe_gemm.backends.cutedsl.pipeline import CutePipeline, Dataflow
from moe_gemm.backends.cutedsl.route import CuteRoute
from moe_gemm.backends.scratch import ALIGNMENT, bfloat16_hidden_bytes
from moe_gemm.formats.registry import MAIN_FORMATS
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


class CuteTactic(GemmTactic, Protocol):
    """A tactic that stands for one kernel. FC1's says what a call launches around the two."""

    def kernel(self, problem: Problem, op: str) -> Any:
        """The spec of the kernel that runs it as `fc1` or `fc2`."""

    def kernels(self, flow: Dataflow, gemms: tuple[Any, Any]) -> list[KernelSpec]:
        """The kernels that a call with these two kernels may launch."""
        return list(flow.specs(*gemms).values())

    def launcher(
        self,
        flow: Dataflow,
        weights: PackedWeights,
        gemms: tuple[Any, Any],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> Launcher:
        """Binds the kernels of `kernels()`, loaded, to a layer's weights."""
        return CutePipeline(flow, weights, gemms, kernels, sm_count)


def gemm_specs(problem: Problem, fc1: CuteTactic, fc2: CuteTactic) -> tuple[CuteGemm, CuteGemm]:
    """The kernels of a pair of tactics."""
    return fc1.kernel(problem, "fc1"), fc2.kernel(problem, "fc2")


class CuteFamily(Family):
    """A GEMM for one kind of tensor core, between the shared sort and the shared finalize."""

    backend, toolchain = "cutedsl", SortSpec.toolchain
    title: str
    archs: tuple[str, ...]

    @abstractmethod
    def dataflow(self, problem: Problem) -> Dataflow:
        """The forms in which its GEMMs take a layer's activations."""

    @abstractmethod
    def all_tilings(self, problem: Problem) -> Sequence[Tiling]:
        """Its candidates for a layer that it serves."""

    @override
    def runs_on(self, arch: str) -> bool:
        return arch in self.archs

    @override
    def tilings(self, device: Device, problem: Problem) -> Sequence[Tiling]:
        return self.all_tilings(problem) if self.serves(device.arch, problem) else ()

    @override
    def rejection(self, device: Device, problem: Problem) -> str | None:
        if not self.runs_on(device.arch):
            archs = ", ".join(self.archs)
            return f"it has kernels for {self.title} ({archs}), and the device is {device.arch}"
        if not self.serves(device.arch, problem):
            pairs = (pair for pair in self.packings if pair[0] in MAIN_FORMATS)
            served = alternatives([f"{name} as {precision}" for name, precision in pairs])
            asked = f"{problem.weights} as {problem.precision}"
            return f"its {device.arch} kernels take {served}, and not {asked}"
        if problem.activation.name not in ACTIVATION_INPUTS:
            return f"it has no kernel for the activation {problem.activation}"
        if problem.local_experts > SortSpec.max_experts:
            most = SortSpec.max_experts
            return f"it takes at most {most} local experts, not {problem.local_experts}"
        return None

    @override
    def kernels(self, problem: Problem, fc1: CuteTactic, fc2: CuteTactic) -> list[KernelSpec]:
        return fc1.kernels(self.dataflow(problem), gemm_specs(problem, fc1, fc2))

    @override
    def launcher(
        self,
        problem: Problem,
        weights: Weights,
        tactics: tuple[CuteTactic, CuteTactic],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> Launcher:
        assert isinstance(weights, PackedWeights)
        gemms = gemm_specs(problem, *tactics)
        return tactics[0].launcher(self.dataflow(problem), weights, gemms, kernels, sm_count)

    @override
    def scratch_bytes(self, arch: str, problem: Problem, tokens: int) -> int:
        direct = bfloat16_hidden_bytes(problem, min(tokens, MAX_TOKENS)) + ALIGNMENT
        return max(self.dataflow(problem).scratch(tokens).size, direct)

    @override
    def route_tactic(self) -> CuteRoute | None:
        return CuteRoute()
