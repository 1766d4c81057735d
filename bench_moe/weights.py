"""The benchmark's random weights. A seed gives the same ones in every process on a device."""

from dataclasses import replace

import torch

from moe_gemm import NVFP4Tensor
from moe_gemm.formats.storage import RowMajorWeights, Weights
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import Expert
from moe_gemm.ops.synthetic import random_experts
from moe_gemm.tuning.accuracy import global_scale_for

CALIBRATION_TOKENS, CALIBRATION_EXPERTS = 256, 4
HEADROOM = 2
"""The factor over the calibration's largest value, since a run has many more values."""


def draw_weights(problem: Problem, device: torch.device, seed: int) -> RowMajorWeights:
    """Gate and up share a global scale, as in most checkpoints. Peers take no other."""
    drawn, biases = random_experts(problem, torch.Generator(device).manual_seed(seed))
    matrices = dict(drawn)
    gate, up = matrices.get("gate"), matrices["up"]
    if isinstance(gate, NVFP4Tensor) and isinstance(up, NVFP4Tensor):
        matrices["gate"] = replace(gate, global_scale=up.global_scale)
    return RowMajorWeights(matrices, device, biases)


def calibrate(problem: Problem, weights: Weights) -> tuple[float, float]:
    """Returns W4A4's input scales, from tokens like the benchmark's and FC1's outputs on them."""
    generator = torch.Generator(weights.device).manual_seed(0)
    x = torch.randn(CALIBRATION_TOKENS, problem.hidden, generator=generator, device=weights.device)
    some = range(min(weights.experts, CALIBRATION_EXPERTS))
    hidden = torch.stack([Expert(problem, weights, e, x.dtype).fc1(x) for e in some])
    fc1, fc2 = (global_scale_for(HEADROOM * float(values.abs().max())) for values in (x, hidden))
    return fc1, fc2
