"""Estimates a GEMM's time from bytes, tile times and the last wave. It ranks; it never reports.

Each architecture gives its own constants. No model's shape is among them.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from moe_gemm.backends.base import GemmKernel
from moe_gemm.formats.geometry import cdiv
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.synthetic import TUNING_SKEW

K = TypeVar("K", bound=GemmKernel)


@lru_cache(maxsize=256)
def _row_distribution(mean: float) -> list[tuple[int, float]]:
    """Rows of an active expert, with probabilities: Poisson counts under gamma popularity."""
    shape = 1 / math.expm1(TUNING_SKEW**2)
    step = max(1, int(mean / 16))
    success = shape / (shape + mean)

    def probability(rows: int) -> float:
        ways = math.lgamma(rows + shape) - math.lgamma(shape) - math.lgamma(rows + 1)
        return math.exp(ways + shape * math.log(success) + rows * math.log1p(-success))

    return [(rows, step * probability(rows)) for rows in range(1, int(4 * mean) + 16, step)]


def _busiest_mean_rows(problem: Problem, tokens: int) -> float:
    """Rows for each expert of the rank that sets the pace, whose experts are the most popular."""
    deviations = math.sqrt(math.log(problem.num_experts / problem.local_experts))
    excess = deviations * TUNING_SKEW / math.sqrt(problem.local_experts)
    return (1 + excess) * problem.expert_rows(tokens)


def active_experts(problem: Problem, tokens: int) -> float:
    """How many local experts a few tokens reach. The rank that sets the pace has one at least."""
    unused = (1 - problem.top_k / problem.num_experts) ** tokens
    return max(problem.local_experts * (1 - unused), 1.0)


def soft_max(first: float, second: float) -> float:
    """Two limits of like size never overlap perfectly."""
    return float((first**6 + second**6) ** (1 / 6))


def steady_us(
    problem: Problem,
    op: str,
    spec: K,
    tokens: int,
    sm_count: int,
    tile_time: Callable[[K, int, int], float],
    memory_bytes_per_us: float,
    most_splits: int = 1,
    reread_share: float = 0.0,
) -> float:
    """The time of `fc1` or `fc2` once it has started.

    `tile_time` takes a tile's rows and K. With idle SMs, K is split into `most_splits` at most.
    An expert's further tiles read `reread_share` of its weights from memory again.
    """
    n, k = problem.matrix(op)
    blocks = cdiv(n, spec.n_tile)
    active = tiles = busy_us = 0.0
    for rows, probability in _row_distribution(_busiest_mean_rows(problem, tokens)):
        experts = probability * problem.local_experts
        expert_tiles = cdiv(rows, spec.token_tile)
        active += experts
        tiles += experts * expert_tiles * blocks
        busy_us += experts * expert_tiles * blocks * tile_time(spec, cdiv(rows, expert_tiles), k)
    # The rank that sets the pace has an active expert, even if the average rank has none.
    crowding = max(1 / active, 1.0)
    reads = active + reread_share * (tiles / blocks - active)
    memory_us = crowding * reads * n * k * problem.format.bytes_per_weight / memory_bytes_per_us
    tile_us = busy_us / tiles / max(min(sm_count // (crowding * tiles), most_splits), 1)
    # FC2 fills the SMs that FC1's last wave leaves idle; nothing fills FC2's.
    tail_us = tile_us * (0.15 if op == "fc1" else 0.5)
    return max(soft_max(memory_us, crowding * busy_us / sm_count) + tail_us, tile_us)
