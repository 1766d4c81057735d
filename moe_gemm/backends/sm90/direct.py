"""The tactics and the launches of the direct kernels, which take a few tokens with no sort."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from typing_extensions import override

from moe_gemm.backends.base import GemmTactic, KernelLauncher, Tiling
from moe_gemm.backends.launch import Call, Step
from moe_gemm.backends.scratch import aligned
from moe_gemm.backends.sm90.cost import direct_us
from moe_gemm.backends.sm90.kernels.decoders import DECODERS
from moe_gemm.backends.sm90.kernels.direct_spec import MAX_TOKENS, MAX_TOP_K, DirectSpec
from moe_gemm.formats.geometry import CHUNK_K, UNIT_ROWS, cdiv
from moe_gemm.formats.storage import PackedGemm, PackedWeights
from moe_gemm.jit.spec import Kernel
from moe_gemm.ops.moe import Problem


@dataclass(frozen=True)
class DirectTactic(GemmTactic):
    """The weight rows that each warp multiplies. The kernel sizes its tiles by the routing."""

    warp_rows: int
    n_tile: None = None

    backend: ClassVar[str] = "cutedsl"
    family: ClassVar[str] = "sm90"

    def __str__(self) -> str:
        return f"direct_r{self.warp_rows}"

    def kernel(self, problem: Problem, op: str) -> DirectSpec:
        """Its sums are always in a fixed order, so determinism needs no kernel of its own."""
        kind = (problem.activation.name, problem.x_dtype) if op == "fc1" else ("sum", problem.dtype)
        units = self.warp_rows // UNIT_ROWS
        return DirectSpec(*kind, units, problem.biased, DECODERS[problem.weights])

    @override
    def rejection(self, problem: Problem, op: str) -> str | None:
        return f"takes a top-k of {MAX_TOP_K} at most" if problem.top_k > MAX_TOP_K else None

    @override
    def estimate(self, problem: Problem, op: str, tokens: int, sm_count: int) -> float:
        return direct_us(problem, op, self.kernel(problem, op), tokens, sm_count)


@dataclass(frozen=True)
class DirectTiling(Tiling):
    """All the tokens of a call are one tile."""

    backend: ClassVar[str] = "cutedsl"

    def __str__(self) -> str:
        return "direct"

    @property
    @override
    def max_tokens(self) -> int:
        return MAX_TOKENS

    @override
    def tactics(self, problem: Problem, op: str) -> list[DirectTactic]:
        """The narrower one takes more instructions, and gives a narrow output to more SMs."""
        return [DirectTactic(units * UNIT_ROWS) for units in ((2,) if op == "fc1" else (2, 1))]


def direct_tilings(problem: Problem) -> list[DirectTiling]:
    """There is one for packed weights with 16-bit activations."""
    return [DirectTiling()] if problem.precision == "w4a16" else []


def _constants(problem: Problem, gemm: PackedGemm) -> tuple[float, ...]:
    """`DirectArgs`, up to the first that changes from call to call."""
    shape = gemm.panels, cdiv(gemm.width, CHUNK_K), 2 * gemm.width, gemm.rows
    routing = problem.top_k, problem.local_experts
    return *gemm.addresses(), *shape, *problem.activation.constants, *routing


class DirectLauncher(KernelLauncher):
    """FC1 and FC2. FC1's output is all that it keeps in the scratch."""

    def __init__(
        self, problem: Problem, weights: PackedWeights, kernels: Sequence[Kernel], sm_count: int
    ) -> None:
        self.problem, self.weights, self._ctas = problem, weights, sm_count
        self._fc1_kernel, self._fc2_kernel = kernels
        self._fc1, self._fc2 = _constants(problem, weights.fc1), _constants(problem, weights.fc2)

    @override
    def _steps(self, call: Call, device_index: int) -> list[Step]:
        x, ids, route_weights, out, scratch, offset, _, expert_map, _ = call
        assert isinstance(x, torch.Tensor) and route_weights is not None
        assert len(out) <= MAX_TOKENS
        local = (
            (0, 0, offset) if expert_map is None else (expert_map.data_ptr(), len(expert_map), 0)
        )
        routes = ids.data_ptr(), route_weights.data_ptr(), *local, ids.itemsize, ids.numel()
        hidden = aligned(scratch.data_ptr())
        fc1 = *self._fc1, x.data_ptr(), 2 * x.stride()[0], hidden, *routes
        fc2 = *self._fc2, hidden, 2 * self.problem.intermediate, out.data_ptr(), *routes
        return [
            ("fc1", self._fc1_kernel, (fc1, self._ctas)),
            ("fc2", self._fc2_kernel, (fc2, self._ctas)),
        ]

    @override
    def takes(self, call: Call) -> bool:
        return call.padding is None
