"""Seeded weights and routing, for tuning and benchmarks."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch

from moe_gemm.formats.base import Biases, Matrices
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import count_local

T = TypeVar("T")
ROUTINGS = ("balanced", "random", "skewed")
TUNING_SKEW = 0.4
"""The deviation of log popularity in tuning. The hottest expert gets 2 to 3 times the mean."""
SKEWED = 1.0
_TOKENS_AT_ONCE = 16384
_DRAWS_BELOW_ROWS = {8: 8, 128: 4}
"""Below 8 rows an expert, the draw decides how many are active. Below 128, how many tiles fill."""
_POOL_DRAWS, _POOL_TOKENS = 64, 4096


def random_experts(problem: Problem, generator: torch.Generator) -> tuple[Matrices, Biases]:
    """Makes a layer's weights, on the generator's device."""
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
    """Draws `[tokens, top_k]` ids on the CPU, by lognormal popularity and without replacement."""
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
    """Makes `[tokens, top_k]` ids on the CPU, by one of `ROUTINGS`."""
    if routing != "balanced":
        return popular_ids(tokens, experts, top_k, SKEWED if routing == "skewed" else 0, seed)
    # Going round with a stride near the golden section is even over ranks as well as experts.
    stride = max(1, round(experts * 0.382))
    while math.gcd(stride, experts) != 1:
        stride += 1
    routes = torch.arange(tokens * top_k, device="cpu")
    return (routes * stride % experts).view(tokens, top_k).int()


def busiest_rank_ids(tokens: int, experts: int, local: int, top_k: int, seed: int) -> torch.Tensor:
    """Draws mildly skewed ids, relative to the offset of the busiest rank, which sets the pace."""
    ids = popular_ids(tokens, experts, top_k, TUNING_SKEW, seed)
    busiest = int((ids // local).flatten().bincount().argmax())
    return ids - min(busiest * local, experts - local)


def draw_count(problem: Problem, tokens: int) -> int:
    """Returns how many draws of the routing it takes to judge a tactic at this size."""
    rows = problem.expert_rows(tokens)
    return next((draws for limit, draws in _DRAWS_BELOW_ROWS.items() if rows < limit), 1)


def evenly_spaced(ranked: Sequence[T], count: int) -> list[T]:
    """Cuts the items into `count` equal runs and takes the middle of each, or all if fewer."""
    count = min(count, len(ranked))
    return [ranked[(2 * run + 1) * len(ranked) // (2 * count)] for run in range(count)]


def typical_draws(problem: Problem, tokens: int, seed: int) -> list[torch.Tensor]:
    """Returns a few draws of `busiest_rank_ids` that span the loads, from light to heavy.

    With few tokens they are picked from many more, since a few chance draws may all be alike.
    """
    sizes = problem.num_experts, problem.local_experts, problem.top_k
    count = draw_count(problem, tokens)
    seeds = range(seed, seed + max(count, min(_POOL_DRAWS, _POOL_TOKENS // tokens)))
    pool = [busiest_rank_ids(tokens, *sizes, each) for each in seeds]
    pool.sort(key=lambda ids: count_local(ids, problem.local_experts)[::-1])
    return evenly_spaced(pool, count)
