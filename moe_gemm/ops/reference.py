"""The layer in plain torch. It runs anywhere, and is what the tuner checks against."""

import torch

from moe_gemm.formats.nvfp4 import NVFP4Tensor, quantize_with_scale
from moe_gemm.formats.storage import Weights, values_of
from moe_gemm.ops.activations import Activation

ROWS_AT_ONCE = 8192
"""Bounds the temporaries of a hot expert."""


def rounded(values: torch.Tensor, global_scale: float | None) -> torch.Tensor:
    """To NVFP4 and back, if there is a scale."""
    if global_scale is None:
        return values
    scale = torch.tensor(global_scale, dtype=torch.float32, device=values.device)
    return quantize_with_scale(values, scale).dequantize().to(values.dtype)


def count_local(local_ids: torch.Tensor, experts: int) -> tuple[int, int]:
    """The rows that a rank computes, and how many of its experts get any."""
    local = local_ids[(local_ids >= 0) & (local_ids < experts)]
    return local.numel(), local.unique().numel()


class Expert:
    """One expert's two steps, in `dtype`."""

    def __init__(
        self, weights: Weights, index: int, activation: Activation, dtype: torch.dtype
    ) -> None:
        self._matrices, self._activation, self._dtype = weights.expert(index), activation, dtype
        self._biases = {name: bias[index].to(dtype) for name, bias in weights.biases.items()}

    def _linear(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        matrix = values_of(self._matrices[name]).to(self._dtype)
        return torch.nn.functional.linear(rows, matrix, self._biases.get(name))

    def fc1(self, rows: torch.Tensor) -> torch.Tensor:
        """With the activation."""
        names = [name for name in ("gate", "up") if name in self._matrices]
        return self._activation(*(self._linear(name, rows) for name in names))

    def fc2(self, hidden: torch.Tensor) -> torch.Tensor:
        """Without the routing weight."""
        return self._linear("down", hidden)


def run_experts(
    weights: Weights,
    activation: Activation,
    x: torch.Tensor | NVFP4Tensor,
    local_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    input_scales: tuple[float, float] | None = None,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """The output, computed in `dtype`; W4A4 if `input_scales` is given. Sums have a fixed order.

    It reads the ids on the host, so it cannot be captured in a CUDA graph.
    """
    fc1_scale, fc2_scale = input_scales or (None, None)
    if isinstance(x, NVFP4Tensor):
        x, fc1_scale = x.dequantize(), None
    out = torch.zeros(x.shape, dtype=dtype, device=x.device)
    is_local = (local_ids >= 0) & (local_ids < weights.experts)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for index in local_ids[is_local].unique().tolist():
            expert, chosen = Expert(weights, index, activation, dtype), local_ids == index
            # A token that names an expert twice is one row, so no two rows add to one place.
            factors = torch.where(chosen, topk_weights.to(dtype), 0.0).sum(1, keepdim=True)
            for tokens in chosen.any(1).nonzero().flatten().split(ROWS_AT_ONCE):
                hidden = expert.fc1(rounded(x[tokens].to(dtype), fc1_scale))
                out[tokens] += expert.fc2(rounded(hidden, fc2_scale)) * factors[tokens]
    return out
