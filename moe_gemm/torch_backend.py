"""The layer in plain torch and float32. It runs anywhere, and is what the tuner checks against."""

import torch

from moe_gemm.activations import Activation, ReLU2
from moe_gemm.nvfp4 import quantize_with_scale
from moe_gemm.weights import Weights

ROWS_AT_ONCE = 8192
"""Bounds the temporaries of a hot expert."""


def _rounded(values: torch.Tensor, global_scale: float | None) -> torch.Tensor:
    if global_scale is None:
        return values.float()
    scale = torch.tensor(global_scale, dtype=torch.float32, device=values.device)
    return quantize_with_scale(values, scale).dequantize()


def run_experts(
    weights: Weights,
    activation: Activation,
    x: torch.Tensor,
    local_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    input_scales: tuple[float, float] | None = None,
) -> torch.Tensor:
    """The float32 output; W4A4 if `input_scales` is given. Sums have a fixed order.

    It reads the ids on the host, so it cannot be captured in a CUDA graph.
    """
    fc1_scale, fc2_scale = input_scales or (None, None)
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    is_local = (local_ids >= 0) & (local_ids < weights.experts)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for expert in local_ids[is_local].unique().tolist():
            matrices = {name: w.dequantize().T for name, w in weights.expert(expert).items()}
            chosen = local_ids == expert
            # A token that names an expert twice is one row, so no two rows add to one place.
            factors = torch.where(chosen, topk_weights.float(), 0.0).sum(1, keepdim=True)
            for tokens in chosen.any(1).nonzero().flatten().split(ROWS_AT_ONCE):
                rows = _rounded(x[tokens], fc1_scale)
                if isinstance(activation, ReLU2):
                    hidden = activation(rows @ matrices["up"])
                else:
                    hidden = activation(rows @ matrices["gate"], rows @ matrices["up"])
                out[tokens] += _rounded(hidden, fc2_scale) @ matrices["down"] * factors[tokens]
    return out
