"""A tile's time with `mma.sync`. The rates are the published ones; nothing here was measured."""

from functools import lru_cache, partial
from typing import NamedTuple

from moe_gemm.backends.cost import active_experts, soft_max, steady_us
from moe_gemm.backends.cutedsl.kernels.direct.spec import DirectSpec
from moe_gemm.backends.cutedsl.split_k import most_splits
from moe_gemm.backends.sm120.kernels.spec import WarpSpec, WarpW4A4Spec
from moe_gemm.formats.geometry import CHUNK_K, ROW_GROUP, UNIT_ROWS, cdiv
from moe_gemm.ops.moe import Problem


class Rates(NamedTuple):
    """One SM's rates. The cards of an architecture differ mostly in how many SMs they have.

    Attributes:
        cycles_per_us: The boost clock.
        memory_bytes_per_us: The SM's share of memory's bandwidth.
        mma_cycles: The time of one MMA, which has 32 bytes of K in every precision.
    """

    cycles_per_us: float
    memory_bytes_per_us: float
    mma_cycles: float


RTX_5090 = Rates(2407.0, 1.792e6 / 170, 8.0)
"""It has 170 SMs, 1,792 GB/s, and 209.5, 419 and 1,676 dense TFLOP/s in 16, 8 and 4 bits."""
H100 = Rates(1830.0, 3.35e6 / 132, 1.6)
"""It has 132 SMs and 3,350 GB/s. `mma.sync` reaches about 5/8 of its 989 TFLOP/s."""
FP4_SPEEDUP = 2.0
"""Of the block-scaled MMA over the others, for the same bytes of K."""
SHARED_BYTES_PER_CYCLE = 128.0
L2_BYTES_PER_CYCLE = 32.0
MEMORY_LATENCY_US = 0.8
DECODE_CYCLES = 5.0
"""An SM's time to decode one MMA's weights."""
STAGE_CYCLES = 100.0
TILE_CYCLES = 600.0
EPILOGUE_CYCLES_PER_SUM = 14.0
START_US = 3.5
DIRECT_START_US = 2.0
DIRECT_STEP_CYCLES = 40.0
"""An SM's time to start one warp's copies, with its share of adding up and waiting."""
JOIN_US = 2.5
"""Finding a tile's splits and adding them up, as long as the same code takes on an H100."""


def _stage_cycles(rates: Rates, spec: WarpSpec, width: int) -> float:
    """The tensor cores, shared memory, L2 and the depth of the ring each set a limit."""
    fragments, groups = spec.n_tile // UNIT_ROWS * spec.stage_chunks, width // ROW_GROUP
    if not isinstance(spec, WarpW4A4Spec):
        math = 4 * fragments * (groups * rates.mma_cycles + DECODE_CYCLES)
    elif spec.is_emulated:
        math = 4 * fragments * (groups * (rates.mma_cycles + DECODE_CYCLES / spec.warp_units))
    else:
        math = fragments * groups * rates.mma_cycles / FP4_SPEEDUP
    weights = spec.panels * spec.stage_panel_bytes
    tokens = spec.stage_chunks * width * spec.chunk_row_bytes
    shared = (2 * weights + (1 + spec.math_warps) * tokens) / SHARED_BYTES_PER_CYCLE
    latency = MEMORY_LATENCY_US * rates.cycles_per_us / max(spec.stages - 1, 1)
    loads = max((weights + tokens) / L2_BYTES_PER_CYCLE, latency)
    return soft_max(soft_max(math, shared) + STAGE_CYCLES, loads)


def _tile_us(rates: Rates, spec: WarpSpec, rows: int, k: int) -> float:
    width = next(width for width in spec.widths if width >= rows)
    epilogue = TILE_CYCLES + EPILOGUE_CYCLES_PER_SUM * spec.warp_units * width / 2
    cycles = cdiv(k, spec.stage_k) * _stage_cycles(rates, spec, width) + epilogue
    return cycles / rates.cycles_per_us


@lru_cache(maxsize=4096)
def gemm_us(
    rates: Rates, problem: Problem, op: str, spec: WarpSpec, tokens: int, sm_count: int
) -> float:
    """The expected time of `fc1` or `fc2`."""
    splits = most_splits(problem, op) if spec.splits_k else 1
    tile_us, bandwidth = partial(_tile_us, rates), rates.memory_bytes_per_us * sm_count
    steady = steady_us(problem, op, spec, tokens, sm_count, tile_us, bandwidth, splits)
    return steady + START_US + JOIN_US * spec.splits_k


def direct_us(
    rates: Rates, problem: Problem, op: str, spec: DirectSpec, tokens: int, sm_count: int
) -> float:
    """The expected time of a direct kernel. With half an SM, it has few loads in flight."""
    (n, k), active = problem.matrix(op), active_experts(problem, tokens)
    strips, chunk_k = cdiv(n, spec.warp_units * UNIT_ROWS), spec.decoder.chunk_k
    sm_strips = active * strips / sm_count + 0.5 if spec.is_fc1 else cdiv(strips, sm_count) * active
    mmas = 4 * spec.warp_units * chunk_k / CHUNK_K
    math_us = (mmas * (rates.mma_cycles + DECODE_CYCLES) + DIRECT_STEP_CYCLES) / rates.cycles_per_us
    step_us = soft_max(math_us, MEMORY_LATENCY_US / (spec.warps * max(spec.stages, 1)))
    weight_bytes = active * n * k * problem.format.bytes_per_weight
    memory_us = weight_bytes / (rates.memory_bytes_per_us * sm_count)
    return soft_max(memory_us, sm_strips * cdiv(k, chunk_k) * step_us) + DIRECT_START_US
