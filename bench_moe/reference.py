"""What a rank's layer should give."""

from collections.abc import Mapping
from functools import partial

import torch

from bench_moe.measure import Inputs
from bench_moe.ranks import Experts
from moe_gemm import FusedMoE
from moe_gemm.torch_backend import run_experts
from moe_gemm.workloads import Share


def expected_outputs(
    layers: Mapping[str, FusedMoE], experts: Experts, share: Share, inputs: Inputs
) -> dict[str, torch.Tensor]:
    """By arm."""
    x, ids, weights = inputs
    compute = partial(
        run_experts,
        experts.original,
        share.problem.activation,
        x,
        ids - share.expert_offset,
        weights,
    )
    # W4A4 rounds FC1's float32 output to 4 bits, so float64 would pick other codes at the ties.
    expected = (
        compute(experts.input_scales) if experts.input_scales else compute(dtype=torch.float64)
    )
    return dict.fromkeys(layers, expected)
