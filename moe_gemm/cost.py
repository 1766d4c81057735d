"""Estimates a tactic's time from bytes, tensor work and the last wave. It ranks; it never reports.

The constants are an H100's. Only their ratios matter, and no model's shape is among them.
"""

import math
from functools import lru_cache

from moe_gemm.kernels.sm90.spec import STEP_K, GemmSpec
from moe_gemm.problem import BYTES_PER_WEIGHT, Problem
from moe_gemm.synthetic import TUNING_SKEW

CYCLES_PER_US = 1550.0
MEMORY_BYTES_PER_US = 3.05e6
L2_BYTES_PER_CYCLE = 40.0
"""Per SM."""
DECODE_CYCLES = 28.0
"""The least that a wgmma takes, however narrow."""
WGMMA_OVERHEAD_CYCLES = 10.0
STAGE_CYCLES = 100.0
TILE_CYCLES = 600.0
EPILOGUE_CYCLES_PER_SUM = 14.0
START_US = {1: 3.5, 2: 2.3}
"""By CTAs per SM: a kernel that shares its SMs starts up while the one before still runs."""
SLOWDOWN = {1: 1.0, 2: 1.05}
"""By CTAs per SM: with half an SM, a kernel has fewer registers and fewer loads in flight."""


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


def _tile_us(spec: GemmSpec, rows: int, k: int) -> float:
    width = next(width for width in spec.widths if width >= rows)
    tensor = spec.n_tile / 64 * max(width / 2 + WGMMA_OVERHEAD_CYCLES, DECODE_CYCLES)
    loads = STEP_K * (spec.n_tile * BYTES_PER_WEIGHT + 2 * width) / L2_BYTES_PER_CYCLE
    epilogue = TILE_CYCLES + EPILOGUE_CYCLES_PER_SUM * spec.warp_units * width / 2
    loop = k / STEP_K * _soft_max(tensor, loads) + k / spec.stage_k * STAGE_CYCLES
    return (loop + epilogue) / CYCLES_PER_US


def _soft_max(first: float, second: float) -> float:
    """Two limits of like size never overlap perfectly."""
    return float((first**6 + second**6) ** (1 / 6))


@lru_cache(maxsize=4096)
def gemm_us(problem: Problem, op: str, spec: GemmSpec, tokens: int, sm_count: int) -> float:
    """The expected time of `fc1` or `fc2`."""
    n, k = problem.matrix(op)
    blocks = -(-n // spec.n_tile)
    active = tiles = busy_us = 0.0
    for rows, probability in _row_distribution(tokens * problem.top_k / problem.num_experts):
        experts = probability * problem.local_experts
        expert_tiles = -(-rows // spec.token_tile)
        active += experts
        tiles += experts * expert_tiles * blocks
        busy_us += experts * expert_tiles * blocks * _tile_us(spec, -(-rows // expert_tiles), k)
    # The rank that sets the pace has an active expert, even if the average rank has none.
    crowding = max(1 / active, 1.0)
    memory_us = crowding * active * n * k * BYTES_PER_WEIGHT / MEMORY_BYTES_PER_US
    tile_us = busy_us / tiles
    # FC2 fills the SMs that FC1's last wave leaves idle; nothing fills FC2's.
    tail_us = tile_us * (0.15 if op == "fc1" else 0.5)
    steady_us = max(_soft_max(memory_us, crowding * busy_us / sm_count) + tail_us, tile_us)
    return steady_us * SLOWDOWN[spec.ctas_per_sm] + START_US[spec.ctas_per_sm]
