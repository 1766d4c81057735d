"""Judges a call of the kernels against plain torch, by the bounds of docs/layer.md."""

import torch

from autotune import MismatchError, check_close
from moe_gemm.backends.base import Launcher
from moe_gemm.backends.launch import Call
from moe_gemm.formats.base import Matrix, values_of
from moe_gemm.formats.e2m1 import MAX_CODE
from moe_gemm.formats.nvfp4 import BLOCK, MAX_BLOCK_SCALE, NVFP4Tensor, quantize_with_scale
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import MAX_RELATIVE_ERROR, MAX_ROW_ERROR, Problem
from moe_gemm.ops.reference import Expert

MAX_FLIPPED_SHARE = 0.001
_LEAST_BLOCK_SCALE = 2.0**-9


def check_output(out: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error. Raises `MismatchError` beyond the bounds."""
    return check_close(out, expected, overall=MAX_RELATIVE_ERROR, per_row=MAX_ROW_ERROR)


def global_scale_for(largest: float) -> float:
    """The one under which nothing clips."""
    return largest / (MAX_CODE * MAX_BLOCK_SCALE) or 1.0


def check_hidden(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Few values may differ, each by a step of its code or scale. Both are code times scale."""
    flipped = int((actual != expected).sum())
    # One flipped scale changes a whole block, however few values there are.
    if flipped > max(MAX_FLIPPED_SHARE * expected.numel(), BLOCK):
        raise MismatchError(f"{flipped} of FC1's {expected.numel()} values differ")
    rows = (actual != expected).any(1)
    own, other = (values[rows].float().view(-1, BLOCK) for values in (actual, expected))
    largest = torch.maximum(own.abs(), other.abs()).amax(1, keepdim=True)
    step = torch.maximum(largest / 3, largest.new_tensor(MAX_CODE * _LEAST_BLOCK_SCALE))
    if not ((own - other).abs() <= step * 1.001).all():
        raise MismatchError("one of FC1's values is off by more than a step")


class TwoStepReference:
    """For W4A4, where the least noise can flip a code: FC1, then FC2 on the kernel's own FC1.

    Args:
        problem: The layer's.
        weights: The layer's.
        x: As the call has it.
        local_ids: Relative to the expert offset.
        scales: The global scales of FC1's and FC2's input. If the second is None, it is
            calibrated on this input. `scales` then holds both.
    """

    def __init__(
        self,
        problem: Problem,
        weights: Weights,
        x: Matrix,
        local_ids: torch.Tensor,
        scales: tuple[float, float | None],
    ) -> None:
        self._problem, self._weights = problem, weights
        ids = local_ids.flatten().long()
        routes = ((ids >= 0) & (ids < weights.experts)).nonzero().flatten()
        self._routes = routes[ids[routes].argsort(stable=True)]
        experts, counts = ids[self._routes].unique_consecutive(return_counts=True)
        self._experts, self._counts = experts.tolist(), counts.tolist()
        self._tokens = self._routes // problem.top_k
        values = values_of(x)
        if not problem.inputs.takes_as_it_is(x):
            values = problem.inputs.round_x(values, scales[0])
        parts = [
            self._expert(index).fc1(values[tokens, : problem.hidden].double()).float()
            for index, tokens in zip(self._experts, self._tokens.split(self._counts), strict=True)
        ]
        largest = max((float(part.abs().max()) for part in parts), default=0.0)
        self.scales = scales[0], scales[1] or global_scale_for(largest)
        self._hidden = [self._codes_times_scales(part) for part in parts]
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None

    def _expert(self, index: int) -> Expert:
        return Expert(self._problem, self._weights, index, torch.float64)

    def _codes_times_scales(self, hidden: torch.Tensor) -> torch.Tensor:
        scale = hidden.new_tensor(self.scales[1])
        quantized = quantize_with_scale(hidden, scale)
        unscaled = NVFP4Tensor(quantized.codes, quantized.block_scales, torch.ones_like(scale))
        return unscaled.dequantize().bfloat16()

    def output(self, factors: torch.Tensor, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """From the kernel's FC1 output, or the reference's."""
        parts = self._hidden if hidden is None else hidden.split(self._counts)
        out = factors.new_zeros((len(factors), self._problem.hidden), dtype=torch.float32)
        groups = zip(self._experts, parts, self._routes.split(self._counts), strict=True)
        for index, part, routes in groups:
            rows = self._expert(index).fc2(part.double() * self.scales[1])
            weighted = rows * factors.flatten()[routes, None]
            out.index_add_(0, routes // self._problem.top_k, weighted.float())
        return out

    def check(self, call: Call, launcher: Launcher) -> float:
        """Judges a call that has run, with the same routing weights each time."""
        if not self._experts:
            return check_output(call.out, torch.zeros_like(call.out, dtype=torch.float32))
        hidden = launcher.read_hidden(call, self._routes)
        assert hidden is not None
        # Most tactics give the same bits, which then need no second reference.
        if self._last is None or not torch.equal(hidden, self._last[0]):
            check_hidden(hidden, torch.cat(self._hidden))
            self._last = hidden, self.output(call.factors(), hidden)
        return check_output(call.out, self._last[1])
