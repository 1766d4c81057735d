"""The tactics and the launches of the direct kernels, which take a few tokens with no sort."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from typing_extensions import override

from moe_gemm.backends.base import Tiling
from moe_gemm.backends.cutedsl.decodings import decoder_of
from moe_gemm.backends.cutedsl.family import CuteTactic
from moe_gemm.backends.cutedsl.kernels.arch import Arch
from moe_gemm.backends.cutedsl.kernels.direct.spec import (
    MAX_TOKENS,
    MAX_TOP_K,
    MIN_STAGES,
    WARP_COUNTS,
    DirectArgs,
    DirectSpec,
)
from moe_gemm.backends.cutedsl.pipeline import Dataflow
from moe_gemm.backends.cutedsl.plans import PlannedLaunch, PlanningLauncher, Slot
from moe_gemm.backends.launch import Call
from moe_gemm.backends.scratch import aligned
from moe_gemm.formats.geometry import UNIT_ROWS, cdiv
from moe_gemm.formats.storage import PackedGemm, PackedWeights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem


@dataclass(frozen=True)
class DirectTactic(CuteTactic, ABC):
    """The weight rows that each warp multiplies. A family's subclass adds its cost model."""

    warp_rows: int
    n_tile: None = None

    backend: ClassVar[str] = "cutedsl"
    arch: ClassVar[Arch]

    def __str__(self) -> str:
        return f"direct_r{self.warp_rows}"

    def kernel(self, problem: Problem, op: str) -> DirectSpec:
        """Its sums are always in a fixed order, so determinism needs no kernel of its own."""
        kind = (problem.activation.name, problem.x_dtype) if op == "fc1" else ("sum", problem.dtype)
        units = self.warp_rows // UNIT_ROWS
        return DirectSpec(*kind, units, problem.biased, decoder_of(problem), self.arch)

    @override
    def rejection(self, problem: Problem, op: str) -> str | None:
        if problem.batch_invariant:
            return "its order of summing depends on the batch"
        if (stages := self.kernel(problem, op).stages) < MIN_STAGES:
            return f"leaves shared memory for only {stages} stages"
        return f"takes a top-k of {MAX_TOP_K} at most" if problem.top_k > MAX_TOP_K else None

    @override
    def kernels(self, flow: Dataflow, gemms: tuple[Any, Any]) -> list[KernelSpec]:
        return list(gemms)

    @override
    def launcher(
        self,
        flow: Dataflow,
        weights: PackedWeights,
        gemms: tuple[Any, Any],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> "DirectLauncher":
        return DirectLauncher(flow.prologue.problem, weights, kernels, sm_count)


@dataclass(frozen=True)
class DirectTiling(Tiling):
    """All the tokens of a call are one tile. A family's subclass names its tactics' class."""

    backend: ClassVar[str] = "cutedsl"
    tactic: ClassVar[type[DirectTactic]]

    def __str__(self) -> str:
        return "direct"

    @property
    @override
    def max_tokens(self) -> int:
        return MAX_TOKENS

    @override
    def tactics(self, problem: Problem, op: str) -> list[DirectTactic]:
        """The narrower one takes more instructions, and gives a narrow output to more SMs.

        FC1 always has strips enough, so it is offered that one only where the wider costs warps.
        """
        wide, narrow = self.tactic(2 * UNIT_ROWS), self.tactic(UNIT_ROWS)
        is_enough = op == "fc1" and wide.kernel(problem, op).warps == max(WARP_COUNTS)
        return [wide] if is_enough else [wide, narrow]

    @classmethod
    def offered(cls, problem: Problem) -> list[Self]:
        """The kernels round no activations, so they cannot stand in where those are calibrated."""
        return [] if problem.inputs.is_calibrated else [cls()]


class DirectLauncher(PlanningLauncher):
    """FC1 and FC2. FC1's output is all that it keeps in the scratch."""

    rounds_inputs = False

    def __init__(
        self, problem: Problem, weights: PackedWeights, kernels: Sequence[Kernel], sm_count: int
    ) -> None:
        super().__init__()
        self.problem, self.weights, self._sm_count = problem, weights, sm_count
        self._fc1_kernel, self._fc2_kernel = kernels

    def _arguments(
        self, call: Call, matrix: PackedGemm, rows: int, row_stride_bytes: int, out: int
    ) -> DirectArgs:
        (weights, global_scales, biases), expert_map = matrix.addresses(), call.expert_map
        limit, alpha, beta = self.problem.activation.constants
        return DirectArgs(
            weights=weights,
            global_scales=global_scales,
            biases=biases,
            panels=matrix.panels,
            k_chunks=cdiv(matrix.width, decoder_of(self.problem).chunk_k),
            row_bytes=2 * matrix.width,
            out_width=matrix.rows,
            limit=limit,
            alpha=alpha,
            beta=beta,
            top_k=self.problem.top_k,
            local_experts=self.problem.local_experts,
            rows=rows,
            row_stride_bytes=row_stride_bytes,
            out=out,
            ids=Slot.IDS,
            route_weights=Slot.ROUTE_WEIGHTS,
            expert_map=0 if expert_map is None else expert_map.data_ptr(),
            mapped_ids=0 if expert_map is None else len(expert_map),
            expert_offset=call.expert_offset if expert_map is None else 0,
            id_bytes=call.ids.itemsize,
            routes=call.ids.numel(),
            overlaps_fc2=int(call.sms(self._sm_count) == self._sm_count),
        )

    @override
    def _plan(self, call: Call) -> list[PlannedLaunch]:
        assert isinstance(call.x, torch.Tensor) and call.weights is not None
        assert len(call.out) <= MAX_TOKENS
        hidden, hidden_bytes = aligned(call.scratch.data_ptr()), 2 * self.problem.intermediate
        fc1 = self._arguments(call, self.weights.fc1, Slot.X, 2 * call.x.stride(0), hidden)
        fc2 = self._arguments(call, self.weights.fc2, hidden, hidden_bytes, Slot.OUT)
        return [
            PlannedLaunch("fc1", self._fc1_kernel, [fc1], call.sms(self._sm_count)),
            PlannedLaunch("fc2", self._fc2_kernel, [fc2], call.sms(self._sm_count)),
        ]

    @override
    def takes(self, call: Call) -> bool:
        return call.padding is None
