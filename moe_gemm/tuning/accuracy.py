"""Judges a call of the kernels against plain torch, by the bounds of docs/guide/layer.md."""

from abc import ABC, abstractmethod

import torch
from typing_extensions import override

from autotune import MismatchError, check_close
from moe_gemm.backends.base import Launcher
from moe_gemm.backends.launch import Call
from moe_gemm.formats.base import Matrix, values_of
from moe_gemm.formats.e2m1 import MAX_CODE
from moe_gemm.formats.nvfp4 import BLOCK, MAX_BLOCK_SCALE, NVFP4Tensor, quantize_with_scale
from moe_gemm.formats.storage import PackedWeights, Weights
from moe_gemm.ops.moe import MAX_RELATIVE_ERROR, MAX_ROW_ERROR, Problem
from moe_gemm.ops.reference import Expert, run_experts

MAX_FLIPPED_SHARE = 0.001
_LEAST_BLOCK_SCALE = 2.0**-9


def check_output(out: torch.Tensor, expected: torch.Tensor) -> float:
    """Returns the relative L2 error. Raises `MismatchError` beyond the bounds."""
    return check_close(out, expected, overall=MAX_RELATIVE_ERROR, per_row=MAX_ROW_ERROR)


def global_scale_for(largest: float) -> float:
    """Returns the NVFP4 global scale under which values up to `largest` do not clip."""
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


def nearest_unrounded(rounded: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Moves each of `rounded` towards `exact`, as far as e4m3 would still round it back."""
    values = rounded.float()
    half_step = (values.view(torch.int32) & 0x7F800000).view(torch.float32) / 16
    return values + (exact - values).clamp(-half_step, half_step)


class TwoStepReference(ABC):
    """Checks a kernel's FC1, and then checks its FC2 on that very output of FC1.

    With quantised inputs the least noise flips a code, so the whole layer cannot be judged at once.

    Args:
        problem: The layer's shape and options.
        weights: The layer's weights.
        x: The call's tokens.
        local_ids: The call's ids, relative to the expert offset.
        x_scale: The global scale of FC1's input, if it has one.
    """

    scales: tuple[float, float] | None = None
    """The global scales of both inputs, if they have any."""

    def __init__(
        self,
        problem: Problem,
        weights: Weights,
        x: Matrix,
        local_ids: torch.Tensor,
        x_scale: float | None = None,
    ) -> None:
        self._problem, self._weights, self._x = problem, weights, x
        ids = local_ids.flatten().long()
        routes = ((ids >= 0) & (ids < weights.experts)).nonzero().flatten()
        self._routes = routes[ids[routes].argsort(stable=True)]
        experts, counts = ids[self._routes].unique_consecutive(return_counts=True)
        self._experts, self._counts = experts.tolist(), counts.tolist()
        self._tokens = self._routes // problem.top_k
        x = problem.inputs.regroup(x)
        values = values_of(x)
        if not problem.inputs.takes_as_it_is(x):
            values = problem.inputs.round_x(values, x_scale)
        self._hidden = [
            self._expert(index).fc1(values[tokens, : problem.hidden].double()).float()
            for index, tokens in zip(self._experts, self._tokens.split(self._counts), strict=True)
        ]
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None
        self._unrounded: torch.Tensor | None = None

    def _expert(self, index: int) -> Expert:
        return Expert(self._problem, self._weights, index, torch.float64)

    @abstractmethod
    def _check_hidden(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Raises `MismatchError` unless a kernel's FC1 output is right."""

    def output(self, factors: torch.Tensor, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """Computes the layer's output from a kernel's FC1 output, or else from the reference's."""
        parts = self._hidden if hidden is None else hidden.split(self._counts)
        out = factors.new_zeros((len(factors), self._problem.hidden), dtype=torch.float32)
        groups = zip(self._experts, parts, self._routes.split(self._counts), strict=True)
        for index, part, routes in groups:
            rows = self._expert(index).fc2(part.double() * (self.scales or (1, 1))[1])
            weighted = rows * factors.flatten()[routes, None]
            out.index_add_(0, routes // self._problem.top_k, weighted.float())
        return out

    def expected(self, call: Call, launcher: Launcher) -> torch.Tensor:
        """Checks a finished call's FC1, and returns the output that should follow from it.

        The last result is reused, so every call must have the same routing weights.
        """
        if not self._experts:
            return torch.zeros_like(call.out, dtype=torch.float32)
        if not launcher.rounds_inputs:
            if self._unrounded is None:
                inputs = self._problem, self._weights, self._x, call.local_ids(), call.factors()
                self._unrounded = run_experts(*inputs, rounds_inputs=False)
            return self._unrounded
        hidden = launcher.read_hidden(call, self._routes)
        assert hidden is not None
        # Most tactics give the same bits, which then need no second reference.
        if self._last is None or not torch.equal(hidden, self._last[0]):
            self._check_hidden(hidden, torch.cat(self._hidden))
            self._last = hidden, self.output(call.factors(), hidden)
        return self._last[1]

    def check(self, call: Call, launcher: Launcher) -> float:
        """Judges a call that has run."""
        return check_output(call.out, self.expected(call, launcher))


class NVFP4Reference(TwoStepReference):
    """The reference for W4A4. If FC2's input scale is None, it is calibrated on this input."""

    def __init__(
        self,
        problem: Problem,
        weights: Weights,
        x: Matrix,
        local_ids: torch.Tensor,
        scales: tuple[float, float | None],
    ) -> None:
        super().__init__(problem, weights, x, local_ids, scales[0])
        largest = max((float(part.abs().max()) for part in self._hidden), default=0.0)
        self.scales = scales[0], scales[1] or global_scale_for(largest)
        self._hidden = [_codes_times_scales(part, self.scales[1]) for part in self._hidden]

    @override
    def _check_hidden(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        check_hidden(actual, expected)


class FP8Reference(TwoStepReference):
    """Noise flips a few in a hundred e4m3 codes, so FC1 is judged as it was before its rounding."""

    @override
    def _check_hidden(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        check_output(nearest_unrounded(actual, expected), expected)


def two_step_reference(
    problem: Problem,
    weights: Weights,
    x: Matrix,
    local_ids: torch.Tensor,
    scales: tuple[float, float | None] | None,
) -> TwoStepReference | None:
    """Returns None if the layer rounds no input, or its backend does not show FC1's output."""
    if not problem.inputs.is_quantized or not isinstance(weights, PackedWeights):
        return None
    if scales:
        return NVFP4Reference(problem, weights, x, local_ids, scales)
    return FP8Reference(problem, weights, x, local_ids)


def _codes_times_scales(hidden: torch.Tensor, global_scale: float) -> torch.Tensor:
    scale = hidden.new_tensor(global_scale)
    quantized = quantize_with_scale(hidden, scale)
    unscaled = NVFP4Tensor(quantized.codes, quantized.block_scales, torch.ones_like(scale))
    return unscaled.dequantize().bfloat16()
