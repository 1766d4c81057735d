"""The layer in plain torch. It runs anywhere, and is what the tuner checks against."""

from functools import cached_property

import torch
from torch.nn.functional import linear

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.precisions import InputFormat
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

ROWS_AT_ONCE = 8192
"""Bounds the temporaries of a hot expert."""


def count_local(local_ids: torch.Tensor, experts: int) -> tuple[int, int]:
    """The rows that a rank computes, and how many of its experts get any."""
    local = local_ids[(local_ids >= 0) & (local_ids < experts)]
    return local.numel(), local.unique().numel()


class Expert:
    """One expert's two steps, in `dtype`. Decoding is their main cost, so each does its own."""

    def __init__(self, problem: Problem, weights: Weights, index: int, dtype: torch.dtype) -> None:
        self._problem, self._weights, self._index, self._dtype = problem, weights, index, dtype
        self._biases = {name: bias[index].to(dtype) for name, bias in weights.biases.items()}

    def _decode(self, matrix: Matrix) -> torch.Tensor:
        return self._problem.format.multiplied(matrix, self._problem.precision).to(self._dtype)

    @cached_property
    def _inward(self) -> dict[str, torch.Tensor]:
        matrices = self._weights.fc1_matrices(self._index)
        return {name: self._decode(matrices[name]) for name in ("gate", "up") if name in matrices}

    @cached_property
    def _down(self) -> torch.Tensor:
        return self._decode(self._weights.fc2_matrix(self._index))

    def fc1(self, rows: torch.Tensor) -> torch.Tensor:
        """Applies gate, up and the activation."""
        products = (linear(rows, m, self._biases.get(name)) for name, m in self._inward.items())
        return self._problem.activation(*products)

    def fc2(self, hidden: torch.Tensor) -> torch.Tensor:
        """Applies down, but not the routing weight."""
        return linear(hidden, self._down, self._biases.get("down"))


def run_experts(
    problem: Problem,
    weights: Weights,
    x: Matrix,
    local_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    input_scales: tuple[float, float] | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    rows_at_once: int = ROWS_AT_ONCE,
    rounds_inputs: bool = True,
) -> torch.Tensor:
    """The output, computed in `dtype`. Sums have a fixed order.

    It reads the ids on the host, so it cannot be captured in a CUDA graph.
    """
    fc1_scale, fc2_scale = input_scales or (None, None)
    inputs = problem.inputs if rounds_inputs else InputFormat()
    x = inputs.regroup(x)
    is_rounded = inputs.takes_as_it_is(x)
    x = x if isinstance(x, torch.Tensor) else x.dequantize()
    out = torch.zeros(x.shape, dtype=dtype, device=x.device)
    is_local = (local_ids >= 0) & (local_ids < weights.experts)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for index in local_ids[is_local].unique().tolist():
            expert, chosen = Expert(problem, weights, index, dtype), local_ids == index
            # A token that names an expert twice is one row, so no two rows add to one place.
            factors = torch.where(chosen, topk_weights.to(dtype), 0.0).sum(1, keepdim=True)
            for tokens in chosen.any(1).nonzero().flatten().split(rows_at_once):
                rows = x[tokens].to(dtype)
                hidden = expert.fc1(rows if is_rounded else inputs.round_x(rows, fc1_scale))
                out[tokens] += expert.fc2(inputs.round_hidden(hidden, fc2_scale)) * factors[tokens]
    return out
