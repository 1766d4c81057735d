"""Seeded weights and routing, for tuning and benchmarks."""

import math

import torch

from moe_gemm.formats.base import Biases, Matrices
from moe_gemm.ops.moe import Problem

ROUTINGS = ("balanced", "random", "skewed")
TUNING_SKEW = 0.4
"""The deviation of log popularity in tuning. The hottest expert gets 2 to 3 times the mean."""
SKEWED = 1.0
_TOKENS_AT_ONCE = 16384


def random_experts(problem: Problem, generator: torch.Generator) -> tuple[Matrices, Biases]:
    """A layer's weights, on the generator's device."""
    experts, device = problem.local_experts, generator.device

    inward = problem.intermediate, problem.hidden
    shapes = {"up": inward, "down": inward[::-1]}
    if problem.activation.gated:
        shapes["gate"] = inward
    matrices = {
        name: problem.format.random((experts, *shape), generator) for name, shape in shapes.items()
    }
    biases = {
        name: torch.rand((experts, rows), generator=generator, device=device) - 0.5
        for name, (rows, _) in shapes.items()
        if problem.biased
    }
    return matrices, biases


def popular_ids(tokens: int, experts: int, top_k: int, skew: float, seed: int) -> torch.Tensor:
    """`[tokens, top_k]` ids on the CPU, drawn by lognormal popularity without replacement."""
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.ones(experts, dtype=torch.float32, device="cpu")
    if skew:
        popularity.log_normal_(0, skew, generator=generator)
    parts = []
    for first in range(0, tokens, _TOKENS_AT_ONCE):
        size = (min(_TOKENS_AT_ONCE, tokens - first), experts)
        draws = torch.rand(size, generator=generator, dtype=torch.float32, device="cpu")
        parts.append((draws.log() / popularity).topk(min(top_k, experts)).indices)
    return torch.cat(parts)[:, [slot % experts for slot in range(top_k)]].int()


def route(routing: str, tokens: int, experts: int, top_k: int, seed: int) -> torch.Tensor:
    """The ids of one of `ROUTINGS`."""
    if routing != "balanced":
        return popular_ids(tokens, experts, top_k, SKEWED if routing == "skewed" else 0, seed)
    # Going round with a stride near the golden section is even over ranks as well as experts.
    stride = max(1, round(experts * 0.382))
    while math.gcd(stride, experts) != 1:
        stride += 1
    routes = torch.arange(tokens * top_k, device="cpu")
    return (routes * stride % experts).view(tokens, top_k).int()


def busiest_rank_ids(tokens: int, experts: int, local: int, top_k: int, seed: int) -> torch.Tensor:
    """Mildly skewed ids, relative to the offset of the rank that gets most: it sets the pace."""
    ids = popular_ids(tokens, experts, top_k, TUNING_SKEW, seed)
    busiest = int((ids // local).flatten().bincount().argmax())
    return ids - min(busiest * local, experts - local)
