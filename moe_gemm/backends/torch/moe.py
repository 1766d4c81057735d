"""The layer on torch's own GEMMs."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from typing_extensions import override

from autotune import Device
from autotune.tables.recorder import is_capturing
from moe_gemm.backends.base import GemmTactic, Launcher, Tiling
from moe_gemm.backends.launch import Call
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import ROWS_AT_ONCE, run_experts

GROUPED_ARCHS = ("cpu", "sm_90", "sm_100", "sm_103")
"""Elsewhere `grouped_mm` reads its offsets on the host."""
MAX_GROUPS = 1023
_BYTES_PER_US, _FLOPS_PER_US, _LAUNCHES_US = 2.7e6, 6e8, 30.0


@dataclass(frozen=True)
class TorchTactic(GemmTactic, Tiling):
    """`grouped_mm`, or a float32 `loop` over the experts. It is its own tiling."""

    method: str
    n_tile: None = None

    backend: ClassVar[str] = "torch"
    family: ClassVar[str] = "torch"

    def __str__(self) -> str:
        return self.method

    @override
    def tactics(self, problem: Problem, op: str) -> list["TorchTactic"]:
        return [self]

    @override
    def rejection(self, problem: Problem, op: str) -> str | None:
        if self == LOOP:
            return None
        if problem.batch_invariant:
            return "grouped_mm's order of summing depends on the batch"
        if problem.biased:
            return "grouped_mm takes no biases"
        if problem.local_experts > MAX_GROUPS:
            return f"grouped_mm takes at most {MAX_GROUPS} experts"
        return None

    def estimate(self, problem: Problem, op: str, tokens: int, device: Device) -> float:
        """Every route is gathered and summed, local or not: the host does not know which are."""
        if self == LOOP:
            return 0.0
        (n, k), routes = problem.matrix(op), tokens * problem.top_k
        rows = routes * problem.local_experts / problem.num_experts
        read = 2 * n * k * min(max(rows, 1), problem.local_experts)
        gemm = max(read / _BYTES_PER_US, 2 * rows * n * k / _FLOPS_PER_US)
        return _LAUNCHES_US + gemm + 8 * routes * (n + k) / _BYTES_PER_US


LOOP, GROUPED = TorchTactic("loop"), TorchTactic("grouped_mm")


@dataclass(frozen=True)
class Loop(Launcher):
    """Runs anywhere, on any weights, but reads the ids on the host."""

    problem: Problem
    weights: Weights

    reads_maps = True

    @override
    def launch(self, call: Call, device_index: int) -> None:
        if call.out.is_cuda and is_capturing():
            raise RuntimeError(
                "the torch backend reads the ids on the host, so it cannot be captured "
                "in a CUDA graph"
            )
        inputs = call.x, call.local_ids(), call.factors()
        scales = call.scales and call.scales.read()
        # torch's kernels choose their order of summing by the number of rows.
        rows = 1 if self.problem.batch_invariant else ROWS_AT_ONCE
        call.write(run_experts(self.problem, self.weights, *inputs, scales, rows_at_once=rows))

    @override
    def accept(self, x: QuantizedTensor) -> Matrix:
        return x


@dataclass(frozen=True)
class Grouped(Launcher):
    """Sorts all routes with the others' last. Its temporaries come from torch's allocator."""

    problem: Problem
    weights: PackedWeights

    reads_maps = True

    @override
    def launch(self, call: Call, device_index: int) -> None:
        assert isinstance(call.x, torch.Tensor)
        experts, fc1, fc2 = self.weights.experts, self.weights.fc1.data, self.weights.fc2.data
        ids = call.local_ids()
        is_local = (ids >= 0) & (ids < experts)
        sorted_ids, routes = ids.where(is_local, experts).flatten().sort(stable=True)
        numbers = torch.arange(max(len(routes), experts), device=ids.device)
        ends = torch.searchsorted(sorted_ids, numbers[:experts], right=True, out_int32=True)
        multiply = torch.nn.functional.grouped_mm
        with torch.no_grad(), torch.autocast(ids.device.type, enabled=False):
            sums = multiply(call.x[routes // ids.shape[1]], fc1.mT, offs=ends)
            rows = multiply(self._activate(sums), fc2.mT, offs=ends)
            row_of = torch.empty_like(routes).scatter_(0, routes, numbers[: len(routes)])
            # Rows of other ranks' routes are never written, and may hold NaN.
            weighted = rows[row_of.view_as(ids)] * call.factors()[..., None]
            call.write(weighted.masked_fill_(~is_local[..., None], 0).sum(1))

    def _activate(self, sums: torch.Tensor) -> torch.Tensor:
        activation = self.problem.activation
        if not activation.gated:
            return activation(sums.float()).bfloat16()
        gate, up = sums.float().unflatten(1, (-1, 2, self.weights.packing.gate_run)).unbind(2)
        return activation(gate, up).bfloat16().flatten(1)
